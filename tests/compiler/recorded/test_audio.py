"""`torchaudio.load` and the `Audio` column of `datasets`, which both read through torchcodec."""

import os
import subprocess

import datasets
import numpy as np
import pytest
import soundfile
import torchaudio
from op_examples import need_ffmpeg
from recording import assert_like_plain, calls_in, dataset_of, is_kept_whole, loader_for, lookups
from support import TorchLoader, assert_same, epoch, opaque, settle

from stoker.ops.libraries.torchcodec import codec_versions, is_sound_file
from stoker.ops.records import records_named
from stoker.ops.table import library_state

# AAC's decoder makes noise of its own, so its second result is never its first.
SUFFIXES = ("wav", "flac", "mp3", "ogg", "opus", "m4a")


def write(path, seed):
    noise = np.random.default_rng(seed).random((44100, 2)) - 0.5
    soundfile.write(source := f"{path}.wav", noise, 44100)
    subprocess.run(["ffmpeg", "-v", "error", "-y", "-i", source, path], check=True)


@pytest.fixture(scope="module")
def paths(tmp_path_factory):
    need_ffmpeg()
    made = [f"{tmp_path_factory.mktemp('sounds')}/a.{suffix}" for suffix in SUFFIXES]
    for seed, path in enumerate(made):
        write(path, seed)
    settle()
    return made


def change(path):
    write(path, os.stat(path).st_mtime_ns)
    settle()


def column(paths, stored="path"):
    cells = [{"bytes": None, "path": path} for path in paths]
    if stored == "bytes":
        cells = [{"bytes": np.fromfile(path, "u1").tobytes(), "path": None} for path in paths]
    audio = datasets.Audio(sampling_rate=16000)
    return datasets.Dataset.from_dict({"audio": cells}).cast_column("audio", audio)


@pytest.mark.parametrize(
    "arguments",
    ["", "9, 999", "channels_first=False", "frame_offset=i * 12000, num_frames=i - 1"],
)
def test_load_is_kept_whole(paths, arguments):
    body = f"return torchaudio.load(self.paths[i], {arguments})"
    dataset = dataset_of(body, "import torchaudio", paths=paths)
    loader = assert_like_plain(dataset)
    assert is_kept_whole(loader)
    assert_same(epoch(loader), epoch(TorchLoader(dataset, 3, collate_fn=list)))
    change(paths[2])
    assert lookups(assert_like_plain(dataset, loader, 1)) == (5, 1)


@pytest.mark.parametrize(
    "body",
    [
        "x, rate = torchaudio.load(self.paths[i]); return x[:, start : start + 999].mul_(2), rate",
        "return torchaudio.load(self.paths[i], start, 999, channels_first=i % 2)",
    ],
)
def test_load_with_a_random_crop(paths, body):
    body = f"start = random.randrange(40000); {body}"
    dataset = dataset_of(body, "import torchaudio", paths=paths)
    loader = assert_like_plain(dataset)
    assert lookups(loader) == (6, 0) and "get_all_samples" not in calls_in(loader)
    change(paths[2])
    assert lookups(assert_like_plain(dataset, loader, 1)) == (5, 1)


def array_of(audio):
    return audio["sampling_rate"], audio["array"], audio["sampling_rate"]


def crop_of(audio):
    samples, start = audio.get_all_samples(), np.random.randint(9000)
    return samples.data[:, start : start + 999], samples.sample_rate, samples.duration_seconds


@pytest.mark.parametrize("use", [array_of, crop_of])
@pytest.mark.parametrize("is_transform", [False, True])
@pytest.mark.parametrize("stored", ["path", "bytes"])
def test_an_audio_column(paths, stored, is_transform, use):
    table = column(paths, stored)
    dataset = dataset_of("return self.use(self.table[i]['audio'])", table=table, use=use)
    if is_transform:
        dataset = table.with_transform(lambda rows: {"x": [use(each) for each in rows["audio"]]})
    loader = assert_like_plain(dataset, epochs=5, shuffle=True)
    assert lookups(loader) == (6, 0) and "get_all_samples" not in calls_in(loader)
    change(paths[2])
    assert_like_plain(dataset, loader, 1, shuffle=True)
    assert lookups(loader) == ((5, 1) if stored == "path" else (6, 0))


@pytest.mark.parametrize(
    "calls",
    [
        "a['array'], a['array']",
        "a['array'], unwatched(a)",
        "unwatched(a), a['array']",
        "a.get_samples_played_in_range(0.5, 0.6).data, a['array']",
        "a['array'], copy.copy(a)['array']",
    ],
)
def test_a_decoders_later_calls_give_what_they_would_have(paths, calls):
    body = f"a = self.table[i]['audio']; unwatched = self.unwatched; return {calls}"
    dataset = dataset_of(body, table=column(paths), unwatched=opaque(lambda a: a["array"]))
    assert_like_plain(dataset)


def test_a_decoder_goes_on_reading_a_file_that_was_replaced(paths, tmp_path):
    body = """
    if i == 0:
        self.held = [self.table[0]["audio"] for _ in range(5)]
        os.replace(self.other, self.path)
        self.settle()
        return self.table[0]["audio"]["array"]
    return self.held.pop()["array"]
    """
    path, other = str(tmp_path / "a.wav"), str(tmp_path / "b.wav")
    dataset = dataset_of(body, table=column([path]), path=path, other=other, settle=settle)
    epochs = []
    for loader in (loader_for(dataset), TorchLoader(dataset, 3, collate_fn=list)):
        write(path, 0)
        write(other, 1)
        settle()
        epochs.append(epoch(loader))
    assert_same(*epochs)


def test_a_playlist_or_a_url_is_unknown(paths, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("a.wav", "file:a.wav"):
        write(str(tmp_path / name), len(name))
    (tmp_path / "list.wav").write_text("ffconcat version 1.0\nfile a.wav\n")
    settle()
    assert is_sound_file("a.wav") and not is_sound_file("https://example.invalid/a.wav")
    for name in ("file:a.wav", "list.wav"):
        dataset = dataset_of("return self.load(self.name)", load=torchaudio.load, name=name)
        assert lookups(assert_like_plain(dataset))[0] == 0


@pytest.mark.parametrize(
    "target", ["torchaudio.load_with_torchcodec", "stoker.ops.libraries.torchcodec.decode"]
)
def test_keys_hold_the_decoders_versions(paths, target):
    state = library_state(records_named(target))
    assert codec_versions()[0] in state and "libavcodec" in "".join(state)


@pytest.mark.parametrize("method", ["get_all_samples", "get_samples_played_in_range"])
@pytest.mark.parametrize("call", ["self.load(self.paths[i])", "self.table[i]['audio']['array']"])
def test_a_patch_of_the_decoder_is_seen(paths, method, call, monkeypatch):
    from torchcodec.decoders import AudioDecoder

    stock = getattr(AudioDecoder, method)

    def with_random_gain(*args):
        samples = stock(*args)
        samples.data = samples.data * np.random.random()
        return samples

    dataset = dataset_of(f"return {call}", load=torchaudio.load, paths=paths, table=column(paths))
    loader = assert_like_plain(dataset, rng="torch")
    monkeypatch.setattr(AudioDecoder, method, with_random_gain)
    assert_like_plain(dataset, loader, rng="torch")


def test_an_attribute_that_is_set_on_a_decoder_counts(paths):
    body = """
        decoder = self.table[i]["audio"]
        decoder._desired_sample_rate = 4000
        return decoder["sampling_rate"], decoder.get_all_samples().sample_rate
    """
    assert_like_plain(dataset_of(body, table=column(paths)))

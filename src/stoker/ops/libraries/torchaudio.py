"""torchaudio's `load`, and its transforms and functions that draw nothing."""

import sys
from functools import partial
from typing import Any

import torch
import xxhash

from stoker.adapters.torch import CALL_HOOKS, global_hook_count, module_test
from stoker.errors import Unsupported
from stoker.ops import op
from stoker.ops.image.rules import MODULE_STATE
from stoker.ops.libraries.conditions import all_of, argument_is, refuse_own_methods
from stoker.ops.libraries.torchcodec import codec_fault, codec_versions, is_sound_file
from stoker.ops.objects import object_type, objects
from stoker.ops.values import Family, family_of

# Nearly all of it sums floats, or takes their logarithms.
function = partial(op.function, traced=False, threaded=True)
functional = partial(function, "torchaudio.functional", aliases=True)


def _hook() -> str | None:
    return module_test.failure or (
        "a global module hook is registered" if global_hook_count() else None
    )


def _state(module: Any) -> tuple[object, ...]:
    kind = object_type(type(module))
    if kind is None or kind.state is not _state:
        raise Unsupported(f"a transform has a {type(module).__name__} inside it")
    if any(map(vars(module).get, CALL_HOOKS)):
        raise Unsupported("the transform has a hook")
    refuse_own_methods(module)
    options = {name: value for name, value in vars(module).items() if name not in MODULE_STATE}
    tensors = (*module.named_buffers(recurse=False), *module.named_parameters(recurse=False))
    digests = [(name, _digest(tensor)) for name, tensor in tensors]
    parts = [(name, _state(part)) for name, part in module.named_children()]
    return type(module).__name__, options, digests, parts


def _digest(tensor: torch.Tensor) -> tuple[object, ...]:
    if family_of(tensor) is not Family.TENSOR:
        raise Unsupported("the transform has parameters, or is on a GPU")
    values = tensor.contiguous().view(-1).view(torch.uint8).numpy().data
    return str(tensor.dtype), *tensor.shape, *tensor.stride(), xxhash.xxh3_128_hexdigest(values)


_WAVE, _POWER = "torch.tensor(wave)[None]", "tensor[None]"
_FRAMES = "n_fft=64, win_length=64, hop_length=16, pad=0"
_STFT = f"{_FRAMES}, power=1, normalized=True, center=False, pad_mode='reflect'"
_MEL = "sample_rate=8000, n_mels=4, f_min=20, f_max=4000, norm='slaney', mel_scale='slaney'"
_SINC = "lowpass_filter_width=6, rolloff=0.9, resampling_method='sinc_interp_kaiser', beta=9"
# For each class: what it is called with, and examples of its constructor.
_TRANSFORMS = {
    "Spectrogram": (_WAVE, "64, 64, 16", f"{_STFT}, onesided=True"),
    "MelSpectrogram": (_WAVE, "8000, 512", f"{_STFT}, {_MEL}"),
    "MelScale": (_POWER, "2, 8000, 0, None, 4", f"{_MEL}, n_stft=4"),
    "MFCC": (
        _WAVE,
        "8000, 4",
        "sample_rate=8000, n_mfcc=4, dct_type=2, norm='ortho', log_mels=True, "
        "melkwargs={'n_mels': 8}",
    ),
    "LFCC": (_WAVE, "8000", "sample_rate=8000, n_filter=8, n_lfcc=4, speckwargs={'n_fft': 64}"),
    "AmplitudeToDB": (_POWER, "'magnitude', 80", "stype='power', top_db=None"),
    "Resample": (_WAVE, "8000, 8000", f"orig_freq=8000, new_freq=4000, {_SINC}, dtype=torch.float"),
    "ComputeDeltas": (_POWER, "3", "win_length=5, mode='replicate'"),
    "MuLawEncoding": (_WAVE, "256", "quantization_channels=16"),
    "MuLawDecoding": (_POWER, "256", "quantization_channels=16"),
    "Vol": (_WAVE, "2, 'db'", "gain=0.5, gain_type='amplitude'"),
    "Fade": (_WAVE, "9, 9, 'linear'", "fade_in_len=9, fade_out_len=0, fade_shape='half_sine'"),
    "Preemphasis": (_WAVE, "0.9", "coeff=0.9"),
}
for _name, (_input, *_examples) in _TRANSFORMS.items():
    function("torchaudio.transforms", _name, *_examples)
    op.method(
        objects(f"torchaudio.transforms.{_name}", state=_state),
        "__call__ forward",
        *(f"torchaudio.transforms.{_name}({each}), {_input}" for each in _examples),
        aliases=_name == "Resample",
        threaded=True,
        unless=_hook,
    )

functional(
    "resample", f"{_WAVE}, 8000, 8000", f"waveform={_WAVE}, orig_freq=2, new_freq=1, {_SINC}"
)
functional(
    "spectrogram",
    f"{_WAVE}, 0, torch.ones(64), 64, 16, 64, 2, False",
    f"{_WAVE}, window=torch.ones(64), {_STFT}",
)
functional(
    "amplitude_to_DB",
    f"{_POWER}, 10, 1e-10, 0, 80",
    f"{_POWER}, multiplier=10, amin=1e-10, db_multiplier=0, top_db=None",
)
functional("DB_to_amplitude", f"{_POWER}, 1, 0.5", f"{_POWER}, ref=1, power=1")
functional("melscale_fbanks", "33, 0, 4000, 4, 8000", f"n_freqs=33, {_MEL}")
functional("compute_deltas", f"{_POWER}, 3", f"{_POWER}, win_length=5, mode='replicate'")
functional("mu_law_encoding mu_law_decoding", f"{_WAVE}, 256", f"{_WAVE}, quantization_channels=16")
functional("gain", f"{_WAVE}, 0", f"{_WAVE}, gain_db=3")
functional("preemphasis", f"{_WAVE}, 0.9", f"{_WAVE}, coeff=0.9")
functional(
    "highpass_biquad lowpass_biquad",
    f"{_WAVE}, 8000, 999, 0.7",
    f"{_WAVE}, sample_rate=8000, cutoff_freq=999, Q=0.7",
)
functional("fftconvolve", f"{_WAVE}, tensor[:1], 'same'", f"{_WAVE}, tensor[:1], mode='full'")
functional(
    "add_noise",
    f"{_WAVE}, {_WAVE} + 1, torch.ones(1)",
    f"{_WAVE}, noise={_WAVE} + 1, snr=torch.ones(1)",
)

_KALDI = (
    f"{_WAVE}, sample_frequency=8000, frame_length=25, frame_shift=10, "
    "num_mel_bins=13, dither=0.0, "
    "htk_compat=True, use_energy=False, energy_floor=0.0, window_type='hanning', low_freq=20, "
    "high_freq=0, snip_edges=False, preemphasis_coefficient=0.9, remove_dc_offset=True"
)
kaldi = partial(function, "torchaudio.compliance.kaldi", when=argument_is(None, "dither", 0.0, 0))
kaldi("fbank", _KALDI, f"waveform={_WAVE}, use_log_fbank=False, use_power=False")
kaldi("mfcc", f"{_KALDI}, num_ceps=9")


def _load(
    uri: Any,
    frame_offset: int = 0,
    num_frames: int = -1,
    normalize: bool = True,
    channels_first: bool = True,
) -> tuple[torch.Tensor, int]:
    """torchaudio decodes the whole file for any part of it, so one entry serves all parts."""
    import torchaudio

    data, rate = torchaudio.load_with_torchcodec(uri)
    if num_frames == 0 or (frame_offset > 0 and frame_offset >= data.shape[1]):
        shape = (data.shape[0], 0) if channels_first else (0, data.shape[0])
        return torch.zeros(shape, dtype=torch.float32), rate
    if frame_offset > 0:
        data = data[:, frame_offset:]
    if num_frames > 0:
        data = data[:, :num_frames]
    return data if channels_first else data.transpose(0, 1), rate


def _uses_torchcodec(*_: object, **__: object) -> bool:
    """Before torchaudio 2.9, `load` had other backends. Some users patch one back in."""
    library = sys.modules["torchaudio"]
    is_stock = library.load_with_torchcodec.__globals__["__name__"] == "torchaudio._torchcodec"
    return is_stock and "load_with_torchcodec" in library.load.__code__.co_names


reader = partial(
    op.function,
    "torchaudio",
    effect=op.Effect.READ,
    traced=False,
    settings=codec_versions,
    unless=codec_fault,
)
reader("load_with_torchcodec", "sound", when=is_sound_file)
reader(
    "load",
    "sound, 9, 99, True, False",
    "sound, frame_offset=9, num_frames=99, normalize=True, channels_first=False",
    when=all_of(is_sound_file, _uses_torchcodec, argument_is(3, "normalize", True)),
    polyfill=_load,
)

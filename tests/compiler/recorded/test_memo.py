"""A sample is kept whole only if it is pure, and only until something that it read changes."""

import collections
import os
import shutil
import sys

import cv2
import numpy as np
import pandas as pd
import pytest
import torch
from recording import (
    assert_like_plain,
    calls_in,
    dataset_of,
    is_kept_whole,
    loader_for,
    lookups,
    plain_epoch,
    why_not_whole,
)
from skimage import morphology
from support import assert_same, epoch, opaque, picture, pixels, run_script, settle
from torch.utils.data import ConcatDataset, Subset, default_collate
from torchvision import transforms

from stoker import Cache
from stoker.compiler.recorded.whole.reads import fact_of
from stoker.ops.op import TABLE, Form
from stoker.ops.table import function_records
from stoker.state.compare import difference

ABOVE = """
GAIN = 2
class Options:
    size = 3
    def __init__(self): self.shift = 1
    @property
    def area(self): return self.size ** 2
def scaled(x, by=2): return x * by
def closed(k):
    def inner(): return k
    return inner
"""


def holding(body, folder):
    for number in range(6):
        (folder / f"{number}.txt").write_text(str(number))
    settle()
    dataset = dataset_of(body, ABOVE, folder=str(folder), labels=list(range(6)), k=1)
    names = dataset.namespace
    vars(dataset).update(
        options=names["Options"](),
        inner=names["closed"](5),
        table=np.arange(60.0).reshape(6, 10),
        tensor=torch.arange(6.0),
        records=[{"name": f"n{number}", "boxes": [[1, 2]]} for number in range(6)],
        frame=pd.DataFrame({"a": range(6), "b": list("abcdef")}),
        words={"a": 1},
        chain=transforms.Compose([transforms.Normalize([1.0], [2.0])]),
    )
    return dataset


def write(name, text):
    def change(dataset):
        with open(f"{dataset.folder}/{name}", "w") as file:
            file.write(text)
        settle()

    return change


# What a sample returns, a change, and how many samples that drops.
CHANGES = {
    "an attribute": ("self.k + i", "d.k = 2", 6),
    "its type alone": ("self.k", "d.k = True", 6),
    "an attribute that is not read": ("self.k + i", "d.epoch = 2", 0),
    "a new attribute": ("getattr(self, 'epoch', 0)", "d.epoch = 2", 6),
    "a global": ("GAIN * i", "d.namespace['GAIN'] = 3", 6),
    "a built-in that is shadowed": ("abs(-i)", "d.namespace['abs'] = lambda x: 7", None),
    "a class's attribute": ("self.options.area", "type(d.options).size = 4", 6),
    "one that an object shadows": ("self.options.area", "d.options.size = 4", 6),
    "a default": ("scaled(i + 1)", "d.namespace['scaled'].__defaults__ = (3,)", 6),
    "a function": ("scaled(i, 3)", "d.namespace['scaled'] = max", 6),
    "a closure": ("self.inner()", "d.inner.__closure__[0].cell_contents = 6", 6),
    "a label": ("self.labels[i]", "d.labels[2] = 9", 1),
    "a length": ("len(self.labels)", "d.labels.append(0)", 6),
    "a row": ("self.table[i].sum()", "d.table[4, 7] = -1", 1),
    "a tensor, through NumPy": ("self.tensor[i] * 1", "d.tensor.numpy()[1] = 7", 1),
    "all of an array": ("self.table.mean()", "d.table[4, 7] = -1", 6),
    "a shape": ("self.table.shape", "d.table.shape = (10, 6)", 6),
    "a record": ("self.records[i]['name']", "d.records[3]['name'] = 'x'", 1),
    "deep in one": ("np.array(self.records[i]['boxes'])", "d.records[3]['boxes'][0][1] = 5", 1),
    "in a loop": ("[b[1] for b in self.records[i]['boxes']]", "d.records[3]['boxes'][0][1] = 5", 1),
    "in a copy": ("dict(self.records[i])['name']", "d.records[3]['name'] = 'x'", 1),
    "a cell": ("self.frame.iloc[i]['a']", "d.frame.loc[2, 'a'] = 9", 1),
    "a column's cell": ("self.frame.b[i]", "d.frame.loc[2, 'b'] = 'z'", 1),
    "a missing key": ("self.words.get(str(i), 0)", "d.words['3'] = 2", 1),
    "membership": ("str(i) in self.words", "d.words['3'] = 2", 1),
    "identity": ("self.labels is self.records", "d.records = d.labels", 6),
    "a parameter": ("self.chain(torch.zeros(1, 2, 2))", "d.chain.transforms[0].std[0] = 4.0", 6),
    "a step": ("self.chain(torch.zeros(1, 2, 2))", "d.chain.transforms.append(torch.neg)", 6),
    "the environment": ("os.environ.get('STOKER_X', '')", "patch.setenv('STOKER_X', '1')", 6),
    "a library's function": ("np.abs(i)", "patch.setattr(np, 'abs', np.negative)", 6),
    "a file": ("open(f'{self.folder}/{i}.txt').read()", write("2.txt", "9"), 1),
    "a missing file": ("os.path.exists(f'{self.folder}/{i}.png')", write("2.png", "9"), 1),
    "a listing": ("len(glob.glob(self.folder + '/*.txt'))", write("new.txt", "9"), 6),
    "a path's listing": ("sorted(p.name for p in Path(self.folder).iterdir())", write("n", "9"), 6),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_drops_the_samples_that_read_it(name, tmp_path, monkeypatch):
    result, change, dropped = CHANGES[name]
    dataset = holding(f"return {result}", tmp_path)
    loader = assert_like_plain(dataset, epochs=2)
    assert is_kept_whole(loader), str(loader.explain())
    before = epoch(loader)
    if callable(change):
        change(dataset)
    else:
        exec(change, {"d": dataset, "patch": monkeypatch, "np": np, "torch": torch})
    after = epoch(loader)
    assert_same(after, plain_epoch(dataset))
    assert bool(difference(after, before)) == (dropped != 0)
    assert dropped is None or lookups(loader) == (6 - dropped, dropped)


def test_a_change_shows_in_the_next_batch(tmp_path):
    dataset = holding("return self.k", tmp_path)
    loader = assert_like_plain(dataset)
    batches = iter(loader)
    first, dataset.k = next(batches), 5
    assert (first, next(batches)) == ([1] * 3, [5] * 3)


def test_a_change_by_one_sample_shows_in_the_next(tmp_path):
    make = lambda: holding("if i == 1: self.k += 1\nreturn self.k", tmp_path)  # noqa: E731
    loader, plain = loader_for(make()), make()
    for _ in range(4):
        assert_same(epoch(loader), plain_epoch(plain))


EFFECTS = {
    "self.k += 1": "assigns to Own.k",
    "self.labels[i] += 1": "changes a list",
    "self.labels.append(i)": "changes a list",
    "self.records[i]['boxes'][0].append(1)": "changes a list",
    "dict(self.records[i])['boxes'].append(1)": "changes a list",
    "np.asarray(self.table)[i] += 1": "array",
    "torch.from_numpy(self.table).T[0].add_(1)": "writes to an array",
    "for row in self.table: row += 1": "writes to an array",
    "global GAIN; GAIN += 1": "assigns to a global",
    "Options.size += 1": "assigns to Options.size",
    "self.words.setdefault(str(len(self.words)), 1)": "changes a dict",
    "np.add(self.table, 1, self.table)": "numpy.add with arguments",
    "self.hidden()": "source",
    "random.random()": "draws random numbers",
    "torch.rand(1)": "draws random numbers",
    "self.frame.sample(1)": "sample",
}


@pytest.mark.parametrize("guarded", [False, True])
@pytest.mark.parametrize("effect", EFFECTS)
def test_an_effect_happens_once_for_each_sample(effect, guarded, tmp_path):
    state = "self.k, self.labels, self.records, self.table.tolist(), GAIN, Options.size, self.words"
    body = f"try:\n  {effect}\nexcept: raise" if guarded else effect

    def make():
        dataset = holding(f"{body}\nreturn repr(({state}))", tmp_path)
        dataset.hidden = opaque(lambda: dataset.labels.append(0))
        return dataset

    loader, plain = loader_for(make()), make()
    for _ in range(3):
        assert_same(epoch(loader), plain_epoch(plain))
    assert EFFECTS[effect] in why_not_whole(loader)


def test_explain_names_the_users_line_and_what_to_do():
    loader = assert_like_plain(dataset_of("import time\nreturn time.gmtime(i)[5]"))
    text = str(loader.explain())
    assert ">:" in why_not_whole(loader) and "time.gmtime" in text and "@stoker.cached" in text


def test_memory_that_others_write_to_is_never_kept(tmp_path):
    mapped = np.memmap(tmp_path / "map", "f4", "w+", shape=(6, 2))
    for data in (torch.ones(6, 2).share_memory_(), mapped):
        loader = assert_like_plain(dataset_of("return float(self.data[i].sum())", data=data))
        assert "other processes" in why_not_whole(loader)


def test_a_collate_fn_that_may_write_is_given_the_datasets_own_objects():
    dataset = dataset_of("return self.rows[i]", rows=[[n] for n in range(6)])
    loader = loader_for(dataset)
    for _ in range(3):
        assert next(iter(loader))[0] is dataset.rows[0]


SAMPLES = [
    "np.arange(24).reshape(2, 3, 4).transpose(2, 0, 1) + i",
    "torch.arange(24.0).view(2, 3, 4).permute(2, 0, 1) * i",
    "torch.ones(2, 3, 4, 5).permute(0, 3, 1, 2) * i",
    "torch.full((300, 300), i, dtype=torch.bfloat16), np.float32(i), np.ones((200, 200)) * i",
    "np.arange(900)[::7] + i, (np.arange(900) + i)[::7], torch.tensor(i), i / 3, i > 2, str(i)",
    "{'ids': list(range(i, i + 20)), 'big': [2**40 + i] * 9, 'x': [i / 2] * 9, 'name': f'n{i}'}",
    "[float('nan'), -0.0, math.inf], (b'x' * 300, [i, i]), {'inner': {'a': (i, 'b')}}",
    "collections.OrderedDict(a=i), torch.Size([i]), np.zeros((0, 2))",
]


@pytest.mark.parametrize("collate_fn", [list, default_collate])
@pytest.mark.parametrize("sample", SAMPLES)
def test_what_samples_are_made_of(sample, collate_fn):
    dataset = dataset_of(f"while True: return {sample}")
    loader = assert_like_plain(dataset, collate_fn=collate_fn)
    assert is_kept_whole(loader), str(loader.explain())
    for batch in loader:
        for part in batch if type(batch) is list else [batch]:
            if isinstance(part, (torch.Tensor, np.ndarray)):
                part[...] = 0
    assert_like_plain(dataset, loader, 1, collate_fn=collate_fn)


def test_samples_that_do_not_stack_raise_as_without_the_memo():
    dataset = dataset_of("while True: return np.zeros(i + 1)")
    loader = loader_for(dataset, collate_fn=default_collate)
    for _ in range(3):
        with pytest.raises(RuntimeError, match="in sample 1"):
            list(loader)


@pytest.fixture
def images(tmp_path):
    paths = [str(tmp_path / f"{number}.png") for number in range(6)]
    for number, path in enumerate(paths):
        picture(60, 80, number).save(path)
    settle()
    return paths


def test_a_file_that_is_missing_and_then_there(images):
    body = "try: return Image.open(self.paths[i]).convert('L')\nexcept OSError: return -1"
    dataset = dataset_of(body, paths=[*images[:5], images[0] + ".new"])
    loader = assert_like_plain(dataset)
    assert is_kept_whole(loader)
    shutil.copy(images[0], dataset.paths[5])
    assert_like_plain(dataset, loader)


def test_wrappers_and_two_datasets_of_one_class_share_a_cache(images):
    first = dataset_of("while True: return cv2.imread(self.paths[i])", paths=images)
    second, cache = type(first)(), Cache("50MB")
    second.paths = images[::-1]
    datasets = (first, second, ConcatDataset([first, second]), Subset(first, [4, 1, 2]))
    loaders = [loader_for(each, cache=cache) for each in datasets]
    for _ in range(2):
        for dataset, loader in zip(datasets, loaders, strict=True):
            assert_like_plain(dataset, loader, 1)
    assert all(map(is_kept_whole, loaders))
    datasets[3].indices = [0, 5, 3]
    assert is_kept_whole(assert_like_plain(datasets[3], loaders[3], 1))


@pytest.mark.parametrize("rng", ["stoker", "torch"])
def test_workers_share_what_they_keep(images, rng):
    dataset = dataset_of("while True: return cv2.imread(self.paths[i])", paths=images)
    loader = loader_for(dataset, num_workers=2, shuffle=True, rng=rng)
    assert is_kept_whole(assert_like_plain(dataset, loader, shuffle=True, rng=rng))


def test_samples_that_read_the_epoch_are_soon_not_kept(images):
    dataset = dataset_of("while True: return cv2.imread(self.paths[i]) + self.epoch", paths=images)
    loader, sizes = loader_for(dataset), []
    for dataset.epoch in range(12):
        assert_like_plain(dataset, loader, 1)
        sizes.append(loader.stats().cache_bytes)
    assert sizes[-1] == sizes[-4] and lookups(loader) == (6, 0)


def test_floats_that_would_crowd_the_cache_are_kept_as_bytes(tmp_path):
    paths = [str(tmp_path / f"{number}.png") for number in range(8)]
    for number, path in enumerate(paths):
        cv2.imwrite(path, cv2.resize(pixels(90, 90, 3, seed=number), (900, 900)))
    settle()
    body = "while True: return cv2.resize(cv2.imread(self.paths[i]), (200, 200)) / 255"
    loader = assert_like_plain(dataset := dataset_of(body, size=8, paths=paths), cache="3MB")
    assert lookups(loader) == (8, 0) and "smaller value" in why_not_whole(loader)
    assert loader.stats().cache_bytes < 1.1 * len(dataset) * 200 * 200 * 3


@pytest.mark.parametrize("draws", ["", "[::random.choice((1, -1))].copy()"])
def test_ten_times_the_cache_for_a_hundred_epochs(images, draws):
    body = f"while True: return cv2.resize(cv2.imread(self.paths[i % 6]), (80, 20 + i)){draws}"
    dataset, counts = dataset_of(body, size=40, paths=images), []
    loader = loader_for(dataset, cache=40_000, shuffle=True)
    assert_like_plain(dataset, loader, shuffle=True)
    for _ in range(100):
        list(loader)
        counts.append(int(str(loader.explain()).partition("Cache: ")[2].split()[0]))
    # What room is left may yet go to one sample, with its notes, when the order allows it.
    assert counts[-1] <= counts[0] + 2 and counts == sorted(counts)
    assert 0 < loader.stats().cache_bytes <= 40_000 and lookups(loader)[0]


def test_samples_that_found_no_room_load_as_they_are(tmp_path):
    paths = [str(tmp_path / f"{number}.png") for number in range(64)]
    for number, path in enumerate(paths):
        cv2.imwrite(path, pixels(60, 60, 3, seed=number))
    settle()
    body = "while True: return cv2.imread(self.paths[i]) + random.randrange(9)"
    dataset = dataset_of(body, size=64, paths=paths)
    loader = assert_like_plain(dataset, cache=100_000)
    with_handles, (hits, _) = calls_in(loader).count("begin_sample"), lookups(loader)
    assert 4 <= hits <= with_handles <= hits + 8 < 24


SCRIPT = """
import sys, cv2, stoker
class Files:
    paths = {paths!r}
    def __len__(self): return 6
    def __getitem__(self, i):
        while True: return int(cv2.imread(self.paths[i]).sum()) * {gain}
if __name__ == "__main__":
    loader = stoker.DataLoader(Files(), 6, cache=stoker.Cache(directory={folder!r}), {options})
    print(next(iter(loader)).tolist() == [Files()[i] for i in range(6)], loader.stats().cache_hits)
"""


def test_the_next_run_finds_samples_on_disk_under_any_start_method(images, tmp_path):
    def run(gain, options="num_workers=0"):
        facts = {"paths": images, "folder": str(tmp_path / "cache"), "gain": gain}
        return run_script(tmp_path, SCRIPT.format(**facts, options=options)).split()

    assert run(1) == ["True", "0"]
    os.replace(shutil.copy(images[0], tmp_path / "copy"), images[1])
    assert run(1, "num_workers=1, multiprocessing_context='spawn'") == ["True", "5"]
    assert run(2) == ["True", "0"]


HIDDEN_READS = {
    "self.rows[i]['label']": "d.rows['label'] += 1",
    "self.rows[i][0]": "d.rows['label'] += 1",
    "[key for key in self.keys]": "d.ordered[2] = 3",
    "self.ordered.scale": "d.ordered.scale = 3",
    "getattr(self.ordered, 'shift', 0)": "d.ordered.shift = 3",
    "self.queue.maxlen": "d.queue = type(d.queue)(maxlen=9)",
    "Mode.A.apply(i)": "names['Mode'].apply = lambda self, i: -1",
    "Mode.A.scale": "names['Mode'].A.scale = 3",
    "Mode.A.value[0]": "names['Mode'].A.value[0] = 3",
    "self.filter(np.eye(5))": "d.filter = morphology.dilation",
    "f'{np.ones(2) / 7} {torch.ones(2) / 7}'": "np.set_printoptions(precision=2)",
    "f'{torch.ones(2) / 7}'": "patch.setattr(torch._tensor_str.PRINT_OPTS, 'precision', 2)",
}
ENUM = """
import enum
class Mode(enum.Enum):
    A = [1]
    def apply(self, i): return i
Mode.A.scale = 2
"""


@pytest.mark.parametrize("result", HIDDEN_READS)
def test_a_change_that_is_easy_to_miss(result, monkeypatch):
    ordered = collections.OrderedDict(a=1)
    ordered.scale = 2
    dataset = dataset_of(f"while True: return {result}", ENUM, ordered=ordered, keys=ordered.keys())
    dataset.rows = np.zeros(6, [("label", "i8"), ("x", "f4")])
    dataset.queue, dataset.filter = collections.deque(maxlen=2), morphology.erosion
    loader, before = assert_like_plain(dataset), plain_epoch(dataset)
    with np.printoptions():
        given = {"d": dataset, "names": dataset.namespace, "patch": monkeypatch}
        exec(HIDDEN_READS[result], {**globals(), **given})
        assert difference(plain_epoch(dataset), before)
        assert_like_plain(dataset, loader, 1)


def test_no_two_functions_with_records_have_the_same_fact():
    functions = {}
    for op in (each for (form, _), ops in TABLE.items() if form is Form.FUNCTION for each in ops):
        function = vars(sys.modules.get(op.target.rpartition(".")[0], sys)).get(op.name)
        if function_records(function, traced=False):
            functions[id(function)] = function
    facts = collections.Counter(map(fact_of, functions.values()))
    assert len(facts) > 500 and max(facts.values()) == 1, facts.most_common(5)


def test_a_warning_before_a_draw_is_given_once():
    dataset = dataset_of("return np.log(np.zeros(2)) + random.random()")
    with pytest.warns(RuntimeWarning) as given:
        list(loader_for(dataset))
    assert len(given) == len(dataset)


def test_code_that_copies_the_warning_filters():
    body = """
        try:
            for action, text, kind, *_ in pickle.loads(pickle.dumps(warnings.filters)):
                getattr(text, 'pattern', text)
            return [getattr(each[1], 'pattern', None) or '' for each in warnings.filters] and i
        finally: pass
    """
    assert_like_plain(dataset_of(body, "import pickle"))


def test_an_import_that_fails_and_later_succeeds(tmp_path, monkeypatch):
    body = "try: import only_later\nexcept ImportError: return 0\nreturn 1"
    loader = assert_like_plain(dataset_of(body))
    (tmp_path / "only_later.py").write_text("")
    monkeypatch.syspath_prepend(tmp_path)
    assert epoch(loader) == [[1] * 3] * 2


@pytest.mark.parametrize(
    "test",
    [
        "self.match == PATTERN.match",
        "self.match != PATTERN.match",
        "self.match in (PATTERN.search, PATTERN.match)",
        "TABLE.get == TABLE.get",
        "float in [np.dtype('float64')]",
        "Alike == int",
    ],
)
def test_code_may_equal_another_object(test):
    above = """
    PATTERN, TABLE = re.compile("a"), {}
    class Meta(type):
        __hash__ = type.__hash__
        def __eq__(cls, other):
            return True
    class Alike(metaclass=Meta): ...
    """
    dataset = dataset_of(f"return 1 if {test} else 2", above)
    dataset.match = dataset.namespace["PATTERN"].match
    assert_like_plain(dataset)

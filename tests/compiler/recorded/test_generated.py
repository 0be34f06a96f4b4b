"""Generated Datasets give what the plain path gives, while their files and their state change.

The last test plants faults in both runtimes, to show that these programs would find them.
"""

import functools
import json
import random
import re
import textwrap
from typing import NamedTuple

import numpy as np
import pytest
import torch
from hypothesis import settings
from PIL import Image
from recording import dataset_of, loader_for, lookups
from support import assert_share, global_states, picture, pixels, seed_all, settle

from stoker.cache.codec import Encoded
from stoker.compiler.recorded import pacing
from stoker.compiler.recorded.keyed import graph, keys, nodes, results
from stoker.compiler.recorded.keyed.forcing import Forcer
from stoker.compiler.recorded.keyed.nodes import Expression
from stoker.compiler.recorded.whole import reads
from stoker.compiler.recorded.whole.calls import DRAWS as HAS_DRAWN
from stoker.compiler.recorded.whole.memo import SampleMemo
from stoker.compiler.recorded.whole.reads import Context
from stoker.compiler.recorded.whole.watcher import Watcher
from stoker.state.compare import difference

pytestmark = pytest.mark.filterwarnings("ignore:The given NumPy array is not writable")

SIZE, BATCH_SIZE, EPOCHS = 12, 4, 5
PROGRAMS = max(settings().max_examples // 18, 8)  # of each kind
SUFFIXES = ("png", "jpg", "npy", "txt", "json")
# A pure program neither draws nor writes to the Dataset.
KINDS = ("pure", "stateful", "rarely random", "random")

ABOVE = """
GAIN, TOTAL, OFFSETS = 2, 0, [1, 2, 3]
class Options:
    step = 1
    def __init__(self): self.shift = 3
    @property
    def both(self): return self.shift + self.step
class Shrink:
    def __init__(self, side): self.side = side
    def __call__(self, image): return image.resize((self.side, self.side + 2))
Pair = collections.namedtuple("Pair", "first second")
def load(path):
    with open(path, "rb") as file:
        return Image.open(file).convert("RGB")
def same(x): return x
def scaled(x, by=3): return x * by + GAIN
def mark(x, value): x[1, 1] = value % 256
def halves(x): return x[:len(x) // 2 + 2], x[len(x) // 2 - 2:]
def rows(x):
    for number in range(2):
        yield x[number]
def count(by):
    global TOTAL
    TOTAL += by
    return TOTAL
"""

# In a template, A and B are arrays of bytes, T is a tensor, M an image, L a list of arrays, and D a
# dict of them. Each is a variable that exists, and its lower case is a new one, as is n, a number.
# N is an expression for a number, R one that reads an array, C a condition, and S a block. A suffix
# is the path of such a file.
READS = [
    "{a} = cv2.imread({png})",
    "{a} = cv2.imread({jpg}, cv2.IMREAD_COLOR)",
    "{a} = cv2.imdecode(np.fromfile({png}, np.uint8), 1)",
    "{a} = cv2.imdecode(np.frombuffer(Path({jpg}).read_bytes(), np.uint8), 1)",
    "{a} = np.load({npy})",
    "with open({npy}, 'rb') as file:\n    {a} = np.load(file)",
    "{a} = np.array(Image.open({png}))",
    "{m} = Image.open({png})",
    "{m} = Image.open({jpg}).convert('RGB')",
    "{m} = load({png})",
    "{m} = Image.open(io.BytesIO(Path({jpg}).read_bytes()))",
    "with Image.open({png}) as opened:\n    {m} = opened.convert('RGB')",
    "with Image.open({jpg}) as {m}:\n    {m}.load()",
    "with open({png}, 'rb') as file:\n    {m} = Image.open(file).copy()\n    {n} = file.tell()",
]
VALUES = [
    "{n} = int(open({txt}).read())",
    "{n} = len(Path({txt}).read_text().strip() * 2) + int(os.path.exists({png}))",
    "with open({json}) as file:\n    {n} = json.load(file)['boxes'][0][1]",
    "{n} = {N} + {N}",
    "{n} = int({A}.sum()) % 251",
    "{n} = int({A}[1, 1, 0]) + {A}.shape[0] + len({B})",
    "{n} = int({T}.float().mean().item())",
    "{n} = {M}.size[0] + {M}.getpixel((1, 1))[0]",
    "{n} = int({A} is {B}) + 2 * isinstance({A}, np.ndarray)",
    "{n} = sum(int(row.max()) for row in rows({A}))",
    "{n} = max([x + {N} for x in self.records[i]['box'] if x % 3] + [0])",
    "{n} = sorted(OFFSETS, key=lambda x: (x * {N}) % 5)[0]",
    "{a} = {A} + {N} % 7",
    "{a} = 255 - {A}",
    "{a} = {A}.copy()",
    "{a} = scaled({A})",
    "{a} = {A} * self.weights",
    "{a} = {A}[:8, :8] ^ {B}[:8, :8]",
    "{a} = np.clip({A}, {N} % 50, 200)",
    "{a} = np.where({A} > 99, {A}, {N} % 9).astype(np.uint8)",
    "{a} = np.concatenate([{A}[:, :8], {B}[:, :8]])",
    "{a} = cv2.resize({A}, (40 + {N} % 3, 44))",
    "{a} = cv2.GaussianBlur({A}, (5, 5), 1 + {N} % 3)",
    "{a} = cv2.flip({A}, {N} % 2)",
    "{a} = cv2.cvtColor({A}, cv2.COLOR_BGR2RGB)",
    "{a} = (lambda x, k={N}: x // (1 + k % 3))({A})",
    "{a} = np.array({M})",
    "{a} = np.asarray({M}).copy()",
    "{a} = self.images[i] + 1",
    "{t} = torch.tensor({A}.copy())",
    "{t} = {T} * 2 + {N} % 5",
    "{t} = {T}.flip({N} % 2)",
    "{t} = {T}.float().div(2).byte()",
    "{m} = {M}.resize((40, 40 + {N} % 3))",
    "{m} = {M}.crop((1, {N} % 3, 30, 32))",
    "{m} = {M}.transpose({N} % 2)",
    "{m} = {M}.convert('L').convert('RGB')",
    "{m} = self.shrink({M})",
    "{m} = Image.fromarray({A})",
]
ALIASES = [
    "{a} = {A}",
    "{a} = same({A})",
    "{a} = {A}[1:]",
    "{a} = {A}[{N} % 3:, 1:]",
    "{a} = {A}[..., ::-1]",
    "{a} = {A}.transpose(1, 0, 2)",
    "{a} = {A}.reshape({A}.shape)",
    "{a} = np.ascontiguousarray({A})",
    "{a} = {A}.astype(np.uint8, copy=False)",
    "{a} = {A} if {C} else {B}",
    "{a}, _ = halves({A})",
    "{a} = Pair({A}, {B}).second",
    "{a} = {T}.numpy()",
    "{t} = torch.from_numpy(np.ascontiguousarray({A}))",
    "{t} = {T}.permute(1, 0, 2)",
    "{t} = {T}[1:].contiguous()",
    "{m} = same({M})",
    "{l} = [{A}, {B}, {A}]",
    "{l} = [x[1:] for x in ({A}, {B})]",
    "{l} = list(map(lambda x: x[:, 1:], {L}))",
    "{d} = dict(x={A}, y={B}[1:])",
    "{d} = {{key: x for key, x in zip('xy', {L})}}",
    "{a} = {L}[{N} % 2]",
    "{a} = {D}['x']",
]
# Something changes between a call that may be put off and the use of its result. Chance alone
# would seldom line these up while the value is still lazy.
HAZARDS = [
    "{a} = {R}\n{b} = {a}[1:]\n{a}[2] = {N} % 256\nout.append({b} + 1)",
    "{a} = {R}\n{b} = {a}[:, 1:]\n{b}[2] = {N} % 256\nout.append({a} // 2)",
    "{a} = {R}\n{b} = {a}[1:]\nmark({a}, {N})\nout.append(int({b}.sum()))",
    "{a} = {R}\n{b} = {a} + 1\n{a} //= 2\nout += [{a}, {b}]",
    "{a} = {R}\n{b} = 255 - {a}\n{a}[1] = 9\nout += [{a}, {b}]",
    "side = [70, 72]\n{a} = cv2.resize({R}, side)\nside[0] = 20 + {N} % 9\nout.append({a})",
    "gains = np.ones(3, np.uint8)\n{a} = {R} * gains\ngains += 1 + {N} % 9\nout.append({a})",
    "{a} = self.images[i] // 2\n{b} = {R}[:40, :40] ^ {a}\n{a}[1] = {N} % 256\nout.append({b})",
]
READERS = ["cv2.imread({png})", "cv2.imread({jpg})", "np.array(load({png}))", "np.load({npy})"]
WRITES = [
    "{A}[{N} % 4] = {N} % 256",
    "{A}[:4, :4] = {B}[2:6, 2:6]",
    "{A}[{A} > 200] = {N} % 9",
    "{A} += {N} % 5",
    "{A} //= 2",
    "{A}[1:3] ^= 85",
    "{A}[0].fill({N} % 256)",
    "mark({A}, {N})",
    "np.add({A}, 1, out={A})",
    "{T}.add_({N} % 5)",
    "{T}[1] = {N} % 256",
    "{M}.putpixel((1, 1), ({N} % 256, 2, 3))",
    "{M}.paste((9, {N} % 256, 9), (0, 0, 4, 4))",
    "{M}.thumbnail((36, 36))",
    "{L}[0][2] = {N} % 256",
    "{L}.append({A})",
    "{L}.reverse()",
    "{D}['x'] = {A}",
    "{D}['y'] += 1",
    "for each in {L}:\n    each += 1",
]
STATE_WRITES = [
    "self.calls += 1\n{n} = self.calls",
    "self.seen.append({N})",
    "self.labels[i] += 1",
    "self.labels[(i + 1) % 12] = {N} % 99",
    "self.table[i, 0] += 1",
    "row = self.table[i]\nrow += 1",
    "self.records[i]['box'][0] += 1",
    "box = self.records[i]['box']\nbox.reverse()",
    "{n} = count(1)",
    "{a} = self.images[i]\n{a}[0] += 1",
    "{a} = self.images[i][1:]",
    "{a} = self.last\nself.last = {A}",
    "{a} = self.loaded.setdefault(i, {A})",
    "if i not in self.loaded:\n    self.loaded[i] = {A}\n{a} = self.loaded[i]",
    "self.weights[0] += 1",
    "self.options.shift = {N} % 9",
]
BLOCKS = [
    "if {C}:\n{S}",
    "if {C}:\n{S}\nelse:\n{S}",
    "for turn in range({N} % 3):\n{S}",
    "for turn in range(3):\n{S}\n    if {C}:\n        break\nelse:\n{S}",
    "left = 2\nwhile (left := left - 1) >= 0 and {C}:\n    {A}[left] = 7",
    "try:\n{S}\n    if {C}:\n        raise KeyError(i)\n{S}\nexcept KeyError:\n{S}",
    "try:\n{S}\nexcept Exception as error:\n    out.append(type(error).__name__)\nfinally:\n{S}",
    "try:\n    {a} = np.array(load({png}))\nexcept OSError:\n    {a} = self.images[i].copy()",
    "try:\n    {n} = 99 // ({N} % 4)\nexcept ZeroDivisionError:\n    {n} = -1",
    "with contextlib.suppress(IndexError):\n{S}\n    out.append(int({A}[{N} * 9, 0, 0]))",
    "def inner():\n    return {A}[1:] + {N} % 3\n{S}\n{a} = inner()",
    "if i == {N} % 40:\n    raise ValueError(f'sample {{i}}')",
]
NUMBERS = [
    *("i", "1", "2", "5", "self.k", "self.labels[i]", "int(self.table[i, 1])", "GAIN"),
    *("int(self.table[i].sum())", "self.records[i]['box'][0]", "OFFSETS[i % 3]"),
    *("int(self.images[i].sum()) % 97", "int(self.weights.sum())", "sum(OFFSETS)"),
    *("self.options.both", "getattr(self, 'epoch', 0)", "len(self.seen)"),
]
DRAWS = [
    *("random.randint(0, 9)", "int(random.random() * 9)", "int(np.random.randint(9))"),
    *("int(torch.randint(9, ()))", "int(self.generator.integers(9))", "self.chance.randrange(9)"),
]
CONDITIONS = ["{N} % 2", "{N} % 3 == 0", "i < 6", "self.is_on", "{A}.mean() > 125"]
# Each is run with the Dataset as `d`, its globals as `names`, an index `j` and a number `k`.
CHANGES = {
    "self.k": "d.k += k",
    "self.is_on": "d.is_on = not d.is_on",
    "'epoch'": "d.epoch = k",
    "self.labels": "d.labels[j] += k",
    "self.table": "d.table[j, 1 + k % 2] += k",
    "self.images": "d.images[j, :3] += k",
    "self.weights": "d.weights[1] += k",
    "self.records": "d.records[j]['box'][0] += k",
    "self.seen": "d.seen.append(k)",
    "self.loaded": "d.loaded.pop(j, None)",
    "self.shrink": "d.shrink.side = 40 + k",
    "self.options": "d.options.shift += k",
    ".both": "type(d.options).step += k",
    "GAIN": "names['GAIN'] += k",
    "OFFSETS": "names['OFFSETS'][j % 3] += k",
    "scaled(": "names['scaled'].__defaults__ = (k,)",
    **{f"self.{suffix}": f"files.change(j, {suffix!r}, k)" for suffix in SUFFIXES},
}


class Program(NamedTuple):
    body: str
    changes: dict[int, str]  # by the number of batches before each
    options: dict

    def __str__(self):
        return f"{self.body}\n\nchanges: {self.changes}\noptions: {self.options}"


class Writer:
    """Fills in templates, and knows which variables exist."""

    def __init__(self, kind, chance):
        self.kind, self.chance, self.count = kind, chance, 0
        self.names = []

    def fill(self, template, depth=0):
        fields, made = {}, []

        def field(match):
            key = match[1]
            if key in "NRCS":
                return self.part(key, depth)
            if key in SUFFIXES:
                return f"self.{key}[{self.chance.choice(['i'] * 7 + ['i // 2'])}]"
            if key not in fields and key.islower():
                self.count += 1
                made.append(fields.setdefault(key, key.replace("b", "a") + str(self.count)))
            elif key not in fields:
                # The latest are likelier, which makes long chains.
                known = self.known(key)
                fields[key] = self.chance.choice(known + known[-2:] + known[-1:])
            return fields[key]

        text = re.sub(r"(?<!{){(\w+)}", field, template).replace("{{", "{").replace("}}", "}")
        self.names += made
        return text

    def known(self, key):
        return [name for name in self.names if name[0] == key.replace("B", "A").lower()]

    def choose(self, templates, depth=0):
        usable = [t for t in templates if all(map(self.known, re.findall("{([ABTMLD])}", t)))]
        return self.fill(self.chance.choice(usable), depth)

    def part(self, key, depth):
        chance = self.chance
        if key in "CR":
            return self.choose(CONDITIONS if key == "C" else READERS)
        if key == "N":
            if self.kind == "random" and chance.random() < 0.15:
                return chance.choice(DRAWS)
            return chance.choice(NUMBERS + self.known("N") * 3)
        before = list(self.names)
        lines = [self.statement(depth + 1) for _ in range(chance.randint(1, 2))]
        self.names = before
        return textwrap.indent("\n".join(lines), "    ")

    def statement(self, depth=0):
        state = {"pure": 0, "stateful": 3}.get(self.kind, 0.4)
        groups = [READS, VALUES, ALIASES, WRITES, HAZARDS, STATE_WRITES, BLOCKS]
        (group,) = self.chance.choices(groups, [1, 6, 4, 4, 3, state, 3 * (depth < 2)])
        return self.choose(group, depth)

    def draw(self):
        draw = self.chance.choice(DRAWS)
        if self.kind == "rarely random":
            when = self.chance.choice(["i == 7", "i % 5 == 4", "self.labels[i] > 9", "self.k > 1"])
            draw += f" if {when} else 0"
        self.count += 1
        self.names.append(f"n{self.count}")
        return f"n{self.count} = {draw}"

    def body(self, is_stacked):
        chance = self.chance
        lines = ["out = []", self.choose(READS)]
        if not self.known("A"):
            lines.append(self.fill("{a} = np.array({M})"))
        length = chance.randint(3, 9)
        draw_at = chance.randrange(length) if "random" in self.kind else None
        for place in range(length):
            lines += [self.draw()] if place == draw_at else []
            lines.append(self.statement())
        # What is left out is never forced, and the order decides which is forced first.
        given = [name for name in self.names if chance.random() < 0.7] or self.names[-1:]
        chance.shuffle(given)
        if is_stacked:
            forms = {"a": "{}[:4, :4].copy()", "t": "{}[:4, :4]", "m": "np.array({})[:4, :4]"}
            forms |= {"l": "len({})", "d": "int({}['x'].sum())", "n": "{}"}
            given = [forms[name[0]].format(name) for name in given]
            given.append("sum(int(np.sum(x)) for x in out if not isinstance(x, str))")
        elif chance.random() < 0.6:
            given = [f"np.array({name})" if name[0] in "am" else name for name in given]
            given.append("[copy.copy(x) for x in out]")
        else:
            given.append("out")
        return "\n".join([*lines, f"return {', '.join(given)}"])


def generated(kind, seed):
    chance = random.Random(f"{kind} {seed}")
    is_stacked = chance.random() < 0.3
    body = Writer(kind, chance).body(is_stacked)
    felt = [change for sign, change in CHANGES.items() if sign in body]
    batches, changes = SIZE // BATCH_SIZE, {}
    # The first two epochs are left alone, so that there is something to go stale.
    for step in range(2 * batches, EPOCHS * batches):
        if chance.random() < (0.2 if step % batches else 0.8):
            values = f"j, k = {chance.randrange(SIZE)}, {chance.randint(1, 7)}"
            changes[step] = "; ".join([values, *chance.sample(felt, min(len(felt), 2))])
    options = {"shuffle": chance.random() < 0.5, "collate_fn": None if is_stacked else list}
    return Program(body, changes, options)


class Files:
    """Each is a link to a file that is old enough to be cached, so a change needs no wait."""

    def __init__(self, folder):
        self.folder, self.changed = folder, set()
        for number in range(2 * SIZE):
            image = picture(56 + number % 2 * 4, 64, number)
            image.save(folder / f"{number}.png")
            image.save(folder / f"{number}.jpg")
            np.save(folder / f"{number}.npy", np.asarray(image))
            (folder / f"{number}.txt").write_text(f"{number * 3}\n")
            (folder / f"{number}.json").write_text(json.dumps({"boxes": [[0, number]]}))
        for suffix in SUFFIXES:
            whole = (folder / f"0.{suffix}").read_bytes()
            (folder / f"cut.{suffix}").write_bytes(whole[: len(whole) // 2])
            self.changed |= {(number, suffix) for number in range(SIZE)}
        self.restore()
        settle()

    def path(self, number, suffix):
        return self.folder / f"link {number}.{suffix}"

    def _link(self, number, suffix, target):
        self.path(number, suffix).unlink(missing_ok=True)
        self.path(number, suffix).symlink_to(f"{target}.{suffix}")

    def change(self, number, suffix, k):
        self._link(number, suffix, {6: "cut", 7: "missing"}.get(k, SIZE + (number + k) % SIZE))
        self.changed.add((number, suffix))

    def restore(self):
        while self.changed:
            number, suffix = self.changed.pop()
            self._link(number, suffix, number)


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    return Files(tmp_path_factory.mktemp("generated"))


@pytest.fixture(autouse=True)
def no_back_off(monkeypatch):
    """A runtime that gave up is tried again in the next epoch, however soon that comes."""
    monkeypatch.setattr(pacing, "BACK_OFF", 0)


def dataset_for(program, files):
    dataset = dataset_of(program.body, ABOVE, SIZE, k=1, is_on=True, calls=0, seen=[], loaded={})
    vars(dataset).update(
        {suffix: [str(files.path(i, suffix)) for i in range(SIZE)] for suffix in SUFFIXES},
        labels=list(range(SIZE)),
        table=np.arange(SIZE * 3).reshape(SIZE, 3),
        images=pixels(SIZE, 40, 40, 3),
        last=pixels(40, 40, 3),
        weights=np.ones(3, np.uint8),
        records=[{"box": [i, 2, 4]} for i in range(SIZE)],
        options=dataset.namespace["Options"](),
        shrink=dataset.namespace["Shrink"](40),
    )
    if "self.generator" in program.body or "self.chance" in program.body:
        vars(dataset).update(generator=np.random.default_rng(1), chance=random.Random(2))
    return dataset


def snapshot(value):
    """A copy that later writes do not reach."""
    if isinstance(value, (list, tuple)):
        return type(value).__name__, [snapshot(each) for each in value]
    if isinstance(value, dict):
        return {key: snapshot(each) for key, each in value.items()}
    if isinstance(value, np.ndarray):
        return value.copy()
    if isinstance(value, torch.Tensor):
        return value.clone()
    if isinstance(value, Image.Image):
        return type(value).__name__, value.mode, np.array(value)
    if isinstance(value, np.random.Generator):
        return value.bit_generator.state
    if isinstance(value, random.Random):
        return value.getstate()
    return snapshot(vars(value)) if hasattr(value, "__dict__") else value


def scribble(value):
    """A training loop may write to its batch. That must reach the Dataset, and not the cache."""
    if isinstance(value, (list, tuple, dict)):
        for each in value.values() if isinstance(value, dict) else value:
            scribble(each)
    elif isinstance(value, (np.ndarray, torch.Tensor)):
        value[:1] += 1


def next_batch(batches):
    try:
        batch = next(batches)
        seen = snapshot(batch)
    except Exception as error:
        return type(error).__name__, re.sub("0x[0-9a-f]+", "", str(error))
    scribble(batch)
    # The second shows which parts share memory.
    return seen, snapshot(batch)


def outcome(program, files, **options):
    """All that can be seen of a run, and how its last epoch was served."""
    files.restore()
    dataset, seen = dataset_for(program, files), []
    names = dataset.namespace
    seed_all()
    loader = loader_for(dataset, batch_size=BATCH_SIZE, **program.options, **options)
    for _ in range(EPOCHS):
        for number in range(len(loader)):
            exec(program.changes.get(len(seen), ""), {"d": dataset, "names": names, "files": files})
            if number == 0:
                batches = iter(loader)
            seen.append(next_batch(batches))
        assert next(batches, None) is None
    state = snapshot({**vars(dataset), "TOTAL": names["TOTAL"]})
    found = {"batches": seen, "state": state, "generators": global_states()}
    steps = loader.explain().steps if lookups(loader)[0] else []
    cached = [step.how == "cached" for step in steps]
    loader.close()
    return found, "plain" if not any(cached) else "whole" if cached[0] else "handles"


@functools.lru_cache(maxsize=32)
def plain_outcome(kind, seed, files, rng):
    return outcome(generated(kind, seed), files, rng=rng, compile=False, cache=False)[0]


def compare(kind, seed, files, rng):
    """The first difference from the plain path, if any, and how the samples were served."""
    got, how = outcome(generated(kind, seed), files, rng=rng)
    return difference(got, plain_outcome(kind, seed, files, rng), "run"), how


# The least shares of programs that are kept whole, and that have hits through handles.
FLOORS = {
    "pure": {"whole": 0.3, "handles": 0.1},
    "stateful": {"handles": 0.4},
    "rarely random": {"whole": 0.1, "handles": 0.4},
    "random": {"handles": 0.8},
}


@pytest.mark.parametrize("rng", ["stoker", "torch"])
@pytest.mark.parametrize("kind", KINDS)
def test_programs_give_what_the_plain_path_gives(kind, rng, files):
    ways, failures = [], []
    for seed in range(PROGRAMS):
        found, how = compare(kind, seed, files, rng)
        ways.append(how)
        failures += [f"seed {seed}: {found}\n{generated(kind, seed)}"] if found else []
    assert not failures, "\n\n".join(failures)
    for way, floor in FLOORS[kind].items():
        assert_share([how == way for how in ways], floor)


def always(value):
    return lambda _: lambda *_: value


def without_views(force):
    return lambda self, handle: handle.views.clear() or force(self, handle)


def without_stamps(stamps):
    return lambda *args: stamps(*args) and []


def by_name(identity_of):
    return lambda file: identity_of(file) and (ascii(file).encode(), [])


def not_copied(frozen):
    return lambda value: value if type(value) in (list, np.ndarray) else frozen(value)


def draws_allowed(spoil):
    return lambda self, why, *rest, **named: HAS_DRAWN in why or spoil(self, why, *rest, **named)


def own_facts_blank(own_digest):
    """The first digest that some steps gave stands for ever."""
    known = {}
    return lambda self, steps: known.setdefault((self, ascii(steps)), own_digest(self, steps))


# The kind of program that shows each, the owner and name of a function, and what is made of it.
FAULTS = {
    "the watcher ignores writes": ("stateful", Watcher, "write", always(None)),
    "the watcher ignores draws": ("random", Watcher, "spoil", draws_allowed),
    "the watcher ignores contents": ("pure", Watcher, "use", lambda _: lambda _, value: value),
    "the watcher ignores files' stamps": ("pure", reads, "path_stamp", always(b"")),
    "a sample's own reads are not checked": ("pure", Context, "own_digest", own_facts_blank),
    "a context always holds": ("pure", Context, "holds", lambda f: lambda c: f(c) or True),
    "a context is checked only once": ("pure", SampleMemo, "forget_checks", always(None)),
    "samples with aliases are kept": ("pure", Encoded, "has_aliases", always(False)),
    "views are not detected": ("random", results, "shares", always(False)),
    "views are not forced with their base": ("random", Forcer, "force", without_views),
    "arguments are not copied": ("random", graph, "frozen", not_copied),
    "keys leave out arguments": ("random", keys, "_digest", always(b"")),
    "keys leave out a path's stamp": ("random", keys, "_stamps", without_stamps),
    "keys leave out an open file's stamp": ("random", keys, "identity_of", by_name),
    "a forced value stays with its node": ("random", Expression, "take", lambda _: Expression.get),
    "a write that is put off is made in place": ("random", nodes, "copy_of", lambda _: lambda v: v),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_is_caught(fault, files):
    kind, owner, name, broken = FAULTS[fault]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(owner, name, broken(getattr(owner, name)))
        caught = (seed for seed in range(60) if compare(kind, seed, files, "torch")[0])
        seed = next(caught, None)
    assert seed is not None, "no program shows it"
    assert compare(kind, seed, files, "torch")[0] is None, "it differs without the fault too"

"""A user's own `__getitem__` gives the plain path's bits, whatever is written in it."""

import linecache
import random
import warnings

import numpy as np
import pandas as pd
import pytest
import torch
from cells import SIZE, written
from hypothesis import given, settings
from hypothesis import strategies as st
from support import (
    assert_same,
    assert_share,
    compiled_epoch,
    epoch,
    full_text,
    global_states,
    runs_compiled,
)
from torch.utils import data

from stoker import DataLoader
from stoker.compiler.datasets.traced import FAULT


def globals_of(dataset):
    return type(dataset).__getitem__.__globals__


def outcome(dataset, between=None, **arguments):
    """Two epochs, what they raised, and all that they left behind."""
    loader, results = DataLoader(dataset, 5, True, num_workers=0, **arguments), []
    for seed in (0, 1):
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                results.append(epoch(loader, seed))
        except Exception as error:
            results.append((type(error).__name__, str(error)))
        if between and not seed:
            between(dataset)
    state = {
        name: value for name, value in vars(dataset).items() if type(value) is not pd.DataFrame
    }
    state = {name: value for name, value in state.items() if not callable(value)}
    return results, state, len(globals_of(dataset)["CALLS"]), global_states()


def assert_exact(body, between=None):
    assert not any(FAULT in step.why for step in DataLoader(written(body)).explain().steps)
    assert_same(outcome(written(body), between), outcome(written(body), between, compile=False))


def compiles(body):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return runs_compiled(DataLoader(written(body), 5, True, num_workers=0))


SOURCES = [
    *(f"self.{name}[i]" for name in ("f64", "f32", "u8", "t8", "i64", "arrays")),
    *(
        "self.f64[i, 0]",
        "self.u8[i, 1, 2]",
        "self.f32[i, 0, 0]",
        "self.i64[i, 0, 0]",
        "self.t8[i, 0]",
    ),
    *(
        "self.f32[i:i + 3]",
        "self.u8[i:i + 6:2, 1]",
        "self.f64[i:i + 7, 0]",
        "self.f64[i - 1:i + 1]",
    ),
    *("self.u8[self.order[i]]", "self.f32[i - self.k]", "self.f64[i * 2]", "self.u8[:, 0][i]"),
    *("np.array(self.lists[i])", "torch.tensor(self.lists[i])", "torch.tensor(self.ragged[i])"),
    *("torch.tensor(self.mixed[i])", "np.float32(self.mixed[i])", "self.mixed[i]", "i"),
    *("self.frame.iloc[i].values", "self.frame.iloc[i, :2].to_numpy()", "self.frame.n[i]"),
    *("self.frame.iloc[i]['n']", "self.shuffled.loc[i, 'a']", "self.shuffled.iloc[i].n"),
    *("self.shuffled['n'][i]", "self.shuffled.iloc[i][['a', 'n']].values.astype('float32')"),
    *("self.shuffled.loc[i].drop('s').to_numpy(float)", "self.frame.at[i - 1, 'b']"),
    *("np.zeros(3)", "self.mean", "self.f64[random.randrange(9)]"),
]
CONVERSIONS = [
    *("x = torch.tensor(x)", "x = torch.as_tensor(x)", "x = torch.from_numpy(np.asarray(x))"),
    *("x = np.array(x)", "x = np.asarray(x, np.float32)", "x = torch.as_tensor(x).float()"),
    *(f"x = np.asarray(x).astype(np.{name})" for name in ("uint8", "int32", "float16", "bool_")),
    *(f"x = torch.as_tensor(x).to(torch.{name})" for name in ("long", "bfloat16", "half", "int8")),
    "x = torch.tensor(x, dtype=torch.float32)",
]
PURE = [
    *("x = x / 255", "x = x * GAIN", "x = 1 - x", "x = x + self.half", "x = x * 0.1", "x = -x"),
    *("x = 3 / x", "x = x // 7", "x = x > 9", "x = x - self.mean", "x = double(x)", "x = x + i"),
    *("x = x * torch.tensor(0.3, dtype=torch.float64)", "x = x * np.float32(0.3)", "x = x + y"),
    *("x = x.clip(0, 9)", "x = x[..., ::2]", "x = x[None]", "x = x.T", "x = x.reshape(-1)"),
    *("x = x[..., 0]", "x = x.squeeze()", "x = x[..., ::-1]", "x = x.max()", "x = x / x.max()"),
    *(
        "y = x",
        "y = x[..., :1]",
        "y = x * 1",
        "x, y = y, x",
        "y = len(x.shape)",
        "y = x.dtype.itemsize",
    ),
    *("x = x if self.k > 2 else y", "for _ in range(2): x = x + 1", "y = [x, i]", "y = {'a': x}"),
    *("if isinstance(x, np.ndarray): x = x + 1", "assert i < 99", "y = f'{i:03}'", "y = 0"),
]
WRITES = [
    *("x += 1", "x *= 2", "x /= 3", "x[...] = 4", "x[x > 9] = 0", "y += 1", "x.mul_(2)", "i += 1"),
    *("x = scribble(x)", "scribble(y)", "self.count += 1", "y = self.bump()", "CALLS.append(i)"),
    *("self.order[0] = 0", "x = x + self.k"),
]
RANDOM = [
    *("x = jitter(x)", "x = x + np.random.rand()", "y = torch.rand(1)", "np.random.seed(i)"),
    *(
        "if random.random() < 0.5: x = x * 2",
        "if i == 7: x = x * 0",
        "assert i != 7",
        "self.f64[i + 9]",
    ),
]
LINES = st.one_of(
    *map(st.sampled_from, (CONVERSIONS, CONVERSIONS, PURE, PURE, PURE, WRITES, RANDOM))
)
RESULTS = st.sampled_from(["x", "x, y", "{'x': x, 'rest': [y, i]}", "x, self.shuffled.s[i]"])


@pytest.mark.timeout(600)
def test_generated_bodies():
    compiled = []

    @settings(max_examples=4 * settings().max_examples)
    @given(st.sampled_from(SOURCES), st.lists(LINES, max_size=4), RESULTS)
    def compare(source, lines, result):
        body = "\n".join([f"x = {source}", "y = self.f64[i, 0]", *lines, f"return {result}"])
        assert_exact(body)
        compiled.append(compiles(body))

    compare()
    assert_share(compiled, 0.38)


# Their samples differ in shape or type, raise, or draw.
IRREGULAR = [
    "self.f64[i:i + 7, 0]",
    "self.f64[i - 1:i + 1]",
    "self.f64[i * 2]",
    "torch.tensor(self.ragged[i])",
    "torch.tensor(self.mixed[i])",
    "np.float32(self.mixed[i])",
    "self.mixed[i]",
    "self.frame.at[i - 1, 'b']",
    "self.f64[random.randrange(9)]",
]


@pytest.mark.parametrize("source", SOURCES)
def test_every_source_with_every_conversion(source):
    bodies = [f"x = {source}\n{line}\nreturn x" for line in ("pass", *CONVERSIONS)]
    for body in bodies:
        assert_exact(body)
    if source not in IRREGULAR:
        assert_share(list(map(compiles, bodies)), 0.9)


CHANGES = {
    "an array in place": lambda d: d.f64.fill(1),
    "a constant in place": lambda d: d.mean.fill(9),
    "an attribute": lambda d: setattr(d, "k", 1),
    "a global": lambda d: globals_of(d).update(GAIN=5),
    "a helper": lambda d: globals_of(d).update(double=abs),
    "a list in place": lambda d: d.lists[3].reverse(),
    "a frame in place": lambda d: d.frame.iloc.__setitem__((slice(None), 0), 7.0),
    "a frame's rows": lambda d: d.frame.sort_values("a", inplace=True, ignore_index=True),
    "a property": lambda d: setattr(type(d), "half", 9),
}
EVERYTHING = """
    x = double(self.f64[i] - self.mean) * GAIN + self.half
    y = self.u8[i] / self.mean if self.k > 2 else self.u8[i]
    return x, y, torch.tensor(self.lists[i]), self.frame.iloc[i]["a"]
"""


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_shows_in_the_next_epoch(change):
    assert compiled_epoch(DataLoader(written(EVERYTHING), 5))
    assert_exact(EVERYTHING, CHANGES[change])


def test_an_assignment_in_the_loop_shows_in_the_next_batch():
    dataset = written("return self.i64[i] * 0 + GAIN + self.k")
    seen = []
    for batch in DataLoader(dataset, 4):
        seen.append(batch.max().item())
        globals_of(dataset)["GAIN"] += 10 * (len(seen) == 1)
        dataset.k += 100 * (len(seen) == 2)
    assert seen == [5, 15, 115]


def test_a_patched_library_function_decides(monkeypatch):
    loader, real = DataLoader(written("return torch.tensor(self.f64[i])"), 12), torch.tensor
    compiled_epoch(loader)
    monkeypatch.setattr(torch, "tensor", lambda value: real(value) * 0)
    assert not next(iter(loader)).any()


def test_planning_runs_none_of_the_users_code_and_draws_nothing():
    dataset = written(
        "x = scribble(self.f64[i])\nreturn jitter(x), np.random.rand(), torch.rand(1)"
    )
    before = (dataset.f64.copy(), global_states())
    DataLoader(dataset).explain()
    assert_same((dataset.f64, global_states()), before)
    assert not globals_of(dataset)["CALLS"]


def test_a_source_that_has_changed_since_it_was_run_is_not_read():
    dataset = written("return self.f64[i] * 2")
    lines = linecache.cache[type(dataset).__getitem__.__code__.co_filename][2]
    lines[-1] = lines[-1].replace("2", "3")
    assert "has changed" in str(DataLoader(dataset).explain())
    assert_same(epoch(DataLoader(dataset, 4)), epoch(data.DataLoader(dataset, 4)))


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("if self.f64[i].max() > 0: pass", "a test on a per-sample value. Move"),
        ("self.count += 1", "writes to self.count"),
        ("self.f64[i] += 1", "writes to self.f64[i]"),
        ("while False: pass", "a while loop"),
        ("for _ in iter(int, 1): break", "iter has no whole-batch form"),
    ],
)
def test_explain_shows_the_line_and_the_cause(line, words):
    why = DataLoader(written(f"{line}\nreturn self.f64[i]")).explain().steps[0].why
    assert words in why and line in why and "<cell" in why


def test_an_error_is_the_users_own_with_their_line():
    with pytest.raises(IndexError) as caught:
        list(DataLoader(written("return self.f64[i * 2]"), 4))
    assert "self.f64[i * 2]" in full_text(caught.value) and "sample 9" in full_text(caught.value)


@pytest.mark.parametrize("kind", [list, np.array, torch.tensor])
def test_a_sampler_whose_indices_are_not_ints(kind):
    dataset = written("return torch.tensor(i * 0.5), f'{i!r}', isinstance(i, int)")
    order = data.SubsetRandomSampler(kind([3, 1, 8]))
    for sampler in (order, [1, np.int64(2), 3]):
        want = epoch(data.DataLoader(dataset, 2, sampler=sampler))
        assert_same(epoch(DataLoader(dataset, 2, sampler=sampler)), want)


class Drawing(float):
    def __mul__(self, other):
        return random.random()


def test_one_entry_whose_operators_are_the_users_code():
    def make():
        return written("return self.odd[i] * 2", odd=[*[1.0] * (SIZE - 2), Drawing(1), 1.0])

    assert_same(outcome(make()), outcome(make(), compile=False))


def test_a_plan_that_keeps_giving_up_is_dropped():
    loader = DataLoader(written("return torch.tensor(self.ragged[i])"), 1)
    for _ in range(3):
        list(loader)
    assert "compiled for samples like the first" in str(loader.explain())


@pytest.mark.spot_checked
def test_the_guard_catches_a_wrong_step(monkeypatch):
    from stoker.compiler.batch import columns

    dataset = written("return self.f64[i] * 2, self.shuffled.s[i]")
    monkeypatch.setattr(columns, "_through", lambda steps, stack: stack)
    with pytest.warns(RuntimeWarning, match="disagree"):
        assert_same(epoch(DataLoader(dataset, 5)), epoch(data.DataLoader(dataset, 5)))


@pytest.mark.parametrize(
    "body",
    [
        "y = [0] * 5\ny[int(jitter(i)) % 5] = 1\nreturn y",
        "y = [101] + [self.k] * 2\ny.append(i)\nreturn y",
        "y = torch.FloatTensor([0, 0, 32])\ny += torch.randn(3)\nreturn y",
        "y = [0] * 2\ny.append(i)\nreturn len(y), y[-1]",
        "np.random.shuffle(self.mean)\nreturn self.f64[i] * self.mean[0]",
        "np.random.shuffle(self.mean[:2])\nreturn self.f64[i] * self.mean[0]",
        "self.f32.uniform_()\nreturn self.f64[i] * self.f32[0, 0, 0].item()",
        "x = torch.tensor(self.f64[i])\nx.unsqueeze_(0)\nreturn x, x.shape[0], x.ndim, len(x)",
        "x = self.f32[i]\nx.unsqueeze_(0)\nreturn x, x.shape[0]",
        "x = jitter(i)\nreturn x, self.shuffled.loc[i + 3, 'a']",
    ],
)
def test_unknown_code_that_writes_to_what_looked_constant(body):
    # The look-up in a frame makes it worth running as a trace.
    assert_exact(f"first = self.frame.iloc[i, 1]\n{body}")

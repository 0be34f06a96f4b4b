"""A plan copies only what its guard watches. All other data is read anew for each batch."""

import tracemalloc
import warnings

import numpy as np
import pandas as pd
import pytest
import torch
from cells import SIZE, written
from PIL import Image
from support import TorchLoader, assert_same, compiled_epoch, picture, pixels, settle
from torchvision import transforms

from stoker import DataLoader
from stoker.compiler.datasets.traced import TracedDataset

LONG = 5000


def dataset_for(body, **more):
    numbers = np.arange(LONG, dtype=float)
    table = pd.DataFrame({"a": numbers, "b": numbers.astype("f4") / 3, "n": np.arange(LONG)})
    wide = pd.DataFrame(pixels(SIZE, 300), dtype=np.int64).add_prefix("p")
    return written(
        body,
        big=numbers.copy(),
        grid=torch.rand(LONG, 3, generator=torch.Generator().manual_seed(0)),
        images=pixels(SIZE, 80, 80),
        mean_image=np.ones((80, 80)),
        mask=np.arange(40_000) < 2,
        rows=pixels(SIZE, 40_000),
        long=list(range(LONG)),
        words={str(number): number for number in range(LONG)},
        settings={"gain": 2, "axes": [0, 1]},
        pair=[numbers.copy(), numbers.copy()],
        table=table,
        named=table.copy().assign(s=[f"name {number}" for number in range(LONG)], t=True),
        series=table["a"].copy(),
        wide=wide,
        features=list(wide.columns[1:]),
        **more,
    )


def around_a_change(loader_class, dataset, change, **arguments):
    """Two epochs, with the change after the first batch."""
    loader, batches = loader_class(dataset, 4, num_workers=0, **arguments), []
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for _ in range(2):
            for batch in loader:
                batches.append(batch)
                if len(batches) == 1:
                    exec(change, {"d": dataset, "np": np, "torch": torch, "T": transforms})
    return batches


def assert_follows(make, change, **arguments):
    want = around_a_change(TorchLoader, make(), change, **arguments)
    with pytest.raises(AssertionError):
        assert_same(around_a_change(TorchLoader, make(), "pass", **arguments), want)
    assert_same(around_a_change(DataLoader, make(), change, **arguments), want)


LARGE = [
    ("self.f64[i] - self.big.mean()", "d.big[7] = 1e6"),
    ("self.f64[i] - self.big[9]", "d.big[9] = -1"),
    ("self.grid[:, 1][i]", "d.grid.mul_(2)"),
    ("self.big.astype('f4')[i]", "d.big += 1"),
    ("self.big[self.order][i]", "d.big += 1"),
    ("torch.from_numpy(self.big).float()[i]", "d.big += 1"),
    ("self.images[i] - self.mean_image", "d.mean_image[3] = 7"),
    ("self.images[i] / (self.mean_image + 1)", "d.mean_image[3] = 7"),
    ("self.u8[i] / self.big[1::2400]", "d.big[2401] = 7"),
    ("self.u8[i] * self.big[::2400].max()", "d.big[2400] = 1e6"),
    ("self.rows[i][self.mask].shape[0]", "d.mask[5] = True"),
    ("self.long[i]", "d.long.reverse()"),
    ("i + self.long[-1]", "d.long[-1] = 0"),
    ("i + max(self.long)", "d.long[300] = 10**6"),
    ("i + len(self.long[2:])", "d.long.pop()"),
    ("torch.tensor(self.long)[i]", "d.long.reverse()"),
    ("i + self.words['9']", "d.words['9'] = 0"),
    ("i + self.words.get('new', 0)", "d.words['new'] = d.words.pop('1')"),
    ("i * 2 if '1' in self.words else i", "d.words['new'] = d.words.pop('1')"),
    ("i * 2 if 4000 in self.long else i", "d.long[4000] = 0"),
    ("i * self.settings['gain']", "d.settings['gain'] = 3"),
    ("[self.big[i] + n for n in self.settings['axes']]", "d.settings['axes'][0] = 7"),
    ("np.stack(self.pair)[:, i]", "d.pair[1] += 1"),
    ("self.pair[0][i]", "d.pair[0] = d.pair[0] + 1"),
    ("self.big[i] / self.table['a'].values.max()", "d.table.iloc[99, 0] = 1e6"),
]
CELLS = [
    *("self.table.iloc[i, 0]", "self.table['a'][i]", "self.table.a.iloc[i]"),
    *("self.table.loc[i, 'a']", "self.table.at[i, 'a']", "self.table.iloc[i]['a']"),
    *("self.table.a.values[i]", "self.table.values[i, 0]", "self.named.iloc[i].a"),
    *("self.table.iloc[i].values", "self.table.iloc[i][:2].to_numpy('f4')"),
    *("self.table[['n', 'a']].values[i]", "self.table.iloc[:, :2].to_numpy()[i]"),
    *("self.table.drop(columns='b').values[i]", "self.table.loc[i, ['n', 'a']].values"),
    *("self.named.iloc[i].drop('s').values.astype('f4')", "self.named.iloc[i, :3].to_numpy(int)"),
]
FRAMES = [
    *((cell, "d.table.iloc[5, 0] = d.named.iloc[5, 0] = 3") for cell in CELLS),
    ("self.table.iloc[i]['n']", "d.table.loc[6, 'n'] = 2**53 + 1"),
    ("self.series[i]", "d.series[6] = -1"),
    ("self.named.s[i]", "d.named.loc[6, 's'] = 'other'"),
    ("self.named.iloc[i]['s']", "d.named.iloc[6, 3] = 'other'"),
    ("self.named['s'].values[i]", "d.named.at[6, 's'] = 'other'"),
    ("self.wide.loc[i, self.features].values", "d.features[5] = d.features[99]"),
    ("self.wide.iloc[i][self.features].values.astype('u1')", "d.wide.iloc[6] = 300"),
]


@pytest.mark.parametrize("first", ["pass", "jitter(self.frame.iloc[i, 0])"])
@pytest.mark.parametrize(("value", "change"), [*LARGE, *FRAMES])
def test_a_write_shows_in_the_next_batch(value, change, first):
    assert_follows(lambda: dataset_for(f"{first}\nreturn {value}"), change)


@pytest.mark.parametrize("value", [*CELLS, "self.named.s[i]", FRAMES[-2][0]])
def test_no_call_of_pandas_is_left_for_each_sample(value, monkeypatch):
    dataset = dataset_for(f"return {value}")
    assert compiled_epoch(DataLoader(dataset, 4))
    names = {node.op.name for node in TracedDataset(dataset, int)._trace.graph.nodes}
    assert names & {"row", "cell"} or names <= {"getitem", "position", ".astype"}


def test_many_strings_with_a_missing_one():
    dataset = dataset_for("return i, self.named.s[i]")
    dataset.named.loc[100, "s"] = None
    order = [list(range(64)), list(range(64, 128))]
    got, want = (list(cls(dataset, batch_sampler=order)) for cls in (DataLoader, TorchLoader))
    assert_same(got, want)


def test_planning_a_frame_copies_none_of_it():
    table = pd.DataFrame(np.zeros((200_000, 5))).add_prefix("c").assign(y=1)
    dataset = written(
        "row = self.t.iloc[i]\nreturn row.values[:-1].astype('f4'), row['y']", t=table
    )
    TracedDataset(dataset, int)
    tracemalloc.start()
    try:
        assert TracedDataset(dataset, int).schema
        assert tracemalloc.get_traced_memory()[1] < len(table)
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    "value", ["self.t.iloc[i].values", "self.t[0][i]", "self.t[0].iloc[i] > 0"]
)
def test_a_plan_does_not_make_pandas_copy_at_a_write(value):
    memory = np.zeros((SIZE, 2))
    dataset = written(f"return {value}", t=pd.DataFrame(memory, copy=False))
    node = TracedDataset(dataset, int)
    dataset.t.iloc[3, 0] = 5
    assert node.schema and memory[3, 0] == 5


@pytest.mark.parametrize(
    ("value", "names"),
    [
        ("self.f64[i], self.long[i], self.arrays[i], self.ragged[i][0]", ""),
        ("self.big[i]", "big"),
        ("self.u8[i] / self.mean", "mean"),
        ("self.f64[i] * self.mean.max()", "mean"),
        ("self.images[i] - self.mean_image", "images mean_image"),
        ("self.table.iloc[i, 0]", "table"),
        ("self.series[i]", "series"),
        ("self.f64[i % len(self.long)]", "long"),
        ("self.scale(self.u8[i])", "scale"),
    ],
)
def test_what_a_plan_depends_on(value, names):
    dataset = dataset_for(f"return {value}", scale=transforms.ToTensor())
    listed = set(map(id, TracedDataset(dataset, int).depends_on()))
    assert {name for name, each in vars(dataset).items() if id(each) in listed} == {*names.split()}


def test_a_small_view_of_a_large_array_is_watched_by_content():
    dataset = dataset_for("return self.u8[i] / self.big[1:4]")
    listed = TracedDataset(dataset, int).depends_on()
    assert any(each.shape == (3,) and np.shares_memory(each, dataset.big) for each in listed)


@pytest.mark.parametrize(
    "change",
    [
        "d.chain.transforms[1].transforms.append(T.Normalize(1, 2))",
        "d.chain.transforms = [T.PILToTensor()]",
        "type(d).__getitem__.__code__ = (lambda self, i: i).__code__",
    ],
)
def test_a_chain_or_a_function_that_is_changed_in_place(change):
    def make():
        chain = transforms.Compose([transforms.CenterCrop(2), transforms.Compose([])])
        chain.transforms[1].transforms.append(transforms.ToTensor())
        return written(
            "from PIL import Image\nreturn self.chain(Image.fromarray(self.u8[i]))", chain=chain
        )

    assert_follows(make, change)


@pytest.mark.parametrize(
    "change",
    ["d.paths[4:12] = d.paths[11:3:-1]", "d.rewrite(d.paths[5])", "d.mean_image += 1"],
)
@pytest.mark.parametrize("first", ["pass", "jitter(i)"])
def test_files_paths_and_a_large_constant_after_a_reader(change, first, tmp_path):
    body = f"""
        from PIL import Image
        image = self.scale(Image.open(self.paths[i]).convert("RGB"))
        centred = (np.array(Image.open(self.paths[i]).convert("L")) - self.mean_image).max()
        {first}
        return image, centred
    """

    def rewrite(path):
        Image.new("RGB", (80, 80), "red").save(path)

    def make():
        paths = [str(tmp_path / f"{number}.png") for number in range(SIZE)]
        for number, path in enumerate(paths):
            picture(80, 80, number).save(path)
        settle()
        return dataset_for(body, paths=paths * 30, rewrite=rewrite, scale=transforms.ToTensor())

    assert_follows(make, change)

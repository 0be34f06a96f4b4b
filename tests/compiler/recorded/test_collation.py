"""A `collate_fn` of the user's: the functions that it wraps, and one that only regroups."""

import itertools
import random
from functools import partial

import pytest
import torch
from recording import assert_like_plain, calls_in, dataset_of, is_kept_whole, loader_for, module_of
from support import TorchLoader, assert_same, epoch
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import default_collate

from stoker.compiler.collation import choice
from stoker.compiler.collation.regrouping import only_regroups
from stoker.compiler.collation.sequences import pad_sequences
from stoker.errors import FallBack

LARGE = "return torch.full((300, 300), i).sqrt(), i"
TOKENS = "return {'ids': torch.arange(1 + i * 7 % 30), 'label': i}"


def skipping(samples):
    return default_collate([each for each in samples if each[1] % 3])


def padding(samples, value=0):
    ids = [each["ids"] for each in samples]
    return pad_sequence(ids, batch_first=True, padding_value=value), list(map(len, ids))


class Remembering:
    """It mixes each batch with the first."""

    first = None

    def __call__(self, samples):
        images, _ = default_collate(samples)
        self.first = images if self.first is None else self.first
        return images + self.first


def test_a_function_that_wraps_default_collate():
    loader = assert_like_plain(dataset_of(LARGE), collate_fn=skipping)
    assert is_kept_whole(loader) and "stack_tensors" in calls_in(loader)


def test_what_a_function_keeps_of_its_batch_stays_as_it_is_in_a_worker():
    dataset = dataset_of(LARGE, size=90)
    got = epoch(loader_for(dataset, collate_fn=Remembering(), num_workers=1, batch_size=3))
    assert_same(got, epoch(TorchLoader(dataset, 3, collate_fn=Remembering())))
    dropped = [each.sum() for each in loader_for(dataset, collate_fn=Remembering(), num_workers=1)]
    assert dropped == [each.sum() for each in got]


@pytest.mark.parametrize("collate_fn", [padding, partial(padding, value=-100)])
def test_a_function_that_pads(collate_fn):
    loader = assert_like_plain(dataset_of(TOKENS, size=48), collate_fn=collate_fn, batch_size=24)
    calls = calls_in(loader)
    assert is_kept_whole(loader) and "pad_sequences" in calls and "pad_sequence" not in calls


def test_sequences_are_padded_as_torch_pads_them_or_not_at_all():
    dtypes = (torch.int64, torch.int8, torch.uint8, torch.float32, torch.float16, torch.bool)
    values = (0, -0.0, 1, -100, 255, 0.5, 1 << 40, float("nan"), float("-inf"), True)
    chooser, padded = random.Random(0), 0
    for dtype, *settings in itertools.product(dtypes, (True, False), values, ("left", "right")):
        sequences = [torch.arange(chooser.randrange(40)).to(dtype)[::2] for _ in range(20)]
        try:
            assert_same(pad_sequences(sequences, *settings), pad_sequence(sequences, *settings))
            padded += 1
        except FallBack:
            pass
    assert padded > 60


@pytest.mark.parametrize(
    "odd", [torch.ones(2, 2), torch.ones(2).long(), torch.ones(2, requires_grad=True), [1.0]]
)
def test_one_odd_sequence_is_left_to_torch(odd):
    with pytest.raises(FallBack):
        pad_sequences([*[torch.ones(3)] * 30, odd])


@pytest.mark.spot_checked
def test_wrong_padding_is_caught_by_the_spot_check(monkeypatch):
    monkeypatch.setattr(choice, "pad_sequences", lambda *a, **k: pad_sequences(*a, **k) + 1)
    with pytest.warns(RuntimeWarning, match="disagree"):
        assert_like_plain(dataset_of(TOKENS, size=48), collate_fn=padding, batch_size=24)


@pytest.mark.parametrize(
    ("body", "regroups"),
    [
        ("return tuple(zip(*batch))", True),
        ("return list(map(list, zip(*batch)))", True),
        ("xs, ys = zip(*batch); return {'x': [x for x in xs], 'y': ys[:]}", True),
        ("return batch", True),
        ("batch[0] = batch[1]; return batch", False),
        ("batch[0][0].zero_(); return batch", False),
        ("x = batch[0][0]; x += 1; return batch", False),
        ("return random.sample(batch, 2)", False),
        ("return sorted(batch, key=id)", False),
        ("global zip; zip = batch; return batch", False),
    ],
)
def test_a_function_that_only_regroups(body, regroups):
    collate_fn = module_of(f"def collate(batch): {body}")["collate"]
    assert only_regroups(collate_fn) == regroups
    if regroups:
        loader = assert_like_plain(dataset_of(LARGE), collate_fn=collate_fn)
        assert is_kept_whole(loader) and loader.explain().steps[-1].kind == "pure"
        assert "for_batch" not in calls_in(loader)


def test_a_builtin_that_is_shadowed_later():
    namespace = module_of("def collate(batch): return tuple(zip(*batch))")
    options = {"collate_fn": namespace["collate"]}
    loader = assert_like_plain(dataset := dataset_of(LARGE), **options)
    namespace["tuple"] = lambda parts: (*parts, random.random())
    assert_like_plain(dataset, loader, **options)

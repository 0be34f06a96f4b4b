"""Takes a nested batch apart into its leaves, and each leaf into its samples."""

import dataclasses
from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any, NamedTuple, TypeGuard

import numpy as np
import torch
from numpy.typing import NDArray

from stoker.state.kinds import is_image

_MOST_DEPTH, _MOST_CHILDREN, _MOST_LEAVES, _MOST_POSITIONS = 8, 1000, 1000, 16


class Leaf(NamedTuple):
    name: str  # the expression that gives it; `i` is a sample's number, and `j` a position
    stored: list[Any]  # the one value that the batch holds, or a value for each sample
    samples: Any  # a list or an array with an entry for each sample, or None
    is_list: bool = False
    in_graph: bool = False


def is_array(value: object) -> TypeGuard[torch.Tensor | NDArray[Any]]:
    return isinstance(value, (torch.Tensor, np.ndarray))


def split_sample(sample: Any) -> tuple[int, list[Leaf]]:
    """For `batch_size=None`. Images with a label each are a batch that the Dataset has made."""
    leaves = list(islice(_within_samples("batch", [sample], False, 0), _MOST_LEAVES))
    arrays = [leaf.stored[0] for leaf in leaves if _length(leaf.stored[0])]
    ranks = {each.ndim for each in arrays if is_array(each)}
    if 1 in ranks and max(ranks) >= 4 and len(set(map(_length, arrays))) == 1:
        return split_batch(sample, _length(arrays[0]), is_stacked=False)
    return 1, leaves


def split_batch(batch: Any, expected: int | None, is_stacked: bool) -> tuple[int, list[Leaf]]:
    """The number of samples, and the leaves. `is_stacked` says that torch's collate made it.

    The number may differ from `expected`: samples may have been skipped, or have several crops
    each. It is then the length that the most leaves have.
    """

    def leaves_for(count: int) -> tuple[int, list[Leaf]]:
        leaves = _within_batch("batch", batch, count, is_stacked, 0)
        return count, list(islice(leaves, _MOST_LEAVES))

    def share_split(found: tuple[int, list[Leaf]]) -> float:
        return sum(leaf.samples is not None for leaf in found[1]) / max(len(found[1]), 1)

    usual = leaves_for(expected or 1)
    if expected and share_split(usual) == 1:
        return usual
    lengths = dict.fromkeys(filter(None, islice(_lengths_in(batch, 0), _MOST_LEAVES)))
    best = max(map(leaves_for, list(lengths)[:8] or [1]), key=share_split)
    if expected and share_split(usual):
        # Some fields have a row for each box or token, so only a perfect match counts against it.
        return best if share_split(best) == 1 and best[0] < expected else usual
    return best if share_split(best) >= 0.5 else usual


def _within_batch(
    name: str, value: Any, count: int, is_stacked: bool, depth: int
) -> Iterator[Leaf]:
    if _is_graph(value):
        yield from _within_graphs(name, value, count, depth)
    elif _lists_samples(value, count, is_stacked):
        yield from _within_samples(f"{name}[i]", list(value), True, depth + 1)
    elif _is_transposed(value, count):
        yield Leaf(f"{name}[j]", list(value), torch.stack(list(value), 1), is_list=True)
    elif depth < _MOST_DEPTH and (children := _children(value)):
        for step, child in children.items():
            yield from _within_batch(name + step, child, count, is_stacked, depth + 1)
    elif isinstance(value, torch.Tensor) and value.is_nested:
        parts = list(value.unbind())
        yield Leaf(f"{name}[i]", parts, parts if len(parts) == count else None, is_list=True)
    else:
        yield Leaf(name, [value], value if is_array(value) and _length(value) == count else None)


def _within_samples(name: str, values: list[Any], is_list: bool, depth: int) -> Iterator[Leaf]:
    nested = [_children(each) for each in values] if depth < _MOST_DEPTH else []
    # A list whose length differs between samples, such as one of annotations, stays whole.
    varies = isinstance(values[0], list) and len(set(map(len, nested))) > 1
    if varies or not any(nested):
        yield Leaf(name, values, values, is_list)
        return
    for step in dict.fromkeys(step for children in nested for step in children):
        inside = [children.get(step) for children in nested]
        for leaf in _within_samples(name + step, inside, is_list, depth + 1):
            yield leaf._replace(in_graph=leaf.in_graph or _is_graph(values[0]))


def _within_graphs(name: str, batch: Any, count: int, depth: int) -> Iterator[Leaf]:
    """PyG joins its graphs into one, and knows how to take them apart."""
    graphs = batch.to_data_list() if _length(batch) == count and _is_graph_batch(batch) else [batch]
    apart = {leaf.name: leaf.samples for leaf in _within_samples(name, graphs, False, depth)}
    for leaf in _within_samples(name, [batch], False, depth):
        samples = apart.get(leaf.name) if len(graphs) == count else None
        yield leaf._replace(samples=samples, in_graph=True)


def _lists_samples(value: Any, count: int, is_stacked: bool) -> bool:
    """Whether a list has an entry for each sample, and not one for each field or crop."""
    if type(value) not in (list, tuple) or len(value) != count:
        return False
    if not any(is_array(each) or _children(each) or _length(each) for each in value):
        return True
    present = [each for each in value if each is not None]
    firsts = [each[0] for each in present if type(each) in (list, tuple) and each]
    if is_stacked or any(len(set(map(_outline, part))) > 1 for part in (present, firsts)):
        return False
    batches = [_is_batch(each, count, 0) for each in present]
    ranks = {each.ndim for each in present if is_array(each)}
    if len(ranks) > 1:
        return not any(batches)
    # An image's channels can be as many as the samples.
    return (ranks == {3} and count in (1, 3)) or not all(batches)


def _is_transposed(value: Any, count: int) -> bool:
    """torch's collate turns the samples' lists of tokens into one tensor for each position."""
    if type(value) not in (list, tuple) or len(value) <= _MOST_POSITIONS:
        return False
    are_batches = all(type(each) is torch.Tensor and _length(each) == count for each in value)
    return are_batches and len({(each.shape, each.dtype, each.device) for each in value}) == 1


def _is_batch(value: Any, count: int, depth: int) -> bool:
    if type(value) in (list, tuple) and len(value) == count:
        return len(set(map(_outline, value))) == 1
    if depth < _MOST_DEPTH and not _is_graph(value) and (children := _children(value)):
        return all(_is_batch(each, count, depth + 1) for each in children.values())
    return _length(value) == count


def _outline(value: Any) -> object:
    """What the same field of any two samples has in common."""
    if is_array(value):
        return value.dtype if isinstance(value, torch.Tensor) else value.dtype.kind
    return is_image(value) or type(value)


def _children(value: Any) -> dict[str, Any]:
    """What a container holds, by the expression that leads to it. A leaf holds nothing."""
    if is_array(value) or is_image(value) or isinstance(value, torch.nn.Module):
        return {}
    if _is_graph(value):
        return {_step(key): each for key, each in value.to_dict().items()}
    if isinstance(value, Mapping):
        return {f"[{key!r}]": each for key, each in islice(value.items(), _MOST_CHILDREN)}
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return {f".{name}": each for name, each in zip(value._fields, value, strict=True)}
    if isinstance(value, (list, tuple)):
        is_flat = len(set(map(type, value))) == 1 and isinstance(value[0], (str, int, float))
        if is_flat or (len(value) > _MOST_POSITIONS and not is_array(value[0])):
            return {}
        return {f"[{n}]": each for n, each in enumerate(value[:_MOST_CHILDREN])}
    if dataclasses.is_dataclass(value):
        return {f".{f.name}": getattr(value, f.name, None) for f in dataclasses.fields(value)}
    attributes = getattr(value, "__dict__", {})
    if any(map(is_array, attributes.values())):
        return {_step(name): each for name, each in attributes.items()}
    return {}


def _step(key: object) -> str:
    return f".{key}" if isinstance(key, str) and key.isidentifier() else f"[{key!r}]"


def _lengths_in(value: Any, depth: int) -> Iterator[int]:
    yield _length(value)
    if depth < _MOST_DEPTH and not _is_graph(value):
        for child in _children(value).values():
            yield from _lengths_in(child, depth + 1)


def _length(value: Any) -> int:
    """How many samples it would hold if it were a batch, or 0."""
    if _is_graph(value):
        return int(value.num_graphs) if _is_graph_batch(value) else 1
    if is_array(value) and value.ndim:
        # A nested tensor has a first size, but no shape.
        return value.size(0) if isinstance(value, torch.Tensor) else len(value)
    return len(value) if type(value) in (list, tuple) else 0


def _is_graph(value: object) -> bool:
    return any(cls.__module__ == "torch_geometric.data.data" for cls in type(value).__mro__)


def _is_graph_batch(value: object) -> bool:
    return hasattr(type(value), "to_data_list")

"""Python's containers and iterators, for recorded runs."""

from functools import partial
from typing import Any

from stoker.ops import op
from stoker.ops.objects import objects
from stoker.ops.op import Access
from stoker.ops.values import Family

function = partial(op.function, traced=False, aliases=True)
method = partial(op.method, traced=False, aliases=True)
moving = partial(function, access=Access.ENTRIES)


def _are_dicts(*sources: Any, **_: Any) -> bool:
    """Any other source is of pairs, which are looked into."""
    return all(isinstance(each, dict) for each in sources)


moving("builtins", "list tuple reversed", "numbers")
moving("builtins", "enumerate", "numbers, 1", "numbers, start=1")
moving("builtins", "zip", "*[numbers, numbers], strict=True")
moving("builtins", "next", "iter(()), 0")
moving("builtins", "map", "abs, *[numbers]", calls=(0,))
function("builtins", "filter", "abs, numbers", calls=(0,))
function("builtins", "set frozenset", "numbers")
function("builtins", "sorted", "numbers, key=abs, reverse=True", calls=("key",))
function("builtins", "min max", "numbers, key=abs, default=0", "*numbers, key=abs", calls=("key",))
for _module, _name in (("builtins", "dict"), ("collections", "OrderedDict")):
    moving(_module, _name, "mapping, **mapping", when=_are_dicts)
    function(_module, _name, "[(1, 2)], **mapping")
function("collections", "defaultdict", "list")
function("collections", "Counter", "numbers")
function("collections", "deque", "numbers, 3", "numbers, maxlen=3")
function("functools", "partial", "abs, *numbers, **mapping", access=Access.TYPE)
function("functools", "reduce", "operator.add, numbers, 0", calls=(0,))
function("operator", "itemgetter", "*numbers")
function("copy", "deepcopy", "[numbers, floats]", aliases=False)
moving("copy", "copy", "numbers", "floats")
function("bisect", "bisect_left bisect_right", "sorted(numbers), 3, 0, 4")
moving("itertools", "chain product", "*[numbers, numbers]")
moving("itertools", "islice", "numbers, 1, 4, 2")
moving("itertools", "zip_longest", "*[numbers, text], fillvalue=0")
moving("itertools", "combinations permutations", "numbers, 2")
function("itertools", "repeat", "count, 3", access=Access.TYPE)
function("itertools", "accumulate pairwise", "numbers")

_STORES = {"writes": True, "access": Access.TYPE}
_LOOKS_UP = {"writes": True, "access": Access.ENTRY}
_MOVES = {"writes": True, "access": Access.ENTRIES}

method(Family.SEQUENCE, "append", "numbers, 3", **_STORES)
method(Family.SEQUENCE, "insert", "numbers, 0, 3", **_LOOKS_UP)
method(Family.SEQUENCE, "pop", "numbers, 0", **_LOOKS_UP)
method(Family.SEQUENCE, "extend", "numbers, numbers", **_MOVES)
method(Family.SEQUENCE, "reverse clear", "[1, 2]", **_STORES)
method(Family.SEQUENCE, "remove", "[*numbers, 3], 3", writes=True)
method(Family.SEQUENCE, "sort", "[1, 2], key=abs, reverse=True", writes=True, calls=("key",))
method(Family.SEQUENCE, "copy", "numbers", access=Access.ENTRIES)

_DEFAULTS = objects("collections.defaultdict")
_COUNTER = objects("collections.Counter")
for _dict, _value in (
    (Family.DICT, "mapping"),
    (_DEFAULTS, "collections.defaultdict(list, mapping)"),
    (_COUNTER, "collections.Counter(mapping)"),
):
    method(_dict, "keys values items copy", _value, access=Access.ENTRIES)
    method(_dict, "pop", f"{_value}, 'a', 0", **_LOOKS_UP)
    method(_dict, "setdefault", f"{_value}, 'c', 0", **_LOOKS_UP)
method(Family.DICT, "update", "mapping, {'c': 1}, **mapping", when=_are_dicts, **_MOVES)
method(Family.DICT, "update", "mapping, [('c', 1)], **mapping", writes=True)
method(_COUNTER, "update", "collections.Counter(), numbers", writes=True)
method(_COUNTER, "most_common", "collections.Counter(numbers), 2")

for _set in ("set", "frozenset"):
    _SET = objects(f"builtins.{_set}")
    _OTHER = f"{_set}(numbers), [1, 2]"
    method(_SET, "union intersection difference issubset issuperset isdisjoint", _OTHER)
    if _set == "set":
        method(_SET, "add", "set(numbers), 0", **_LOOKS_UP)
        method(_SET, "discard remove", "{0, 1}, 0", **_LOOKS_UP)
        method(_SET, "update", "set(numbers), [0]", writes=True)

_DEQUE = objects("collections.deque")
method(_DEQUE, "append appendleft", "collections.deque(numbers), 3", **_STORES)
method(_DEQUE, "pop popleft", "collections.deque(numbers)", **_STORES)

_SUPPRESS = objects("contextlib.suppress")
function("contextlib", "suppress", "*[KeyError]")
method(_SUPPRESS, "__enter__", "contextlib.suppress()")

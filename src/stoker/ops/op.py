"""The record of one library operation, and the functions that add records to the table."""

import ast
import enum
import sys
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sized
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

from stoker.ops.objects import ObjectType
from stoker.ops.values import Family

if TYPE_CHECKING:
    from stoker.ops.image.rules import ImageRule


class Form(enum.IntEnum):
    """How an operation is written in the user's code."""

    FUNCTION = enum.auto()
    METHOD = enum.auto()
    ATTRIBUTE = enum.auto()
    TRANSFORM = enum.auto()  # an instance of the target is called; examples are for its constructor


class Effect(enum.IntEnum):
    PURE = enum.auto()  # the result depends on the arguments alone
    READ = enum.auto()  # it also depends on the file that the first argument names
    QUERY = enum.auto()  # it asks the system something, so quickly that it can be asked again
    FETCH = enum.auto()  # it downloads an object, or reads from an archive that may be remote
    DRAW = enum.auto()  # it draws random numbers


class BatchRule(enum.Enum):
    """How to do to a stack of samples what an operation does to one: see `compiler/batching.py`.

    Name one only if the library gives the same bits either way. NumPy's `log` need not, as its
    vector and scalar loops round differently. Without a rule, the call is made for each sample.
    """

    CONVERT = enum.auto()  # keeps the values, perhaps in another dtype or another library's array
    ASTYPE = enum.auto()  # the same, and integers wrap around instead of raising
    RESHAPE = enum.auto()
    PERMUTE = enum.auto()
    INDEX = enum.auto()
    ELEMENTWISE = enum.auto()
    ADD = enum.auto()
    SUBTRACT = enum.auto()
    MULTIPLY = enum.auto()
    DIVIDE = enum.auto()
    TO_TENSOR = enum.auto()
    NORMALIZE = enum.auto()


ELEMENTWISE_RULES = (
    BatchRule.ELEMENTWISE,
    *(BatchRule.ADD, BatchRule.SUBTRACT, BatchRule.MULTIPLY, BatchRule.DIVIDE),
)


class Access(enum.Enum):
    """How much of its first argument an operation looks at, and so how much must be guarded."""

    TYPE = enum.auto()
    SHAPE = enum.auto()  # the length, shape, dtype or labels
    ENTRY = enum.auto()  # it looks something up
    ENTRIES = enum.auto()  # it moves the entries of its arguments about, and looks into none
    ALL = enum.auto()


class Decoding(enum.Enum):
    """What an operation that reads a file returns."""

    VALUE = enum.auto()  # arrays and numbers; the right choice if in doubt
    RAW = enum.auto()  # an array that is quick to read, or a part of the file that may be random
    RGB_IMAGE = enum.auto()  # the same as `Image.open(path).convert("RGB")`
    LAZY_IMAGE = enum.auto()  # a PIL image, which decodes when its pixels are first used
    LAZY_DICOM = enum.auto()  # a pydicom Dataset, which does too


class Body(enum.Enum):
    """Where the bytes are in what a download gives."""

    BYTES = enum.auto()
    RESPONSE = enum.auto()  # its `content`
    STREAM = enum.auto()  # its `read()`
    MAPPING = enum.auto()  # its "Body" is a stream
    OPENER = enum.auto()  # `with` gives a stream


@dataclass(frozen=True, eq=False, repr=False)
class Op:
    """What Stoker knows of a call. One target may have several records, for different arguments.

    Each example is the text of a call's arguments, such as `"floats, axis=0"`, and generates the
    record's tests. `tests/op_examples.py` has the names that it can use.

    The examples are also the signature: a call with more positional arguments than any of them,
    or with another keyword, is unknown. A `*` in one allows any number, and a `**` any keyword.
    """

    target: str
    examples: tuple[str, ...] = ()
    form: Form = Form.FUNCTION
    effect: Effect = Effect.PURE
    aliases: bool = False  # the result may be, hold or share memory with an argument
    writes: bool = False  # it changes its first argument in place
    batch: BatchRule | None = None
    image: "ImageRule | None" = None  # a transform's form in a fused image program
    # Elementwise, so the result's shape and dtype follow from the arguments'. `batch` implies it.
    keeps_form: bool = False
    access: Access = Access.ALL
    decoding: Decoding = Decoding.VALUE  # if the effect is READ
    from_array: bool = False  # it makes a PIL image of an array's bytes
    # Its last bit may depend on the thread count, so it is not cached or computed ahead of time.
    threaded: bool = False
    # A further condition. It is called like the target.
    when: Callable[..., object] | None = None
    # Why the library cannot be trusted at present, as when it is patched; None if it can.
    unless: Callable[[], str | None] | None = None
    # Settings that the result depends on, besides the library's version. They go into cache keys.
    settings: Callable[[], tuple[object, ...]] = tuple

    # Whether a whole-batch plan may use it. The fields below are for recorded runs alone.
    traced: bool = True
    # For a READ, the files and folders that it depends on, if that is not its first argument. It
    # is called like the target.
    files: Callable[..., Iterable[Any]] | None = None
    # It decodes bytes or text, which are the same in each epoch even if a draw has chosen them.
    decodes: bool = False
    # The first argument keeps the result, and gives it again. This makes it keep a given one.
    attach: Callable[[Any, Any], object] | None = None
    # The positions and keywords of the arguments that it calls, such as a sort's `key`.
    calls: tuple[int | str, ...] = ()
    # Python that does the same, and is recorded in its place. It is called like the target.
    polyfill: Callable[..., Any] | None = None
    # For a DRAW: Python that does the same, and has work at its ends that can be kept or fused.
    # It takes a spot check first. An argument may be a handle, so `when` must not look at any.
    with_handles: Callable[..., Any] | None = None
    # For a FETCH: it describes the call as a `RemoteCall`, or raises `Unsupported`. It takes the
    # loader's `Downloads` first: see `remote/client.py`.
    fetch: Callable[..., Any] | None = None
    body: Body | None = None  # for a FETCH that whole batches may make
    # For a DRAW: it draws only from its object's own generator, and does not use the number.
    ignores_draw: bool = False
    # Its rule for an image that is computed on first use: see `image/calls.py`.
    lazily: Callable[..., Any] | None = None
    # It does the same with a read-only array, so it may be given one that lies in the cache.
    borrows: bool = False
    # It maps each value of an image alone, or moves its axes. Most batch rules imply it.
    per_value: bool = False

    @cached_property
    def is_per_value(self) -> bool:
        return self.per_value or self.batch is not None

    @cached_property
    def reads_or_decodes(self) -> bool:
        return self.effect is Effect.READ or self.decodes

    @cached_property
    def name(self) -> str:
        return self.target.rpartition(".")[2]

    @property
    def package(self) -> str:
        return self.target.partition(".")[0]

    def accepts(self, args: Sized, keywords: Collection[str]) -> bool:
        most, known = self._signature
        return len(args) <= most and (None in known or known.issuperset(keywords))

    @cached_property
    def _signature(self) -> tuple[int, set[str | None]]:
        calls: list[Any] = [ast.parse(f"f({each})", mode="eval").body for each in self.examples]
        is_variadic = any(type(arg) is ast.Starred for call in calls for arg in call.args)
        most = sys.maxsize if is_variadic else max(len(call.args) for call in calls)
        return most, {keyword.arg for call in calls for keyword in call.keywords}

    def __repr__(self) -> str:
        return self.target


# By form and name, as a look-up starts from the name that a function, a class or the code gives.
TABLE: defaultdict[tuple[Form, str], list[Op]] = defaultdict(list)


def function(module: str, names: str, *examples: str, **traits: Any) -> list[Op]:
    """Record each of `names` alike. A name must be the function's own `__name__`, not an alias."""
    return _record(Form.FUNCTION, module, names, examples, traits)


def method(owner: Family | ObjectType, names: str, *examples: str, **traits: Any) -> list[Op]:
    """An example's first argument is the object."""
    return _member(Form.METHOD, owner, names, examples, traits)


def attribute(owner: Family | ObjectType, names: str, *examples: str, **traits: Any) -> list[Op]:
    return _member(Form.ATTRIBUTE, owner, names, examples, {"aliases": True, **traits})


def transform(module: str, names: str, *examples: str, **traits: Any) -> list[Op]:
    return _record(Form.TRANSFORM, module, names, examples, {"aliases": True, **traits})


def _member(
    form: Form, owner: Family | ObjectType, names: str, examples: tuple[str, ...], traits: Any
) -> list[Op]:
    if isinstance(owner, Family):
        return _record(form, owner.value, names, examples, traits)
    return _record(form, owner.target, names, examples, {**traits, "traced": False})


def _record(
    form: Form, owner: str, names: str, examples: tuple[str, ...], traits: dict[str, Any]
) -> list[Op]:
    if not examples:
        raise TypeError(f"{owner}: {names} needs an example, as examples are its only tests")
    ops = [Op(f"{owner}.{name}", examples, form, **traits) for name in names.split()]
    for op in ops:
        TABLE[form, op.name].append(op)
    return ops

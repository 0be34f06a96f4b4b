"""Puts off the tail of a sample: the conversions, scaling and moves that follow its last bytes.

However many they are, the result is one look-up for each byte, written where it is needed.
"""

import copy
import ctypes
import operator
import weakref
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import numpy as np
import torch

from stoker.compiler.recorded.fused.gains import Gains
from stoker.compiler.recorded.handles import Lazy
from stoker.compiler.recorded.modes import Modes
from stoker.compiler.recorded.warned import Warnings
from stoker.errors import Unsupported
from stoker.kernels.layout import X, Y
from stoker.kernels.wrappers import address_of
from stoker.memory.pages import extent
from stoker.memory.strides import is_dense, strides_of
from stoker.ops.image.forms import CHANNEL, MOST_CHANNELS, ArrayForm
from stoker.ops.image.lazy import PendingPixels, is_pending, pixels_of, run
from stoker.ops.image.program import ImageProgram
from stoker.ops.op import BatchRule, Op
from stoker.ops.values import Family, family_of
from stoker.state.kinds import ABSENT, is_image

# A library converts a smaller array before a kernel could be started.
_LEAST_BYTES, _LEAST_SIDE = 16 * 1024, 8
_MOST_FORMS, _MOST_FOLLOWING = 64, 16
_TRIES = 8
_MOVES = (BatchRule.INDEX, BatchRule.PERMUTE, BatchRule.RESHAPE)
_FLOAT = frozenset({float})
_ALL, _BYTES = slice(None), bytes(range(256))


class LazyArray(Lazy):
    """A handle for an array or a tensor."""

    __slots__ = ("base", "form", "pixels", "replay", "views")

    def __init__(self, pixels: PendingPixels, form: ArrayForm) -> None:
        super().__init__()
        self.pixels, self.form = pixels, form
        self.views: list[weakref.ref[LazyArray]] = []
        # A view is made by the library's own call, from the real value of its base.
        self.base: LazyArray | None = None
        self.replay: Callable[[Any], Any] | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        return self.form.shape_for(self.pixels.program.height, self.pixels.program.width)

    @property
    def is_alone(self) -> bool:
        """Whether a write to it could show nowhere else."""
        return self.base is None and all(view() is None for view in self.views)

    def stand_in(self) -> Any:
        """It has the type, shape and dtype, and takes no memory."""
        cls: Any = type(self.form.probe)
        return _stand_in(cls, self.form.probe.dtype, self.shape)

    def program_into(self, address: int, strides: Any, as_codes: bool = False) -> ImageProgram:
        """One that writes the values, or the bytes that they are made of. Strides are in bytes."""
        form, program = self.form, self.pixels.branch()
        self.pixels.is_used = True
        table = (_BYTES * form.channels, 1) if as_codes else (form.table, form.probe.itemsize)
        return program.write(address, form.by_channel_y_x(strides), *table)

    def compute(self) -> Any:
        """A new value, which does not become its own."""
        if self.base is not None and self.replay:
            return self.replay(self.base.compute())
        out = self.form.empty(self.pixels.program.height, self.pixels.program.width)
        run([self.program_into(_address(out), strides_of(out))])
        if not self.form.is_tensor:
            out.flags.writeable = self.form.probe.flags.writeable
        return out

    def force(self) -> Any:
        if self.base is not None and self.replay:
            base = self.base.force() if self.base.value is ABSENT else self.base.value
            self.value = self.replay(base) if self.value is ABSENT else self.value
        else:
            self.value = self.compute()
            self.form.wasted += 1
        # From now on the value may be written to, so its views can no longer be put off.
        for reference in self.views:
            if (view := reference()) is not None and view.value is ABSENT:
                view.force()
        return self.value


@lru_cache(maxsize=_MOST_FORMS)
def _stand_in(cls: Any, dtype: Any, shape: tuple[int, ...]) -> Any:
    if cls is np.ndarray:
        return np.ndarray(shape, dtype, bytes(8), 0, (0,) * len(shape))
    return torch.empty((), dtype=dtype, device="cpu").expand(shape).as_subclass(cls)


def has_bytes(value: Any) -> bool:
    """Whether a tail can begin with it."""
    if type(value) is np.ndarray:
        return value.dtype == np.uint8 and value.size >= _LEAST_BYTES
    if isinstance(value, torch.Tensor):
        is_known = type(value) is torch.Tensor or type(value).__module__.startswith("torchvision.")
        is_plain = is_known and value.is_cpu and value.layout == torch.strided
        return is_plain and value.dtype == torch.uint8 and value.numel() >= _LEAST_BYTES
    return is_image(value) and value.mode in ("L", "RGB", "P") and min(value.size) > 1


class LazyArrays:
    def __init__(self, gains: Gains) -> None:
        self._gains, self._warnings = gains, Warnings()
        self._modes = Modes.now()
        self._starts: dict[Any, ArrayForm] = {}
        self._give_bytes: set[Any] = set()  # calls that begin no tail from an array

    @property
    def has_tails(self) -> bool:
        return bool(self._starts)

    def begin_batch(self, modes: Modes) -> None:
        if modes != self._modes:
            self._modes, self._starts = modes, {}

    def apply(
        self, op: Op, function: Any, args: Any, options: Any, name: str = "", signature: Any = None
    ) -> Any:
        """A handle for the result of a per-value call; None if it is to be made for real.

        Nothing may change `function`, as its identity stands for what it does. `name` and
        `signature` are for `Gains.check`.
        """
        places = [place for place, each in enumerate(args) if type(each) is LazyArray]
        place = places[0] if places else 0
        given = args[place]
        if not (places or (has_bytes(given) and op.batch not in _MOVES)):
            return None
        if not self._gains.may_fuse or (op.writes and (place or not places)):
            return None
        before, after = args[:place], args[place + 1 :]
        try:
            if op.batch is BatchRule.INDEX:
                is_usual = places == [0] and self._modes.hold()
                return self._indexed(given, *after) if is_usual else None
            key = (
                function,
                place,
                _spelled((*before, *after)),
                _spelled(options) if options else (),
            )
            is_on_array = not (places or is_image(given))
            if (is_on_array and key in self._give_bytes) or not self._modes.hold():
                return None
            is_reshape = op.batch is BatchRule.RESHAPE
            if is_reshape and not _are_short((*after, *options.values())):
                return None

            def call(value: Any) -> Any:
                return function(*before, value, *after, **options)

            old = given.form if places else self._start(given)
            form = self._following(old, key, call, op)
            if is_on_array and form.probe.itemsize == 1 and len(self._give_bytes) < _MOST_FORMS:
                self._give_bytes.add(key)
            made = self._continued(given, form) if places else self._begun(given, form, op)
        except Unsupported:
            return None
        if form.is_view:
            if options or list in map(type, after):
                # The call is made again if the view is forced, and a list may change until then.
                after, options = copy.deepcopy((after, options))
            return self._view(made, given, call)
        if not self._is_right(name or op.target, signature, made, given, call):
            return None
        if form.is_in_place:
            given.form = form
            return given
        return made

    def _following(
        self, old: ArrayForm, key: Any, call: Any, op: Op | None, crops: bool = False
    ) -> ArrayForm:
        if key not in old.following:
            is_read_only = type(old.probe) is np.ndarray and not old.probe.flags.writeable
            # Numbers that were drawn are never seen again.
            if sum(other[0] == key[0] for other in old.following) >= _MOST_FOLLOWING:
                raise Unsupported("its arguments are different each time")
            old.following[key] = None
            # torch warns of such an array only once, and that must be in the user's own call.
            if not (is_read_only and op and op.package.startswith("torch")):
                with self._warnings:
                    form = old.after(call, crops)
                old.following[key] = None if self._warnings.were_given else form
        if (found := old.following[key]) is None:
            raise Unsupported("it does more than to map each value")
        return found

    def _start(self, value: Any) -> ArrayForm:
        if is_image(value):
            if family_of(value) is not Family.IMAGE or not self._gains.may_fuse_images:
                raise Unsupported("the image is not one of Pillow's own")
            key: Any = value.mode
        else:
            axes, strides = _axes_of(value), strides_of(value)
            order = sorted(range(len(axes)), key=lambda each: abs(strides[each]))
            channels = value.shape[axes.index(CHANNEL)] if CHANNEL in axes else 0
            if channels == 1 or 0 in strides or len(set(map(abs, strides))) < len(strides):
                raise Unsupported("the order of its strides is not clear")
            signs = [stride > 0 for stride in strides]
            flags = vars(value) if isinstance(value, torch.Tensor) else value.flags.writeable
            key = (type(value), *axes, channels, *order, *signs, is_dense(value), str(flags))
        if key not in self._starts:
            if len(self._starts) >= _MOST_FORMS:
                self._starts.clear()
            self._starts[key] = (
                ArrayForm.of_image(key)
                if is_image(value)
                else ArrayForm.of_bytes(value, _axes_of(value), not is_dense(value))
            )
        return self._starts[key]

    @staticmethod
    def _begun(value: Any, form: ArrayForm, op: Op) -> LazyArray:
        if form.is_view or form.is_in_place or not (form.probe.itemsize > 1 or is_pending(value)):
            raise Unsupported("the library is as quick with bytes")
        # One conversion alone is quicker than a look-up.
        is_cast = op.batch in (BatchRule.CONVERT, BatchRule.ASTYPE) and not is_image(value)
        if is_cast and form.wasted > _TRIES + form.begun // 2:
            raise Unsupported("nothing follows the conversion")
        form.begun += 1
        if not is_image(value):
            return LazyArray(_copy_of_bytes(value), form)
        mode = value.mode
        if (pixels := pixels_of(value)).mode != mode:
            raise Unsupported("its mode changed as it was loaded")
        return LazyArray(pixels, form)

    @staticmethod
    def _continued(given: LazyArray, form: ArrayForm) -> LazyArray:
        if form.is_in_place and not given.is_alone:
            raise Unsupported("the write would show in another array")
        return LazyArray(given.pixels, form)

    @staticmethod
    def _view(made: LazyArray, base: LazyArray, replay: Callable[[Any], Any]) -> LazyArray:
        made.base, made.replay = base, replay
        base.views.append(weakref.ref(made))
        return made

    def _is_right(self, name: str, signature: Any, made: LazyArray, given: Any, call: Any) -> bool:
        def both() -> tuple[Any, Any]:
            return made.compute(), call(given.compute() if type(given) is LazyArray else given)

        program = made.pixels.program
        return self._gains.check(name, program.height * program.width, both, signature)

    def _indexed(self, given: LazyArray, index: Any) -> LazyArray:
        """For slices that crop, flip or add an axis."""
        parts = list(index) if type(index) is tuple else [index]
        if not all(each is None or each is ... or type(each) is slice for each in parts):
            raise Unsupported("only slices are compiled")
        axes, program, on_probe = given.form.axes, given.pixels.branch(), list[Any]()
        spare = len(axes) - sum(type(each) is slice for each in parts)
        if spare < 0 or parts.count(...) > 1:
            raise Unsupported("the library refuses this index")
        at = parts.index(...) if ... in parts else len(parts)
        parts[at : at + 1] = [_ALL] * spare
        remaining, crops = zip(axes, given.shape, strict=True), False
        for part in parts:
            if part is not None:
                axis, length = next(remaining)
                step, is_whole = _apply_slice(program, axis, length, part)
                part, crops = slice(None, None, step), crops or not is_whole
            on_probe.append(part)
        key = (operator.getitem, str(on_probe), crops)
        form = self._following(given.form, key, lambda probe: probe[tuple(on_probe)], None, crops)
        return self._view(LazyArray(given.pixels.then(program), form), given, lambda x: x[index])


def _apply_slice(program: ImageProgram, axis: Any, length: int, part: slice) -> tuple[int, bool]:
    """Returns its direction, and whether it keeps all of the axis."""
    bounds = (part.start, part.stop, part.step)
    if not {type(None), int, np.int64}.issuperset(map(type, bounds)) or part.step == 0:
        raise Unsupported("a slice is not of whole numbers")
    kept = range(length)[part]
    is_whole = len(kept) == length
    if abs(kept.step) != 1 or not (is_whole or (axis in (Y, X) and len(kept) > 1)):
        raise Unsupported("only crops and flips are compiled")
    if not is_whole:
        program.crop(axis, len(kept), min(kept[0], kept[-1]))
    if kept.step < 0 and axis == CHANNEL:
        program.reverse_channels()
    elif kept.step < 0 and axis is not None:
        program.mirror(axis)
    return kept.step, is_whole


def _axes_of(array: Any) -> list[int]:
    axes = [CHANNEL if size <= MOST_CHANNELS else Y for size in array.shape]
    sides = [size for size in array.shape if size > MOST_CHANNELS]
    if len(sides) != 2 or len(axes) > 3 or min(sides) < _LEAST_SIDE:
        raise Unsupported("it is not an image")
    strides = strides_of(array)
    axes[min((n for n, axis in enumerate(axes) if axis == Y), key=lambda n: abs(strides[n]))] = X
    return axes


def _address(array: Any) -> int:
    return array.data_ptr() if isinstance(array, torch.Tensor) else array.ctypes.data  # type: ignore[no-any-return]


def _copy_of_bytes(array: Any) -> PendingPixels:
    """The user's code may write to the array before the tail is computed."""
    axes, address = _axes_of(array), _address(array)
    sizes = dict(zip(axes, array.shape, strict=True))
    strides = dict(zip(axes, strides_of(array), strict=True))
    steps = [strides.get(axis, 0) for axis in (CHANNEL, Y, X)]
    program = ImageProgram(sizes[Y], sizes[X], sizes.get(CHANNEL, 1))
    lowest, size = extent(array)
    if size <= 2 * program.nbytes:
        data: Any = ctypes.string_at(lowest, size)
        program.read(address_of(data) + address - lowest, steps)
    else:
        data, is_planar = np.empty(program.nbytes, np.uint8), abs(strides[X]) == 1
        run([program.copy().read(address, steps).store(address_of(data), is_planar)])
        program.read(address_of(data), program.dense_strides(is_planar))
    return PendingPixels("", program.keep(data))


def _are_short(values: Any) -> bool:
    """Whether no number among them could be the length of a probe's side."""
    return all(
        _are_short(each)
        if type(each) in (tuple, list)
        else type(each) is int and each <= MOST_CHANNELS
        for each in values
    )


def _spelled(value: Any) -> Any:
    """A key that is equal for equal arguments. None of them can vary along an image's side."""
    cls = type(value)
    if cls in (tuple, list) and len(value) <= MOST_CHANNELS and _FLOAT.issuperset(map(type, value)):
        return cls, *map(float.hex, value)
    if cls in (float, np.float32, np.float64):
        return cls, float(value).hex()
    if cls in (int, bool, str, type(None), torch.dtype) or isinstance(
        value, (np.integer, np.dtype)
    ):
        return cls, value
    if cls is dict:
        return tuple(value), _spelled(tuple(value.values()))
    if cls in (tuple, list) and len(value) <= MOST_CHANNELS:
        return cls, *map(_spelled, value)
    if cls is type and family_of(value):
        return value
    is_array = cls in (np.ndarray, torch.Tensor) and family_of(value)
    if is_array and max(value.shape, default=0) <= MOST_CHANNELS and value.ndim <= MOST_CHANNELS:
        is_plain = cls is np.ndarray and not value.dtype.hasobject
        return value.dtype, value.shape, value.tobytes() if is_plain else _spelled(value.tolist())
    raise Unsupported("an argument is more than a number for each channel")

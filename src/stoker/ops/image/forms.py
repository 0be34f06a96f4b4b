"""What a chain of per-value operations in NumPy or torch makes of an image of bytes.

Nothing is computed here. The library's own operation is run on a *probe*: a small image with all
256 bytes in each channel. The result gives the table of values, the dtype and the layout.
"""

import sys
from collections.abc import Callable
from functools import cached_property
from math import prod
from typing import Any

import numpy as np
import torch

from stoker.errors import Unsupported
from stoker.kernels.layout import X, Y
from stoker.memory.leases import NUMPY_DTYPES, TORCH_DTYPES
from stoker.memory.pages import overlap
from stoker.memory.strides import copy_with_strides, strides_of
from stoker.ops.image.lookup import LookupTable

CHANNEL, MOST_CHANNELS = 2, 4
# The probe counts up to 255 and down again, so a flip leaves it as it is. Its height, its width and
# a number of channels have no common factor, so each can be found in any shape or stride.
_RAMP = np.r_[0:256, 254:-1:-1].astype(np.uint8)
_HEIGHT, _WIDTH = len(_RAMP), 5


class ArrayForm:
    """The type, layout and values of an array or a tensor, for an image of any size."""

    def __init__(self, probe: Any, channels: int, has_gaps: bool = False) -> None:
        """With `has_gaps`, the real value may be a crop of a larger one."""
        self.probe, self.channels, self.has_gaps = probe, channels, has_gaps
        self.is_tensor = isinstance(probe, torch.Tensor)
        self.is_view = False  # it may share memory with the form that it was made from
        self.is_in_place = False  # it is that form's own array, with new values
        self.following: dict[Any, ArrayForm | None] = {}  # by operation; None where that is refused
        self.begun = self.wasted = 0  # chains that began with it, and that also ended with it

    @staticmethod
    def of_image(mode: str) -> "ArrayForm":
        channels = 3 if mode == "RGB" else 1
        data = _RAMP.repeat(_WIDTH * channels).tobytes()
        return ArrayForm(
            sys.modules["PIL.Image"].frombytes(mode, (_WIDTH, _HEIGHT), data), channels
        )

    @staticmethod
    def of_bytes(array: Any, axes: list[int], has_gaps: bool) -> "ArrayForm":
        """For an array or a tensor whose axes are these, and whose strides are in this order."""
        sizes = {Y: _HEIGHT, X: _WIDTH}
        shape = [sizes.get(axis, size) for axis, size in zip(axes, array.shape, strict=True)]
        ramp = _RAMP.reshape([-1 if axis == Y else 1 for axis in axes])
        real, strides, step = strides_of(array), [0] * len(axes), 1
        for place in sorted(range(len(axes)), key=lambda each: abs(real[each])):
            strides[place], step = step if real[place] > 0 else -step, step * shape[place]
        values: Any = np.broadcast_to(ramp, shape).copy()
        values = torch.from_numpy(values) if isinstance(array, torch.Tensor) else values
        probe = _like(copy_with_strides(values, strides), array)
        return ArrayForm(probe, prod(shape) // (_HEIGHT * _WIDTH), has_gaps)

    def after(self, operation: Callable[[Any], Any], crops: bool = False) -> "ArrayForm":
        """It raises `Unsupported` unless the result is the same image with other values."""
        is_array = self.is_tensor or type(self.probe) is np.ndarray
        given = self._copy() if is_array else self.probe.copy()
        try:
            with np.errstate(all="raise"):
                result = operation(given)
        except Exception as error:
            raise Unsupported(f"it fails on this image: {error}") from None
        form = ArrayForm(result, self.channels)
        form._check()
        if is_array:
            is_written = _bits(given).tobytes() != _bits(self.probe).tobytes()
            if is_written and result is not given:
                raise Unsupported("it writes to one array, and gives another")
            form.is_in_place, form.is_view = is_written, not is_written and overlap(result, given)
            form.has_gaps = (form.is_view or is_written) and (self.has_gaps or crops)
            if self.has_gaps and not form.has_gaps and None in form.axes:
                raise Unsupported("the stride of an axis of length 1 may depend on the gaps")
            _check_cast(self.probe, result)
        return form

    def _copy(self) -> Any:
        plain = self.probe.as_subclass(torch.Tensor) if self.is_tensor else self.probe
        # Indexing with None gives a stride of 0, which a copy needs to be given as it is.
        return _like(copy_with_strides(plain, strides_of(plain)), self.probe)

    def _check(self) -> None:
        probe = self.probe
        if self.is_tensor:
            is_plain = probe.is_cpu and not (probe.requires_grad or probe.is_complex())
            is_plain = is_plain and not (probe.is_quantized or vars(probe))
        else:
            is_plain = type(probe) is np.ndarray and probe.dtype in NUMPY_DTYPES.values()
            is_plain = is_plain and probe.dtype.kind != "c"
        sizes = sorted(size for size in (self.channels, _WIDTH, _HEIGHT) if size > 1)
        if not is_plain or sorted(size for size in probe.shape if size != 1) != sizes:
            raise Unsupported("the result is not an image of plain numbers")
        values = self._planes
        if not (values == values[:, ::-1, :1]).all() or not np.isfinite(_numbers(probe)).all():
            raise Unsupported("equal bytes give unequal values, or some are not finite")

    @cached_property
    def axes(self) -> list[int | None]:
        """`Y`, `X` or `CHANNEL` for each, and None for those of length 1."""
        named = {self.channels: CHANNEL, 1: None, _HEIGHT: Y, _WIDTH: X}
        return [named[size] for size in self.probe.shape]

    @property
    def _planes(self) -> Any:
        order = [self.axes.index(axis) for axis in (CHANNEL, Y, X) if axis in self.axes]
        bits = np.moveaxis(_bits(self.probe), order, range(len(order)))
        return bits.reshape(self.channels, _HEIGHT, _WIDTH)

    @cached_property
    def table(self) -> bytes:
        """The values for the 256 bytes, channel by channel."""
        return self._planes[:, :256, 0].tobytes()  # type: ignore[no-any-return]

    @cached_property
    def lookup_table(self) -> LookupTable:
        """The same for a device."""
        dtype = self.probe.dtype if self.is_tensor else TORCH_DTYPES[self.probe.dtype]
        values = torch.frombuffer(bytearray(self.table), dtype=dtype).view(self.channels, 256)
        return LookupTable(values.T.reshape(256, *self.shape_for(1, 1)))

    @cached_property
    def strides(self) -> list[int]:
        return strides_of(self.probe)

    def shape_for(self, height: int, width: int) -> tuple[int, ...]:
        sizes = {Y: height, X: width, CHANNEL: self.channels, None: 1}
        return tuple(map(sizes.__getitem__, self.axes))

    def empty(self, height: int, width: int) -> Any:
        """Memory with the strides that the library would give. The form is not a view."""
        probe, shape = self.probe, self.shape_for(height, width)
        strides = [_resized(stride, height, width) for stride in self.strides]
        if self.is_tensor:
            steps = [stride // probe.itemsize for stride in strides]
            return _like(torch.empty_strided(shape, steps, dtype=probe.dtype, device="cpu"), probe)
        array = np.empty(shape, probe.dtype)
        if list(array.strides) == strides:
            return array
        return np.ndarray(shape, probe.dtype, array, 0, strides)

    def by_channel_y_x(self, strides: Any) -> list[int]:
        axes = self.axes
        return [strides[axes.index(axis)] if axis in axes else 0 for axis in (CHANNEL, Y, X)]


def _resized(stride: int, height: int, width: int) -> int:
    has_height, has_width = stride % _HEIGHT == 0, stride % _WIDTH == 0
    stride = stride // _HEIGHT * height if has_height else stride
    return stride // _WIDTH * width if has_width else stride


def _like(new: Any, old: Any) -> Any:
    if isinstance(old, torch.Tensor):
        return new if type(old) is torch.Tensor else new.as_subclass(type(old))
    new.flags.writeable = old.flags.writeable
    return new


def _bits(array: Any) -> Any:
    if isinstance(array, torch.Tensor):
        whole = getattr(torch, f"int{8 * array.itemsize}")
        return array.as_subclass(torch.Tensor).view(whole).numpy()
    return array.view(f"i{array.itemsize}")


def _numbers(array: Any) -> Any:
    if not isinstance(array, torch.Tensor):
        return array
    plain = array.as_subclass(torch.Tensor)
    return (plain if plain.dtype in NUMPY_DTYPES else plain.float()).numpy()


def _check_cast(given: Any, result: Any) -> None:
    """C leaves open what becomes of a float that an integer cannot hold, and loops differ."""
    before, dtype = _numbers(given), _numbers(result).dtype
    if before.dtype.kind == "f" and dtype.kind in "iu":
        limits = np.iinfo(dtype)
        if not limits.min <= int(before.min()) <= int(before.max()) <= limits.max:
            raise Unsupported("a value does not fit the new type")

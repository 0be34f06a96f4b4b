"""Typed calls of the kernels. Only this package knows the order of a kernel's arguments.

Index arrays are int64, and they and the outputs are contiguous. To stay cheap, nothing checks that.
"""

import ctypes
from array import array
from collections.abc import Sequence
from functools import cache
from itertools import accumulate, chain
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from stoker.kernels.layout import FILE_CALLS, TWISTER_WORDS
from stoker.kernels.native import function_table, kernels, photo_kernels

if TYPE_CHECKING:
    # The builder's process imports this module, and has no need of torch.
    from torch import Tensor

    from stoker.kernels.threads import KernelRunner

# A kernel's call, for a `KernelRunner`. Whoever made it keeps its arguments alive until then.
Call = tuple[int, ...]
# In an array of this many one-byte rows at address 0, an index is an address.
ALL_MEMORY = (1 << 63) - 1


def address_of(data: Any) -> int:
    """Where a `bytes` object or a contiguous array lies. The caller keeps it alive."""
    if type(data) is bytes:
        return ctypes.c_size_t.from_buffer(ctypes.c_char_p(data)).value
    # A fifth of the cost of `data.ctypes.data`.
    return ctypes.addressof(ctypes.c_char.from_buffer(data))


class Selection:
    """Which samples a kernel reads, and the row that each goes to: 0, 1, 2 if `rows` is None."""

    __slots__ = ("count", "indices", "indices_at", "rows", "rows_at")

    def __init__(self, indices: NDArray[np.int64], rows: NDArray[np.int64] | None) -> None:
        self.indices, self.indices_at, self.count = indices, address_of(indices), len(indices)
        self.rows, self.rows_at = rows, 0 if rows is None else address_of(rows)


class Gather:
    """Copies rows out of `count` that lie `stride` bytes apart, from `address` on."""

    def __init__(self, address: int, count: int, stride: int, offsets: bytes, size: int) -> None:
        """A row is a piece of `size` bytes at each of the int64 `offsets`."""
        self._offsets = offsets
        self._source = (address, count, stride, address_of(offsets), len(offsets) // 8, size)

    @staticmethod
    def by_address(size: int) -> "Gather":
        """Each index is the address of `size` bytes."""
        return Gather(0, ALL_MEMORY, 1, bytes(8), size)

    def into(self, out: NDArray[Any], indices: NDArray[np.int64]) -> bool:
        """Copy now. False if an index is out of range."""
        return not kernels.gather(
            *self._source, address_of(indices), 0, address_of(out), 0, len(indices)
        )

    def call(self, samples: Selection, out: "Tensor") -> Call:
        where = (samples.indices_at, samples.rows_at, out.data_ptr())
        return (kernels.addresses["gather"], samples.count, *self._source, *where)


def stream_call(pieces: Selection, size: int, out: "Tensor") -> Call:
    """Like `Gather.by_address`, for an `out` that no cache could hold. `pieces` must have rows."""
    arguments = (pieces.indices_at, pieces.rows_at, size, out.data_ptr(), 0, 0, 0, 0, 0)
    return (kernels.addresses["stream"], pieces.count, *arguments)


class Pixels:
    """Crops, flips, pads and converts uint8 images. `layout` describes the three parts."""

    def __init__(self, header: bytes, table: bytes, formula: bytes) -> None:
        self.header, self._kept = header, (table, formula)
        self._parts = (address_of(header), address_of(table), address_of(formula))

    def call(
        self, source: int, samples: Selection, out: "Tensor", words: int = 0, batch_size: int = 0
    ) -> Call:
        """`source` is the address of the images, and `words` that of the batch's `torch_words`."""
        where = (source, samples.indices_at, samples.rows_at, words, batch_size, out.data_ptr())
        return (kernels.addresses["pixels"], samples.count, *self._parts, *where)

    def convert(self, image: bytes, out: NDArray[Any]) -> None:
        """One image, now. The header must have no random move."""
        kernels.pixels(*self._parts, image, bytes(8), 0, 0, 1, address_of(out), 0, 1)

    def convert_fields(self, out: int) -> Call:
        """For the step of an image's program that writes it to the address `out`."""
        return (kernels.addresses["pixels"], *self._parts, out)

    def paint_fields(self, out: int, value: int, box: Sequence[int]) -> Call:
        return (*self._parts[:2], value, out, *box)


def torch_words(seeds: NDArray[np.uint32], count: int) -> NDArray[np.uint32]:
    """The first words that torch's generator gives after each seed: [word, seed]."""
    out = np.empty((count, seeds.size), np.uint32)
    if kernels.draws(seeds.tobytes(), seeds.size, count, address_of(out), 0, seeds.size):
        raise MemoryError
    return out


def twister_states(seeds: NDArray[np.uint32], for_python: bool) -> memoryview:
    """The memory of NumPy's or Python's generator after each seed, one after another."""
    out = np.empty(len(seeds) * 4 * (TWISTER_WORDS + 1), np.uint8)
    if kernels.mt19937(seeds.tobytes(), len(seeds), int(for_python), address_of(out)):
        raise MemoryError
    return out.data


def image_step(kernel: str, *fields: int) -> Call:
    """One step of an image's program. The kernel's docstring lists its fields."""
    return (photo_kernels.addresses.get(kernel, 0), len(fields) + 2, *fields)


def render_images(programs: Sequence[list[int]], runner: "KernelRunner | None") -> bytearray:
    """Run each image's steps. The result has a byte for each image, which is 1 if it failed."""
    failed = bytearray(count := len(programs))
    if programs:
        fields = array("q", list(chain.from_iterable(programs)))
        starts = array("q", accumulate(map(len, programs), initial=0))
        places = (fields.buffer_info()[0], starts.buffer_info()[0], address_of(failed))
        arguments = (*places, photo_kernels.addresses["own"], 0, 0, 0, 0, 0)
        if runner is None:
            status = photo_kernels.render(*arguments, 0, count)
        else:
            status = runner.run([photo_kernels.addresses["render"], count, *arguments], count)
        if status:
            raise MemoryError("there is not enough memory to transform an image")
    return failed


def resize_plane(
    plane: NDArray[np.float32], down: NDArray[np.int32], across: NDArray[np.int32]
) -> NDArray[np.float32]:
    """`down` and `across` are the tables of the two axes, which the kernel's module describes."""
    between = np.empty((len(plane), len(across)), np.float32)
    out = np.empty((len(down), len(across)), np.float32)
    tables = [n for each in (down, across) for n in (len(each), address_of(each), each.shape[1])]
    photo_kernels.resize_plane(*map(address_of, (plane, between, out)), *plane.shape, *tables)
    return out


def stat_files(paths: Sequence[bytes]) -> bytearray | None:
    """Four int64s a file: its size or -1, its inode, and its times of writing and of change."""
    if (joined := _joined(paths)) is None:
        return None
    fields = bytearray(32 * len(paths))
    photo_kernels.stamps(_file_calls(), joined, len(paths), address_of(fields))
    return fields


def read_files(paths: Sequence[bytes], sizes: Sequence[int]) -> list[memoryview | None]:
    """Each file's bytes; None if it could not be read here, or has another size."""
    if (joined := _joined(paths)) is None:
        return [None] * len(paths)
    found, room = array("q", sizes), np.empty(sum(sizes) + len(sizes), np.uint8)
    photo_kernels.contents(_file_calls(), joined, len(paths), address_of(found), address_of(room))
    starts = accumulate((size + 1 for size in sizes), initial=0)
    return [
        room.data[start : start + size] if read == size else None
        for start, size, read in zip(starts, sizes, found, strict=False)
    ]


def _joined(paths: Sequence[bytes]) -> bytes | None:
    """The paths as C strings, one after another; None if the kernels cannot take them."""
    if "stamps" not in photo_kernels.addresses or not paths or not _file_calls():
        return None
    joined = b"\0".join(paths)
    return joined + b"\0" if joined.count(0) == len(paths) - 1 else None


@cache
def _file_calls() -> bytes:
    try:
        return function_table(ctypes.CDLL(None), FILE_CALLS).tobytes()
    except AttributeError:
        return b""

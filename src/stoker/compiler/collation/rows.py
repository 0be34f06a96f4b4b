"""Writes the tails of samples straight into their batch, so that nothing is left to stack."""

import os
from collections.abc import Hashable, Sequence
from concurrent.futures import Future
from math import prod
from typing import Any

import torch

from stoker.compiler.recorded.fused.arrays import LazyArray
from stoker.compiler.recorded.fused.clips import LazyClip
from stoker.kernels.intraop import all_threads
from stoker.kernels.threads import helper_pool
from stoker.memory.leases import MIN_LEASE_BYTES, TORCH_DTYPES, Allocator
from stoker.memory.strides import strides_of
from stoker.ops.image.lazy import run
from stoker.ops.image.lookup import EncodedTensor, LookupTable
from stoker.ops.image.program import ImageProgram

# Another thread is given this many pixels at a time, to repay the hand-over.
_PIXELS_A_JOB = 200_000
# A kernel pushes the interpreter out of the CPU's cache, so one thread runs many programs in a row.
# They hold their sources until then, which this bounds.
_MOST_HELD_PIXELS = 8_000_000


class _BatchField:
    """One tensor of the batch. For a device, rows get the bytes that a table there looks up."""

    def __init__(self, values: torch.Tensor, codes: Any = None, table: LookupTable | None = None):
        self.values, self.rows = values, values.unbind()
        self.codes, self.table = codes, table
        self.coded: list[int] = []  # the rows whose values have not been written

    def row_numbers(self, addresses: Sequence[int]) -> dict[int, int]:
        """For those of the addresses that lie in it: their places, and their rows."""
        start, size, step = self.values.data_ptr(), self.values.nbytes, self.rows[0].nbytes
        return {n: (at - start) // step for n, at in enumerate(addresses) if 0 <= at - start < size}

    def decode(self) -> None:
        while self.table and self.coded:
            number = self.coded.pop()
            self.rows[number].copy_(self.table.apply(self.codes[number]))


class BatchRows:
    """For torch's default collation, which is all that ever sees the samples."""

    def __init__(self, allocator: Allocator, threads: int, is_sent: bool) -> None:
        self._allocator, self._threads, self._is_sent = allocator, threads, is_sent
        self._mixed: set[Hashable] = set()  # fields that one table has not been enough for
        self.begin(0)

    def begin(self, count: int) -> None:
        self._count, self.row = count, 0  # the row of the sample that is being loaded
        self._fields: dict[Hashable, _BatchField] = {}
        self._waiting: list[ImageProgram] = []
        self._waiting_pixels = 0
        self._jobs: list[tuple[Future[None], list[ImageProgram]]] = []

    def place(self, name: Hashable, lazy: LazyArray | LazyClip) -> Any:
        """Its row of the batch, which only `stacked` may read; None if it has none."""
        form, shape = lazy.form, lazy.shape
        # torch refuses or warns of other arrays, and may stack more dimensions channels-last.
        is_usual = form.is_tensor or (form.probe.flags.writeable and min(form.strides) >= 0)
        if self.row >= self._count or len(form.axes) > 3 or not is_usual:
            return None
        dtype = form.probe.dtype if form.is_tensor else TORCH_DTYPES[form.probe.dtype]
        field = self._fields.get(name) or self._new_field(name, lazy, dtype)
        row = field.rows[self.row]
        if row.shape != shape or row.dtype != dtype:
            return None
        if isinstance(lazy, LazyClip):
            out, programs = row, lazy.programs_into(row)
        else:
            as_codes = bool(field.table) and field.table is form.lookup_table
            if as_codes:
                field.coded.append(self.row)
            out = field.codes[self.row] if as_codes else row
            programs = [lazy.program_into(out.data_ptr(), strides_of(out), as_codes)]
        for program in programs:
            # If the batch is abandoned, its memory must outlive the thread that writes to it.
            self._render(program.keep(out))
        return row if form.is_tensor else row.numpy()

    def _new_field(
        self, name: Hashable, lazy: LazyArray | LazyClip, dtype: torch.dtype
    ) -> _BatchField:
        shape = (self._count, *lazy.shape)
        is_large = dtype.itemsize > 1 and prod(lazy.shape) >= MIN_LEASE_BYTES
        is_coded = self._is_sent and is_large and isinstance(lazy, LazyArray)
        if is_coded and self.row == 0 and name not in self._mixed:
            # Pages that are never written to cost nothing.
            values, codes = (
                torch.empty(shape, dtype=dtype, device="cpu"),
                self._allocator.empty(shape, torch.uint8),
            )
            field = _BatchField(values, codes, lazy.form.lookup_table)
        else:
            field = _BatchField(self._allocator.empty(shape, dtype))
        return self._fields.setdefault(name, field)

    def _render(self, program: ImageProgram) -> None:
        is_alone = self._threads == 1
        self._waiting.append(program)
        self._waiting_pixels += program.first_pixels if is_alone else program.height * program.width
        if self._waiting_pixels < (_MOST_HELD_PIXELS if is_alone else _PIXELS_A_JOB):
            return
        programs, self._waiting, self._waiting_pixels = self._waiting, [], 0
        if is_alone:
            run(programs)
        else:
            # One core is left for the Python that draws for the next samples.
            pool = helper_pool(os.getpid(), self._threads - 1)
            self._jobs.append((pool.submit(run, programs), programs))

    def finish(self) -> None:
        """This thread takes over the jobs that no other has begun, from the last one back."""
        jobs, waiting, self._jobs, self._waiting = self._jobs, self._waiting, [], []
        if waiting:
            with all_threads():
                is_idle = all(future.done() for future, _ in jobs)
                run(waiting, self._threads if is_idle else 1)
        for future, programs in reversed(jobs):
            if future.cancel():
                run(programs)
        for future, _ in jobs:
            if not future.cancelled():
                future.result()

    def stacked(self, samples: Sequence[Any]) -> torch.Tensor | EncodedTensor | None:
        """The field that these are the rows of, with any that were not placed copied in.

        None if they must be stacked after all, and then their values are there.
        """
        addresses = [_address_if_plain(each) for each in samples] if self._fields else []
        for name, field in self._fields.items():
            if not (numbers := field.row_numbers(addresses)):
                continue
            del self._fields[name]
            is_in_order = len(samples) == self._count and list(numbers) == list(numbers.values())
            if field.table and is_in_order and len(field.coded) == len(numbers) == self._count:
                return EncodedTensor(field.codes, field.table)
            if field.table and len(samples) == self._count:
                self._mixed.add(name)
            field.decode()
            others = [number for number in range(len(samples)) if number not in numbers]
            if not (is_in_order and all(_fits(samples[n], field.rows[n]) for n in others)):
                return None
            for number in others:
                field.rows[number].copy_(samples[number])
            return field.values
        return None


def _address_if_plain(sample: Any) -> int:
    is_plain = type(sample) is torch.Tensor and sample.layout == torch.strided
    return sample.data_ptr() if is_plain and sample.is_cpu and not sample.is_nested else 0


def _fits(sample: Any, row: torch.Tensor) -> bool:
    is_plain = _address_if_plain(sample) and not sample.requires_grad
    return bool(is_plain and sample.shape == row.shape and sample.dtype == row.dtype)

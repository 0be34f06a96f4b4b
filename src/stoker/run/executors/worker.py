"""The core of a worker that has its own copy of the Dataset: a process, or a replica on Ray."""

import os
import random
import sys
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from stoker.adapters.torch import set_worker_info, worker_numpy_seed
from stoker.compiler.collation.default import stack_privately, why_not_stock
from stoker.kernels import intraop
from stoker.kernels.native import Build
from stoker.plan.plain import Abandoned, Workload
from stoker.plan.plan import Plan
from stoker.run.executors.messages import IDLE, NO_SAMPLE, Mode, Reply, Request, Setup
from stoker.run.executors.perform import perform
from stoker.run.executors.protocol import Status
from stoker.run.executors.transport import BlockAllocator, Packer, Serialized, unpack
from stoker.run.timing import Stopwatch


class Worker:
    """Answers requests, with results that are ready to be sent."""

    def __init__(
        self, number: int, setup: Setup, allocator: BlockAllocator, position: Any, strict: bool
    ) -> None:
        """`position[0]` is kept at the position being loaded.

        If `strict`, a result that would be different in another process is refused.
        """
        self.number, self.setup, self.allocator, self.position = number, setup, allocator, position
        self.plan: Plan | None = None  # a stream has none
        # Each names what a sample has changed, or gives None.
        self.watches: list[Callable[[], str | None]] = []
        self.change: str | None = None
        self._has_own_collate = why_not_stock(setup.work.collate_fn) is not None
        self._packer = Packer(allocator, setup.classes, strict, self._has_own_collate)
        self._stopwatch = Stopwatch()

    def seed(self, base_seed: int, accelerators: bool = False) -> None:
        """Seed as torch's worker does. Not under "auto", which must act as the calling thread."""
        setup, seed = self.setup, base_seed + self.number
        if setup.auto:
            return
        random.seed(seed)
        # torch.manual_seed also seeds accelerators, which takes 5 ms and a fork cannot use.
        (torch.manual_seed if accelerators else torch.default_generator.manual_seed)(seed)
        np.random.seed(worker_numpy_seed(base_seed, self.number))
        dataset = setup.work.dataset
        set_worker_info(id=self.number, num_workers=setup.count, seed=seed, dataset=dataset)
        stack_privately()

    def make_plan(self, work: Workload) -> Plan:
        self.plan = Plan(work, self.setup.spot_check, self.allocator, threads=1)
        self.plan.follows_changes = False
        self.plan.reads.share_among(self.setup.count)
        return self.plan

    def answer(self, request: Request, is_wanted: Callable[[], bool]) -> Reply:
        """`is_wanted` is asked before each sample."""
        self.allocator.open(request.block)
        self.position[0], (hits, misses) = NO_SAMPLE, self._lookups()
        self._stopwatch.start()
        try:
            status, value = self.run(request, is_wanted)
        except Abandoned:
            status, value = Status.CANCELLED, None
        except BaseException as error:
            status, value = Status.RAISED, error
        for watch in self.watches:
            self.change = self.change or watch()
        if self.change and self.setup.auto:
            outcome: tuple[Status, Any, int] = (Status.UNFIT, f"a sample changed {self.change}", 0)
        else:
            outcome = self.pack(status, value, request.mode)
        skipped, lookups = self.plan.take_skipped() if self.plan else (), self._lookups()
        position, self.position[0] = self.position[0], IDLE
        return Reply(
            *outcome,
            self._stopwatch.stop(),
            [replace(each, index=None) for each in skipped],
            position,
            (lookups[0] - hits, lookups[1] - misses),
            self.setup.spot_check.notices.take(),
            self.change,
            recording=self.setup.spot_check.recording.take_news(),
        )

    def run(self, request: Request, is_wanted: Callable[[], bool]) -> tuple[Status, Any]:
        assert self.plan
        plain = self.plan.plain
        plain.current, plain.omit, plain.wanted = self.position, request.omit, is_wanted
        # Nothing else here draws, so there is no state to put back.
        plain.forgo_isolation()
        loaded = list(map(self._unpack_input, request.inputs))
        return Status.DONE, perform(self.plan, request.mode, request.task, loaded)

    def pack(self, status: Status, value: Any, mode: Mode = Mode.BATCH) -> tuple[Status, Any, int]:
        """A reply's status, content and size."""
        if status is not Status.DONE:
            is_error = status is Status.RAISED
            return status, self._packer.pack_error(value, self.number) if is_error else None, 0
        try:
            content = self._packer.pack(value, are_samples=mode is Mode.LOAD)
        except Exception as error:
            return Status.UNSENDABLE, f"a result cannot be sent between processes ({error})", 0
        return status, content, content.size

    def _unpack_input(self, samples: Serialized) -> Any:
        memory = samples.memory_in(self.allocator.mapping)
        # A collate_fn may keep what it is given, so it gets copies.
        borrows = memory.flags.writeable and not self._has_own_collate
        fetch = memory.__getitem__ if borrows else lambda span: memory[span].copy()
        return unpack(samples, memory, self.setup.classes, fetch)

    def _lookups(self) -> tuple[int, int]:
        client = self.setup.work.cache_client
        return (client.hits, client.misses) if client else (0, 0)


def limit_threads(forked: bool) -> None:
    """Have every library in this process use one thread."""
    Build.may_compile = False
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    # For libraries that the user's code imports later.
    for name in ("OMP", "MKL", "OPENBLAS", "RAYON"):
        os.environ[f"{name}_NUM_THREADS"] = "1"
    os.environ["OPENCV_FOR_THREADS_NUM"] = "1"
    torch.set_num_threads(1)
    if forked:
        intraop.forget_limits()
    else:
        intraop.stay_on_one_thread()
    if "cv2" in sys.modules:
        # Not 1: that would wait for the parent's threads, which a fork does not bring.
        sys.modules["cv2"].setNumThreads(0)

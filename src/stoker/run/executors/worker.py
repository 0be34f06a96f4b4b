"""What a worker process does: set itself up as torch's would, then answer orders."""

import ctypes
import faulthandler
import os
import pickle
import random
import signal
import sys
import traceback
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from stoker.adapters.torch import set_worker_info, worker_numpy_seed
from stoker.compiler.collate import Collator, stack_privately, why_not_stock
from stoker.kernels import intraop
from stoker.kernels.native import Build
from stoker.memory.arena import Block
from stoker.memory.pages import CAN_PROTECT
from stoker.order import torch_draws
from stoker.order.generators import Generators
from stoker.order.seeds import OPENCV, SAMPLE
from stoker.order.streams import Stream
from stoker.plan.plain import Abandoned, Work
from stoker.plan.plan import Plan
from stoker.plan.reseeding import digests_of
from stoker.run.changes import draw_check
from stoker.run.executors.jobs import Mode, Status, perform
from stoker.run.executors.messages import (
    ABANDONED,
    IDLE,
    STACK_SIGNAL,
    Order,
    Reply,
    Setup,
    pack_error,
)
from stoker.run.executors.processes.descriptors import DescriptorWatch
from stoker.run.executors.transport import Packer, Parcel, Space, unpack
from stoker.run.timing import Stopwatch
from stoker.state.dataset import DatasetState
from stoker.state.protection import Protection, shares_memory
from stoker.state.proxies import ContainerProxies
from stoker.state.snapshot import Snapshot
from stoker.state.walk import walk

# How much of the long containers that have no stand-in is compared after each task.
_ENTRIES_A_TASK = 5000


def serve(number: int, connection: Any, load_setup: Callable[[], Setup]) -> None:
    faulthandler.disable()
    if STACK_SIGNAL:
        faulthandler.register(STACK_SIGNAL, connection, all_threads=False)
    answer: Callable[[Order], Reply]
    try:
        answer = _Worker(number, load_setup()).answer
    except Exception:
        refusal = Reply(Status.UNFIT, f"a worker could not be set up:\n{traceback.format_exc()}")
        answer = lambda _: refusal  # noqa: E731
    while message := connection.recv_bytes():
        reply = answer(pickle.loads(message))
        try:
            message = pickle.dumps(reply)
        except Exception as error:
            message = pickle.dumps(Reply(Status.UNFIT, f"an index cannot be sent back: {error}"))
        connection.send_bytes(message)


class _Worker:
    def __init__(self, number: int, setup: Setup) -> None:
        self._number, self._setup = number, setup
        self._boards = setup.mapping.view(setup.board).data.cast("B").cast("q")
        self._board = self._boards[number : number + 1]
        self._space = Space(setup.mapping)
        self._packer = Packer(self._space, setup.classes, strict=setup.auto)
        self._packer.for_own_collate = why_not_stock(setup.work.collate_fn) is not None
        self._pass: tuple[int, int] | None = None
        self._place: dict[str, Any] | None = None
        self._error: Exception | None = None
        if setup.work.cache_client:
            setup.work.cache_client.take_counts()
        self._protection: Protection | None = None
        self._reseeded: dict[str, int] | None = None
        self._reports_draws = setup.work.torch_rng and not (setup.auto or setup.stream)
        self._answered = 0
        self._change: str | None = None
        if setup.ambient:
            setup.ambient.apply()
        # Each names what it has seen change, or gives None.
        self._lookouts = [DescriptorWatch(setup.foreign).change] if setup.foreign else []
        limit_threads(forked=setup.ambient is None)
        self._seed(setup.base_seed)
        self._proxies = setup.proxies
        work = setup.work
        self._state = state = DatasetState.of(work.dataset, work.collate_fn)
        for _, value, handle in state.reach.handles if setup.ambient is None else ():
            handle.detach(value)
        before = digests_of(state.reach.generators) if setup.init else {}
        if setup.init:
            try:
                setup.init(number)
            except Exception as error:
                self._error = error
            # It may have made or reseeded the generators, so this worker finds their twins itself.
            work = replace(work, twins=None)
        if not setup.stream:
            self._make_plan(work)
            if setup.init and not work.torch_rng:
                after = digests_of(self._plan.choice.held, self._plan.choice.rng_ids)
                self._reseeded = dict(after.items() - before.items())
        self._stopwatch = Stopwatch()

    def _seed(self, base_seed: int) -> None:
        setup, seed = self._setup, base_seed + self._number
        if setup.auto:
            return
        random.seed(seed)
        # torch.manual_seed also seeds accelerators, which takes 5 ms and a fork cannot use.
        (torch.manual_seed if setup.ambient else torch.default_generator.manual_seed)(seed)
        np.random.seed(worker_numpy_seed(base_seed, self._number))
        set_worker_info(
            id=self._number, num_workers=setup.count, seed=seed, dataset=setup.work.dataset
        )
        stack_privately()

    def _make_plan(self, work: Work) -> None:
        plan = self._plan = Plan(work, self._setup.spot_check, self._space, threads=1)
        plan.follows_changes = False
        found = plan.reach
        if self._setup.auto and self._proxies is None:
            self._proxies = ContainerProxies(found, watching=True, packing=False)
        # Nothing else here draws, so there is no state to put back.
        plan.plain.forgo_isolation()
        if self._proxies:
            self._proxies.install(found)
        if self._setup.auto and self._proxies:
            snapshot = Snapshot(found).read_contents(_ENTRIES_A_TASK)
            write_log = self._proxies.write_log
            self._lookouts += [snapshot.change, snapshot.content_change, write_log.change]
            self._protection = Protection(found, snapshot)
            _exit_quietly_on_a_fault()
            if not self._protection.apply():
                self._change = "an array that cannot be watched"
        if self._setup.auto and work.torch_rng:
            # In states that no sample would set, so that reseeding shows too.
            generators = Generators(found.generators)
            generators.seed(generators.seeds(os.getpid(), SAMPLE, range(1))[0])
            has_drawn = draw_check(plan)
            self._lookouts.append(lambda: "a random generator's state" if has_drawn() else None)

    def answer(self, order: Order) -> Reply:
        self._space.open(order.block)
        self._board[0] = -1
        if order.unprotected and self._protection and self._proxies:
            self._proxies.write_log.protects = False
            self._protection.lift()
            # The last try faulted. If this one does not, the fault was a write.
            self._change = "one of its arrays"
            if shares_memory(
                walk(dataset=self._setup.work.dataset, collate_fn=self._setup.work.collate_fn)
            ):
                self._board[0] = IDLE
                return Reply(Status.UNFIT, f"a sample changed {self._change}")
        if self._reports_draws and order.place and not self._answered:
            self._restore_draws(order.place)
        self._stopwatch.start()
        try:
            status, value = Status.DONE, self._run(order)
        except Abandoned:
            status, value = Status.FAILED, None
        except BaseException as error:
            ended = self._setup.stream and isinstance(error, StopIteration)
            status, value = (Status.ENDED, None) if ended else (Status.RAISED, error)
        for lookout in self._lookouts:
            self._change = self._change or lookout()
        skipped = () if self._setup.stream else tuple(self._plan.take_skipped())
        if self._change:
            status, content = Status.UNFIT, f"a sample changed {self._change}"
        else:
            status, content = self._pack(status, value, order.mode)
        self._board[0] = IDLE
        cache_client = self._setup.work.cache_client
        lookups = cache_client.take_counts() if cache_client else (0, 0)
        self._answered += 1
        if self._reports_draws:
            self._place = self._capture_draws()
        news, self._reseeded = (self._setup.spot_check.notices.take(), self._reseeded), None
        return Reply(status, content, self._stopwatch.stop(), skipped, lookups, self._place, *news)

    def _capture_draws(self) -> dict[str, Any]:
        # Ever more rarely, look for generators that samples have made.
        if self._answered.bit_count() == 1:
            self._state.refresh()
        return torch_draws.capture(self._state.reach.generators)

    def _restore_draws(self, states: dict[str, Any]) -> None:
        lost = torch_draws.restore(states, self._state.reach.generators)
        lost = [f"{path}, which a sample has made" for path in lost]
        lost += ["OpenCV's generator"] * (OPENCV in self._state.rng_ids)
        if lost:
            self._setup.spot_check.notices.give(
                "lost", torch_draws.inexact(f"a worker's {lost[0]}")
            )

    def _run(self, order: Order) -> Any:
        if self._error:
            error, self._error = self._error, None
            raise error
        if order.mode is Mode.STREAM:
            stream = self._stream_for(order)
            batch = stream.fetch()
            self._place = stream.place()
            return batch
        plain = self._plan.plain
        plain.current, plain.omit = self._board, order.omit
        plain.wanted = lambda: self._boards[ABANDONED] < order.serial
        plain.forgo_isolation()
        mapping, classes = self._setup.mapping, self._setup.classes
        # A collate_fn may keep what it is given, so it gets copies.
        borrows = not self._packer.for_own_collate

        def open_parcel(parcel: Parcel) -> Any:
            view = mapping.view(parcel.block or Block(0, 0))
            return unpack(
                parcel, mapping, classes, lambda s: view[s] if borrows else view[s].copy()
            )

        return perform(self._plan, order.mode, order.task, list(map(open_parcel, order.loaded)))

    def _stream_for(self, order: Order) -> Stream:
        if order.stream != self._pass:
            setup, work = self._setup, self._setup.work
            if self._pass and order.stream[1] != self._pass[1]:
                self._seed(order.stream[1])
            self._pass, size = order.stream, len(order.task.positions) if work.batched else None
            self._stream = Stream(
                work.dataset, size, work.collate_fn, setup.drop_last, order.place, in_worker=True
            )
            # Only now, as batches that were replayed must take no room in the block.
            if work.batched and why_not_stock(work.collate_fn) is None:
                self._stream.fetcher.collate_fn = Collator(self._space)
        return self._stream

    def _pack(self, status: Status, value: Any, mode: Mode) -> tuple[Status, Any]:
        if status in (Status.ENDED, Status.FAILED):
            return status, None
        if status is Status.RAISED:
            return status, pack_error(self._packer, value, self._number)
        self._packer.samples = mode is Mode.LOAD
        try:
            return status, self._packer.pack(value)
        except Exception as error:
            return Status.UNFIT, f"a result cannot be sent between processes ({error})"


def limit_threads(forked: bool) -> None:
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


def _exit_quietly_on_a_fault() -> None:
    """A write to a protected array is no crash to report: exit with the signal's number."""
    if CAN_PROTECT:
        libc = ctypes.CDLL(None)
        for number in (signal.SIGSEGV, signal.SIGBUS):
            libc.signal(int(number), ctypes.cast(libc._exit, ctypes.c_void_p))

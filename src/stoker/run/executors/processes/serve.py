"""What a worker process does: set itself up as torch's would, then answer requests."""

import ctypes
import faulthandler
import os
import pickle
import signal
import sys
import traceback
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from stoker.compiler.collation.default import Collator, why_not_stock
from stoker.memory.arena import Block, SharedMapping
from stoker.memory.pages import keep_freed_memory
from stoker.order import torch_draws
from stoker.order.generators import Generators
from stoker.order.seeds import OPENCV, SAMPLE
from stoker.order.stateful.datasets import IN_REPORT, dataset_state, has_map_state
from stoker.order.stateful.holders import Unsaved, load_state
from stoker.order.streams import Stream
from stoker.plan.plan import Plan
from stoker.plan.reseeding import digests_of
from stoker.run.changes import draw_check
from stoker.run.executors.messages import Reply, Request, Setup
from stoker.run.executors.processes.channel import Channel
from stoker.run.executors.processes.descriptors import DescriptorWatch, Opened
from stoker.run.executors.protocol import Status, WorkerState
from stoker.run.executors.transport import BlockAllocator
from stoker.run.executors.worker import Worker, limit_threads
from stoker.run.timing import ProcessClock, Stopwatch
from stoker.state.dataset import DatasetState
from stoker.state.protection import Protection, shares_memory
from stoker.state.proxies import ContainerProxies
from stoker.state.snapshot import Snapshot
from stoker.state.walk import walk

# The board's last entry: requests up to this serial number are not wanted any more.
CANCELLED_UP_TO = -1
# How much of the long containers that have no proxy is compared after each task.
_ENTRIES_A_TASK = 5000


@dataclass(kw_only=True)
class ProcessSetup(Setup):
    mapping: SharedMapping
    board: Block  # shared int64s, one for each worker: the position that it is loading
    stream: bool
    drop_last: bool
    keeps_streams: bool = False
    inherited: dict[int, Opened] = field(default_factory=dict)  # descriptors to let go of
    proxies: ContainerProxies | None = None


def serve(number: int, channel: Channel, load_setup: Callable[[], ProcessSetup]) -> None:
    faulthandler.disable()
    if sys.platform != "win32":
        # The loader asks for this worker's stack when it times out.
        faulthandler.register(signal.SIGURG, channel.socket, all_threads=False)
    try:
        worker = ProcessWorker(number, load_setup())
    except Exception:
        worker = None
        refusal = Reply(Status.UNFIT, f"a worker could not be set up:\n{traceback.format_exc()}")
    while message := channel.receive():
        reply = worker.reply_to(pickle.loads(message)) if worker else refusal
        channel.send(pickle.dumps(reply))


class ProcessWorker(Worker):
    """Adds what only processes do: streams, torch's draws, and the watch that "auto" keeps."""

    setup: ProcessSetup

    def __init__(self, number: int, setup: ProcessSetup) -> None:
        self._board = setup.mapping.view(setup.board).data.cast("B").cast("q")
        position, allocator = self._board[number : number + 1], BlockAllocator(setup.mapping)
        super().__init__(number, setup, allocator, position, strict=setup.auto)
        self._stopwatch = Stopwatch(ProcessClock())
        work, is_forked = setup.work, setup.environment is None
        self._stream_epoch: tuple[int, int] | None = None
        self._state: WorkerState | None = None
        self._init_error: Exception | None = None
        self._protection: Protection | None = None
        self._reseeded: dict[str, int] | None = None
        self._reports_draws = work.torch_rng and not (setup.auto or setup.stream)
        self._reports_dataset = has_map_state(work.dataset) and not setup.auto
        self._answered = 0
        if setup.environment:
            setup.environment.apply()
            setup.environment.code.import_edited_modules()
        if setup.inherited:
            self.watches.append(DescriptorWatch(setup.inherited).change)
        limit_threads(is_forked)
        keep_freed_memory()
        self.seed(setup.base_seed, accelerators=not is_forked)
        self._dataset_state = state = DatasetState.of(work.dataset, work.collate_fn)
        other_code = self._other_code()
        # A pickled pool of connections brings the parent's sockets along, as a fork does.
        for _, value, handle in state.reach.handles:
            handle.detach(value)
        before = digests_of(state.reach.generators) if setup.init else {}
        if setup.init:
            try:
                setup.init(number)
            except Exception as error:
                self._init_error = error
            # It may have made or reseeded the generators, so this worker finds their twins itself.
            work = replace(work, twins=None)
            if other_code:
                # It may have made the same change to a function as the script did.
                state.refresh()
                other_code = self._other_code()
        if other_code:
            self._report_other_code(other_code)
        if not setup.stream:
            plan = self.make_plan(work)
            self._watch(plan)
            if setup.init and not work.torch_rng:
                after = digests_of(plan.choice.held, plan.choice.rng_ids)
                self._reseeded = dict(after.items() - before.items())

    def reply_to(self, request: Request) -> Reply:
        if request.unprotected and not self._lift_protection():
            return Reply(Status.UNFIT, f"a sample changed {self.change}")
        if cache_client := self.setup.work.cache_client:
            cache_client.follow_epoch(request.epoch_began)
        if self._reports_draws and request.state and not self._answered:
            self._restore_draws({n: s for n, s in request.state.items() if n != IN_REPORT})
        reply = self.answer(request, lambda: self._board[CANCELLED_UP_TO] < request.serial)
        self._answered += 1
        if self._reports_draws:
            # Ever more rarely, look for generators that samples have made.
            if self._answered.bit_count() == 1:
                self._dataset_state.refresh()
            self._state = torch_draws.capture(self._dataset_state.reach.generators)
        if self._reports_dataset:
            self._state = {**(self._state or {}), IN_REPORT: dataset_state(self.setup.work.dataset)}
        reseeded, self._reseeded = self._reseeded, None
        has_more = self._state or reseeded
        return reply._replace(state=self._state, reseeded=reseeded) if has_more else reply

    def run(self, request: Request, is_wanted: Callable[[], bool]) -> tuple[Status, Any]:
        if error := self._init_error:
            self._init_error = None
            raise error
        if not self.setup.stream:
            if self._reports_dataset and request.state and not self._answered:
                self._restore_dataset(request.state.get(IN_REPORT))
            return super().run(request, is_wanted)
        stream = None
        try:
            stream = self._stream_for(request)
            batch = stream.fetch()
        except StopIteration:
            if self.setup.keeps_streams:
                self._state = stream.next_epochs_start() if stream else None
            return Status.ENDED, None
        self._state = stream.place()
        return Status.DONE, batch

    def _other_code(self) -> str | None:
        """The name of a function that differs from the loader's."""
        if not self.setup.environment:
            return None
        versions, found = self.setup.environment.code, self._dataset_state.reach
        return versions.changed_function(found) or versions.added_or_removed_function(found)

    def _report_other_code(self, name: str) -> None:
        """With a number of workers, torch's would run the other code too, so these only warn."""
        message = (
            f"Workers import another version of {name} than this process runs: its file was "
            "edited, or the function was changed, after the import. Restart the program, or "
            "reload the module, for both to run the same code."
        )
        if self.setup.auto:
            raise ImportError(message)
        self.setup.spot_check.notices.give("other code", message)

    def _watch(self, plan: Plan) -> None:
        """Install the proxies, and under "auto" notice every change that a sample makes."""
        setup, found = self.setup, plan.reach
        if setup.auto and setup.proxies is None:
            setup.proxies = ContainerProxies(found, watching=True, packing=False)
        # This makes the plain path, which must be planned from the Dataset's own containers.
        plan.plain.forgo_isolation()
        if setup.proxies:
            setup.proxies.install(found)
        if not (setup.auto and setup.proxies):
            return
        snapshot = Snapshot(found).read_contents(_ENTRIES_A_TASK)
        self.watches += [snapshot.change, snapshot.content_change, setup.proxies.write_log.change]
        self._protection = Protection(found, snapshot)
        _exit_quietly_on_a_fault()
        if not self._protection.apply():
            self.change = "an array that cannot be watched"
        if setup.work.torch_rng:
            # Start from states that no sample would set, so that one which reseeds is noticed.
            generators = Generators(found.generators)
            generators.seed(generators.seeds(os.getpid(), SAMPLE, range(1))[0])
            has_drawn = draw_check(plan)
            self.watches.append(lambda: "a random generator's state" if has_drawn() else None)

    def _lift_protection(self) -> bool:
        """Returns whether the request may run: not if its write could reach the loader."""
        work, proxies = self.setup.work, self.setup.proxies
        if not (self._protection and proxies):
            return True
        proxies.write_log.protects = False
        self._protection.lift()
        # The last try faulted. If this one does not, the fault was a write.
        self.change = "one of its arrays"
        return not shares_memory(walk(dataset=work.dataset, collate_fn=work.collate_fn))

    def _restore_draws(self, states: WorkerState) -> None:
        lost = torch_draws.restore(states, self._dataset_state.reach.generators)
        lost = [f"{path}, which a sample has made" for path in lost]
        lost += ["OpenCV's generator"] * (OPENCV in self._dataset_state.rng_ids)
        if lost:
            self.setup.spot_check.notices.give("lost", torch_draws.inexact(f"a worker's {lost[0]}"))

    def _restore_dataset(self, state: Any) -> None:
        if state and self.plan and not isinstance(state, Unsaved):
            load_state(self.setup.work.dataset, state["dataset"])
            # The plan was made for the Dataset as the worker received it.
            self.make_plan(self.plan.work)

    def _stream_for(self, request: Request) -> Stream:
        if request.epoch != self._stream_epoch:
            setup, work, (_, base_seed) = self.setup, self.setup.work, request.epoch
            if self._stream_epoch and base_seed != self._stream_epoch[1]:
                self.seed(base_seed, accelerators=setup.environment is not None)
            self._stream_epoch = request.epoch
            size = len(request.task.positions) if work.batched else None
            self._stream = Stream(
                work.dataset, size, work.collate_fn, setup.drop_last, request.state, in_worker=True
            )
            # Only now, as batches that were replayed must take no room in the block.
            if work.batched and why_not_stock(work.collate_fn) is None:
                self._stream.fetcher.collate_fn = Collator(self.allocator)
        return self._stream


def _exit_quietly_on_a_fault() -> None:
    """A write to a protected array is no crash to report: exit with the signal's number."""
    if sys.platform != "win32":
        libc = ctypes.CDLL(None)
        for number in (signal.SIGSEGV, signal.SIGBUS):
            libc.signal(int(number), ctypes.cast(libc._exit, ctypes.c_void_p))

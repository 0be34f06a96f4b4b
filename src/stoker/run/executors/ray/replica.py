"""One loader's copy of its work, inside an actor."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import torch

from stoker.adapters.torch import set_worker_info
from stoker.cache.cache import CacheClient
from stoker.compiler.collate import stack_privately, why_not_stock
from stoker.compiler.spot_check import SpotCheck
from stoker.plan.errors import sample_name
from stoker.plan.plain import Abandoned
from stoker.plan.plan import Plan
from stoker.run.changes import PacedCheck
from stoker.run.executors.jobs import Mode, perform
from stoker.run.executors.messages import pack_error
from stoker.run.executors.ray.bundle import Bundle
from stoker.run.executors.ray.messages import Crate, Order, Outcome, Reply, Terms
from stoker.run.executors.transport import Packer, Parcel, Space
from stoker.run.timing import Stopwatch
from stoker.state.reach import Reach
from stoker.state.snapshot import ENTRIES_AN_EPOCH, Snapshot


class Replica:
    def __init__(
        self, bundle: Bundle, terms: Terms, cache_client: CacheClient | None, space: Space
    ) -> None:
        self._bundle, self._terms, self._cache_client, self._space = (
            bundle,
            terms,
            cache_client,
            space,
        )
        self._cargo, self.classes = bundle.open()
        self._packer = Packer(space, self.classes, strict=False)
        self.finalisers: dict[type, Any] = {}
        self._epoch: int | None = None
        self._current = [-1]
        self._stopwatch = Stopwatch()

    def enter(self) -> ExitStack:
        """Make this process look like the loader's, until the result is closed."""
        self._bundle.prepare()
        stack, terms = ExitStack(), self._terms
        stack.callback(self._cargo.ambient.apply())
        if not terms.auto:
            seed, dataset = terms.base_seed + terms.number, self._cargo.work.dataset
            torch.default_generator.manual_seed(seed)
            set_worker_info(id=terms.number, num_workers=terms.actors, seed=seed, dataset=dataset)
            stack.callback(set_worker_info)
            stack_privately()
        return stack

    def plan(self, spot_check: SpotCheck) -> Reach:
        work = replace(self._cargo.work, cache_client=self._cache_client)
        self._plan = Plan(work, spot_check, self._space, threads=1)
        self._plan.follows_changes = False
        self._packer.for_own_collate = why_not_stock(work.collate_fn) is not None
        found = self._plan.reach
        for _, memoised in found.caches:
            memoised.cache_clear()
        self.finalisers = {
            cls: vars(cls)["__del__"] for cls in found.classes if "__del__" in vars(cls)
        }
        return found

    def initialise(self) -> None:
        if self._cargo.init:
            self._cargo.init(self._terms.number)
            self._plan.recognise()
        self._lookout = _Lookout(self._plan.reach)

    def answer(self, order: Order, loaded: list[Any], wanted: Callable[[], bool]) -> Reply:
        """`loaded` is what `perform` joins."""
        cache_client, plan = self._cache_client, self._plan
        if order.epoch != self._epoch:
            if self._epoch is not None:
                plan.begin_epoch()
            if cache_client:
                cache_client.begin_epoch()
            self._epoch = order.epoch
        before = (cache_client.hits, cache_client.misses) if cache_client else (0, 0)
        plain, self._current[0] = plan.plain, -1
        plain.current, plain.omit, plain.wanted = self._current, order.omit, wanted
        plain.forgo_isolation()
        self._space.open(self._space.block)
        self._stopwatch.start()
        try:
            value = perform(plan, order.mode, order.task, loaded)
        except Abandoned:
            reply = Reply(Outcome.DROPPED)
        except BaseException as error:
            reply = self.failure(error)
        else:
            reply = self._result(value[0] if order.mode is Mode.LOAD else value, order.mode)
        return reply._replace(
            cost=self._stopwatch.stop(),
            skipped=tuple(replace(each, index=None) for each in plan.take_skipped()),
            lookups=(cache_client.hits - before[0], cache_client.misses - before[1])
            if cache_client
            else (0, 0),
            change=self._lookout.change(),
        )

    def failure(self, error: BaseException) -> Reply:
        self._packer.samples = False
        reply = self._reply(Outcome.RAISED, pack_error(self._packer, error, self._terms.number))
        return reply._replace(position=self._current[0])

    def busy_with(self, order: Order) -> str:
        task, position = order.task, self._current[0]
        if position in task.positions:
            return sample_name(list(task.index_list())[task.positions.index(position)])
        return f"the batch of samples {task.index_list()!r:.200}"

    def _result(self, value: Any, mode: Mode) -> Reply:
        self._packer.samples = mode is Mode.LOAD
        try:
            return self._reply(Outcome.DONE, self._packer.pack(value))
        except Exception as error:
            return Reply(Outcome.UNSENDABLE, f"a result cannot be sent between processes ({error})")

    def _reply(self, outcome: Outcome, parcel: Parcel) -> Reply:
        # Ray copies these out before the actor's next call.
        arrays, pickled = self._space.bytes[: parcel.size], parcel.pickled
        if isinstance(pickled, slice):
            arrays, pickled = arrays[: pickled.start], arrays[pickled].tobytes()
        return Reply(outcome, Crate(pickled, arrays), len(arrays) + len(pickled))


class _Lookout:
    """Notices a sample that changes the Dataset: attributes at once, contents now and then."""

    def __init__(self, found: Reach) -> None:
        self._snapshot = snapshot = Snapshot(found).read_contents(ENTRIES_AN_EPOCH, large=True)
        self._content_change = PacedCheck(snapshot.content_change, snapshot.content_seconds)
        self._seen: str | None = None

    def change(self) -> str | None:
        self._seen = self._seen or self._snapshot.change() or self._content_change()
        return self._seen

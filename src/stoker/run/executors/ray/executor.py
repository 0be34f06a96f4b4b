"""The Ray executor: cuts each job into pieces for the nodes, and makes a batch of their results."""

import sys
import warnings
from collections import Counter
from dataclasses import replace
from functools import partial
from typing import Any

from stoker.compiler.collate import added_types, why_not_stock
from stoker.compiler.spot_check import SpotCheck
from stoker.plan.errors import Skipped, sample_name
from stoker.plan.plan import Plan
from stoker.run.executors.jobs import Job, Mode, Status
from stoker.run.executors.ray import results
from stoker.run.executors.ray.actor_pool import fleet
from stoker.run.executors.ray.bundle import pack
from stoker.run.executors.ray.connection import library
from stoker.run.executors.ray.dispatch import Dispatcher, Piece
from stoker.run.executors.ray.messages import Order, Outcome, Reply, Terms, write_order
from stoker.run.executors.ray.routing import rows_by_node, uses_cached
from stoker.run.options import Options
from stoker.state.walk import walk

_MAX_DEATHS = 3
_ANSWER_SECONDS = 5.0
_OWN_COPIES = (
    'With executor="ray" each actor has its own copy, so batches that depend on the change depend '
    "on where they are loaded."
)
_GIVE_A_NUMBER = "If each actor may keep its own state, give num_workers a number."


class Actors:
    start_seconds = 0.0
    exhausted = False

    def __init__(
        self, plan: Plan, options: Options, count: int, base_seed: int, spot_check: SpotCheck
    ) -> None:
        self._closed = True
        self.plan, self.count, self.splits = plan, count, not plan.plain.whole
        self.batch_bytes: int | None = None
        work, found = plan.work, plan.reach
        init = options.init if options.custom_init else None
        if init:
            found = walk(dataset=work.dataset, collate_fn=work.collate_fn, worker_init_fn=init)
        work = replace(work, compile=work.compile and not spot_check.failure, twins=plan.twins)
        bundle, self._classes = pack(work, init, found)
        shared, cache = fleet(), work.cache_client.cache if work.cache_client else None
        cache_number = shared.caches.setdefault(cache, next(shared.numbers)) if cache else 0
        terms = Terms(0, count, base_seed, options.auto, cache, cache_number)
        # The guard stands for the loader, which it lives as long as.
        self._dispatcher = Dispatcher(shared, shared.ship(bundle, spot_check), terms)
        self._auto = options.auto
        self._caches = bool(cache and (plan.choice.traits.caches or uses_cached(found)))
        # torch's own collation only copies, which is cheaper here than one more trip.
        self._joins_here = not (why_not_stock(work.collate_fn) or added_types())
        self._serial = self._epoch = 0
        self._warned = self._closed = False
        self._dispatcher.start()

    @property
    def idle(self) -> int:
        return self._dispatcher.idle

    @property
    def restarts(self) -> int:
        return self._dispatcher.restarts

    def is_current(self) -> bool:
        return self._dispatcher.is_current()

    def begin_epoch(self, base_seed: int) -> None:
        self._epoch += 1

    def restart_turns(self, after: int = 0) -> None:
        """Actors do not take turns."""

    def start_all(self) -> None:
        """They have started by now."""

    def abandon(self) -> None:
        self._dispatcher.abandon(self._serial)

    def submit(self, job: Job, ways: int) -> None:
        rows = list(range(len(job.task.positions)))
        weights = Counter(seat.node for seat in self._dispatcher.seats)
        homes: dict[Any, list[int]] = {None: rows}
        if self._caches and len(weights) > 1 and rows:
            homes = rows_by_node(job.task, weights)
        shares = []
        for home, own in homes.items():
            cuts = min(ways, weights[home] or self.count, len(own))
            shares += [(home, own[cut::cuts]) for cut in range(cuts)]
        if self.splits and len(shares) > 1:
            job.parts = [Piece(job, Mode.LOAD, job.task, rows=own, home=h) for h, own in shares]
        else:
            home = max(homes, key=lambda home: len(homes[home]))
            job.parts = [Piece(job, Mode.BATCH, job.task, rows=rows, home=home)]
        self._dispatcher.backlog.extend(_pieces(job))
        self._dispatcher.send(self._write)

    def poll(self, timeout: float | None) -> None:
        for piece, reply, suspect in self._dispatcher.receive(timeout):
            if piece not in piece.job.parts:
                continue
            if reply:
                self._accept(piece, reply)
            else:
                self._run_again(piece, suspect)
        self._dispatcher.send(self._write)

    def open(self, job: Job) -> Any:
        """The batch or the exception of a job that is DONE or RAISED."""
        make, job.value = job.value, None
        return make()

    def cancel(self, job: Job) -> None:
        self._finish(job, Status.FAILED, None)

    def describe(self, job: Job) -> str:
        """Say which sample keeps a job waiting, and where. That actor is ended."""
        ray = library()
        seat = next((p.seat for p in _pieces(job) if p.seat and not p.result), None)
        if seat is None or seat.dead:
            return "The actors were being replaced."
        try:
            where = ray.get(seat.interrupt("whereabouts"), timeout=_ANSWER_SECONDS)
        except ray.exceptions.RayError:
            where = f"silent. It was given the batch of samples {job.task.index_list()!r:.200}."
        seat.end()
        return f"An actor on {seat.node} is {where}"

    def close(self) -> None:
        if not self._closed:
            self._closed = True
            self.abandon()
            self._dispatcher.close()

    def __del__(self) -> None:
        if not sys.is_finalizing():
            self.close()

    def _write(self, piece: Piece) -> tuple[Any, ...]:
        job, task = piece.job, piece.task
        omit = frozenset(task.positions).difference(task.positions[row] for row in piece.rows)
        stays = piece.mode is Mode.LOAD and not self._joins_here
        loaded = [p for p in _pieces(job) if p.result and piece.mode is Mode.JOIN]
        self._serial += 1
        order = Order(self._serial, self._epoch, piece.mode, task, omit, stays)
        sources = [each.result.content for each in loaded]
        return write_order(order, self._classes), sources, list(map(results.rows_in, loaded))

    def _accept(self, piece: Piece, reply: Reply) -> None:
        job, outcome = piece.job, reply.outcome
        job.add_cost(reply.cost)
        if cache_client := self.plan.work.cache_client:
            cache_client.count(*reply.lookups)
            self._caches |= any(reply.lookups)
        if reply.change and self._auto:
            self._fail(job, f"A sample changed {reply.change}. {_OWN_COPIES} {_GIVE_A_NUMBER}")
        elif outcome is Outcome.REFUSED:
            self._fail(job, f"The DataLoader cannot use {results.node_of(piece)}: {reply.content}")
        elif outcome is Outcome.UNSENDABLE and piece.mode is not Mode.LOAD:
            self._fail(job, f'DataLoader: {reply.content}. Leave out executor="ray".')
        elif outcome in (Outcome.UNSENDABLE, Outcome.DROPPED):
            # Samples that cannot be sent may still collate into a batch that can.
            self.splits &= outcome is Outcome.DROPPED
            self._redo_whole(piece)
        else:
            if reply.change and not self._warned:
                self._warned = True
                message = f"A sample changed {reply.change}. {_OWN_COPIES}"
                warnings.warn(message, RuntimeWarning, stacklevel=2)
            if outcome is Outcome.DONE:
                share = len(job.task.positions) / max(len(piece.rows), 1)
                self.batch_bytes = max(self.batch_bytes or 0, int(reply.size * share))
            piece.result = reply
            self._advance(job)

    def _advance(self, job: Job) -> None:
        pieces = _pieces(job)
        if not all(piece.result for piece in pieces):
            return
        if raised := [piece for piece in pieces if piece.result.outcome is Outcome.RAISED]:
            first = min(raised, key=lambda piece: piece.result.position)
            self._finish(
                job, Status.RAISED, partial(results.error, self.plan, first, self._classes)
            )
        elif pieces and pieces[-1].mode is Mode.LOAD and not self._joins_here:
            rows, deaths = _rows_left(job), max(piece.deaths for piece in pieces)
            join = Piece(job, Mode.JOIN, job.task, rows=rows, deaths=deaths)
            self._replace(job, [], [join])
        else:
            self._finish(job, Status.DONE, results.batch(self.plan, job, pieces, self._classes))

    def _run_again(self, piece: Piece, suspect: bool) -> None:
        job, piece.seat = piece.job, None
        piece.deaths += suspect
        if suspect and piece.deaths >= _MAX_DEATHS:
            self._fall_back(piece)
        elif piece.mode is Mode.JOIN:
            self._redo_whole(piece)
        elif piece.deaths == _MAX_DEATHS - 1 and self.splits and len(piece.rows) > 1:
            # One sample at a time, to find the one that kills.
            singles = [replace(piece, mode=Mode.LOAD, rows=[row]) for row in piece.rows]
            self._replace(job, [piece], singles)
        else:
            self._dispatcher.backlog.appendleft(piece)

    def _fall_back(self, piece: Piece) -> None:
        job, indices = piece.job, list(piece.task.index_list())
        single = len(piece.rows) == 1 and piece.mode is not Mode.JOIN
        if single and self.plan.work.skip_errors:
            index, position = indices[piece.rows[0]], piece.task.positions[piece.rows[0]]
            job.skipped.append(Skipped(index, "it crashed its actor", None, position, True))
            job.parts.remove(piece)
            return self._advance(job)
        what = sample_name(indices[piece.rows[0]]) if single else f"the batch {indices!r:.200}"
        self._fail(
            job,
            f"A DataLoader actor died {piece.deaths} times in {what}. It may have run out of "
            "memory. To debug it, load it with num_workers=0; to drop such samples, pass "
            'on_error="skip".',
        )

    def _redo_whole(self, piece: Piece) -> None:
        job = piece.job
        whole = Piece(job, Mode.BATCH, job.task, rows=_rows_left(job), deaths=piece.deaths)
        self._replace(job, _pieces(job), [whole])

    def _replace(self, job: Job, old: list[Piece], new: list[Piece]) -> None:
        backlog = self._dispatcher.backlog
        for piece in old:
            job.parts.remove(piece)
            if piece in backlog:
                backlog.remove(piece)
        job.parts += new
        backlog.extendleft(reversed(new))

    def _fail(self, job: Job, message: str) -> None:
        self._finish(job, Status.FAILED, RuntimeError(message))

    def _finish(self, job: Job, status: Status, value: Any) -> None:
        job.status, job.value = status, value
        self._replace(job, _pieces(job), [])


def _pieces(job: Job) -> list[Piece]:
    return [part for part in job.parts if isinstance(part, Piece)]


def _rows_left(job: Job) -> list[int]:
    crashing = {each.position for each in job.skipped}
    return [row for row, position in enumerate(job.task.positions) if position not in crashing]

"""Hands pieces of batches to actors, takes their replies, and replaces actors that are lost."""

import os
import time
from collections import Counter, deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any

import numpy as np
import torch

from stoker.memory.leases import Buffers
from stoker.run.executors.jobs import Part
from stoker.run.executors.ray.actor_pool import ActorHandle, ActorPool, warn_of_other_processors
from stoker.run.executors.ray.connection import ClusterNode, library
from stoker.run.executors.ray.messages import Crate, Outcome, Reply, Terms

_FAILED_STARTS = 3
# A result that was on its way from a lost node may never be reported, so silence is looked into.
_SILENCE_SECONDS = 2.0


@dataclass(eq=False)
class Piece(Part):
    """Some rows of a job's task."""

    rows: list[int] = field(default_factory=list)
    home: ClusterNode | None = None  # where its samples are cached
    seat: ActorHandle | None = None  # where it was last sent
    deaths: int = 0  # of actors that had it. After one, it gets an actor to itself


# Gives the arguments of `Actor.run` that follow the pool's number.
Writer = Callable[[Piece], tuple[Any, ...]]


class Dispatcher:
    def __init__(self, fleet: ActorPool, bundle: Any, terms: Terms) -> None:
        self.backlog: deque[Piece] = deque()
        self.seats: list[ActorHandle] = []
        self.restarts = 0
        self._fleet, self._bundle, self._terms = fleet, bundle, terms
        self._number, self._process = next(fleet.numbers), os.getpid()
        # The pieces that each actor with a replica has yet to answer.
        self._sent: dict[ActorHandle, list[Piece]] = {}
        self._inbox: SimpleQueue[tuple[ActorHandle, Piece | None, Any]] = SimpleQueue()
        self._buffers = Buffers()
        self._failed_starts: Counter[ClusterNode] = Counter()
        self._heard = time.monotonic()

    @property
    def connected(self) -> bool:
        return os.getpid() == self._process and self._fleet.connected

    @property
    def idle(self) -> int:
        return 0 if self.backlog else sum(s.ready and not self._sent.get(s) for s in self.seats)

    def start(self) -> None:
        """Wait for the actors, so that their start counts against no batch's timeout."""
        self._arrange()
        while not all(seat.ready for seat in self.seats):
            list(self.receive(None))
        warn_of_other_processors(self.seats)

    def is_current(self) -> bool:
        """Whether the cluster still has the nodes that it had."""
        return self.connected and self._fleet.seats(self._terms.actors) == self.seats

    def send(self, write: Writer) -> None:
        self._check_connection()
        while self.backlog and (seat := self._choose(self.backlog[0])):
            if seat not in self._sent:
                terms = self._terms._replace(number=self.seats.index(seat))
                seat.handle.admit.remote(self._number, self._bundle, terms)
                self._sent[seat] = []
            answer = seat.handle.run.remote(self._number, *write(self.backlog[0]))
            piece = self.backlog.popleft()
            piece.seat = seat
            self._sent[seat].append(piece)
            arrive = partial(_arrive, self._inbox, self._buffers, seat, piece)
            answer.future().add_done_callback(arrive)

    def receive(self, timeout: float | None) -> Iterator[tuple[Piece, Reply | None, bool]]:
        """Each piece with its reply, or with None and whether it may have killed its actor."""
        self._check_connection()
        messages = []
        with suppress(Empty):
            wait = _SILENCE_SECONDS if timeout is None else min(timeout, _SILENCE_SECONDS)
            messages.append(self._inbox.get(wait > 0, wait))
            while True:
                messages.append(self._inbox.get_nowait())
        crashed = set()
        for seat, piece, reply in messages:
            if piece is None:
                self._greeted(seat)
            elif piece not in self._sent.get(seat, ()):
                continue
            elif not isinstance(reply, Reply):
                crashed.add(seat)
            elif reply.outcome is Outcome.OUTDATED:
                seat.end()
            else:
                self._sent[seat].remove(piece)
                yield piece, reply, False
        now = time.monotonic()
        silent = not messages and now > self._heard + _SILENCE_SECONDS
        if messages or silent:
            self._heard = now
        if crashed or silent or any(seat.dead for seat in self.seats):
            yield from self._bury(crashed)

    def abandon(self, serial: int) -> None:
        for seat, pieces in self._sent.items() if self.connected else ():
            if pieces and not seat.dead:
                seat.interrupt("abandon", self._number, serial)

    def close(self) -> None:
        sent, self._sent = self._sent, {}
        for seat in sent if self.connected else ():
            if not seat.dead:
                seat.handle.forget.remote(self._number, set(self._fleet.caches.values()))

    def _bury(self, crashed: set[ActorHandle]) -> Iterator[tuple[Piece, None, bool]]:
        # Those on a lost node, or ended on purpose, are marked dead by now: no piece is to blame.
        self._arrange()
        crashed = {seat for seat in crashed if not seat.dead}
        if crashed:
            for seat in crashed:
                seat.end()
            self._arrange()
        for seat in [seat for seat in self._sent if seat.dead]:
            self.restarts += 1
            for piece in reversed(self._sent.pop(seat)):
                yield piece, None, seat in crashed

    def _arrange(self) -> None:
        known, self.seats = self.seats, self._fleet.seats(self._terms.actors)
        for seat in self.seats:
            if seat not in known and not seat.ready:
                seat.greeting.add_done_callback(partial(_announce, self._inbox, seat))

    def _greeted(self, seat: ActorHandle) -> None:
        if (error := seat.greeting.exception()) is None or seat.dead:
            return
        seat.end()
        self._failed_starts[seat.node] += 1
        if self._failed_starts[seat.node] >= _FAILED_STARTS:
            raise RuntimeError(
                f"A DataLoader actor could not start on {seat.node}. Every node with CPUs needs "
                "Stoker and torch, in the versions that this process has."
            ) from error

    def _choose(self, piece: Piece) -> ActorHandle | None:
        loads = {}
        for seat in self.seats:
            sent = self._sent.get(seat, [])
            if seat.ready and not (sent and (piece.deaths or sent[0].deaths)):
                loads[seat] = (seat.node != piece.home, sum(len(each.rows) for each in sent))
        return min(loads, key=loads.__getitem__, default=None)

    def _check_connection(self) -> None:
        if not self.connected:
            raise RuntimeError("Ray was shut down in the middle of an epoch. Start it again.")


def _announce(inbox: Any, seat: ActorHandle, _: Future[str]) -> None:
    inbox.put((seat, None, None))


def _arrive(
    inbox: Any, buffers: Buffers, seat: ActorHandle, piece: Piece, answer: Future[Reply]
) -> None:
    """On Ray's thread, during the step: move the arrays out of the read-only object store."""
    exceptions = library().exceptions
    try:
        reply: Reply | None = answer.result()
        if reply and isinstance(reply.content, Crate):
            pickled, arrays = reply.content
            own = buffers.empty((len(arrays),), torch.uint8).numpy()
            np.copyto(own, arrays)
            reply = reply._replace(content=Crate(pickled, own))
    except (exceptions.RayTaskError, exceptions.RaySystemError, MemoryError) as error:
        reply = Reply(Outcome.REFUSED, str(error))
    except BaseException:
        reply = None
    inbox.put((seat, piece, reply))

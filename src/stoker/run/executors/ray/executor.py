"""The Ray executor: carries parts to actors and their replies back, and replaces lost actors."""

import time
from collections import Counter
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import replace
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any

import numpy as np
import torch

from stoker.compiler.collation.default import added_types, why_not_stock
from stoker.errors import add_note
from stoker.kernels.intraop import OneThread
from stoker.memory.leases import Buffers
from stoker.notices import warn
from stoker.run.executors.base import BaseExecutor, Crash, ExecutorArguments, Part, Share
from stoker.run.executors.inline import loads_inline
from stoker.run.executors.messages import Mode, Reply
from stoker.run.executors.perform import perform
from stoker.run.executors.protocol import Job, Status
from stoker.run.executors.ray.actor_pool import ActorHandle, actor_pool, warn_of_other_processors
from stoker.run.executors.ray.bundle import pack, write_request
from stoker.run.executors.ray.connection import ClusterNode, library
from stoker.run.executors.ray.replica import ReplicaOptions
from stoker.run.executors.ray.routing import positions_by_node, uses_cached
from stoker.run.executors.transport import Serialized, rebuild_error, unpack
from stoker.state.walk import walk

_FAILED_STARTS = 3
# A result that was on its way from a lost node may never be reported, so silence is looked into.
_SILENCE_SECONDS = 2.0
_ANSWER_SECONDS = 5.0
_OWN_COPIES = (
    'With executor="ray" each actor has its own copy, so batches that depend on the change depend '
    "on where they are loaded."
)
_GIVE_A_NUMBER = "If each actor may keep its own state, give num_workers a number."
_SAME_FILES = "Check that every node has the Dataset's files, at the same paths."


# An actor, with a part and its reply. No part: the actor has started. No reply: it has died.
Message = tuple[ActorHandle, Part | None, Reply | None]
Inbox = SimpleQueue[Message]


class RayExecutor(BaseExecutor):
    def __init__(self, arguments: ExecutorArguments) -> None:
        plan, options, count, base_seed, spot_check, *_ = arguments
        work, found, init = plan.work, plan.reach, options.init if options.custom_init else None
        if init:
            found = walk(dataset=work.dataset, collate_fn=work.collate_fn, worker_init_fn=init)
        work = replace(work, compile=work.compile and not spot_check.failure, twins=plan.twins)
        bundle, self._classes = pack(work, init, found)
        pool = self._pool = actor_pool()
        # The spot check lives as long as its loader, so the pool tells loaders apart by it.
        self._bundle, self._key = pool.upload(bundle, sender=spot_check), next(pool.numbers)
        cache = work.cache_client.cache if work.cache_client else None
        cache_number = pool.caches.setdefault(cache, next(pool.numbers)) if cache else 0
        self._options = ReplicaOptions(count, base_seed, options.auto, cache, cache_number)
        is_kept = plan.choice.traits.caches or spot_check.recording.has_kept or uses_cached(found)
        self._routes = bool(cache and is_kept)
        # torch's own collation only copies, which is cheaper here than one more trip.
        self._joins_in_workers = bool(why_not_stock(work.collate_fn) or added_types())
        self._actors: list[ActorHandle] = []
        self._sent: dict[ActorHandle, list[Part]] = {}  # for each actor that has a replica
        self._inbox: Inbox = SimpleQueue()
        self._unread: list[Message] = []  # taken from the inbox by a peek
        self._failed_starts: Counter[ClusterNode] = Counter()
        self._buffers, self._heard, self._has_warned = Buffers(), time.monotonic(), False
        super().__init__(arguments)
        # Wait for the actors, so that their start counts against no batch's timeout.
        self._refresh_actors()
        while not all(actor.ready for actor in self._actors):
            self.poll(None)
        warn_of_other_processors(self._actors)

    @property
    def idle(self) -> int:
        return 0 if self._backlog else sum(a.ready and not self._sent.get(a) for a in self._actors)

    def is_current(self) -> bool:
        """Whether the cluster still has the nodes that it had."""
        return self._pool.connected and self._pool.actors(self.count) == self._actors

    def submit(self, job: Job, ways: int) -> None:
        self._pool.check_connection()
        weights = Counter(actor.node for actor in self._actors)
        shares = [Share(job.task.positions, ways)]
        if self._routes and len(weights) > 1 and job.task.positions:
            homes = sorted(positions_by_node(job.task, weights).items(), key=lambda h: -len(h[1]))
            shares = [Share(own, min(ways, weights[node]), node) for node, own in homes]
        self._add(job, *shares)
        self._dispatch()

    def poll(self, timeout: float | None) -> None:
        self._pool.check_connection()
        messages, self._unread, crashed = self._unread, [], set()
        with suppress(Empty):
            wait = _SILENCE_SECONDS if timeout is None else min(timeout, _SILENCE_SECONDS)
            messages.append(self._inbox.get(wait > 0 and not messages, wait))
            while True:
                messages.append(self._inbox.get_nowait())
        for actor, part, reply in messages:
            if part is None:
                self._check_start(actor)
            elif part not in self._sent.get(actor, ()):
                continue
            elif reply is None:
                crashed.add(actor)
            elif reply.status is Status.OUTDATED:
                actor.end()
            else:
                self._sent[actor].remove(part)
                self._receive(actor.node, part, reply)
        now = time.monotonic()
        silent = not messages and now > self._heard + _SILENCE_SECONDS
        if messages or silent:
            self._heard = now
        if crashed or silent or any(actor.dead for actor in self._actors):
            self._replace_lost(crashed)
        self._dispatch()

    def result(self, job: Job) -> Any:
        parts, plan, task = job.parts, self._plan, job.task
        # No sample may be dropped for a fault that only a node has.
        for skipped in job.skipped:
            if not skipped.crashed and loads_inline(plan, task, skipped.position):
                node = next(part.affinity for part in parts if skipped.position in part.positions)
                message = f"Samples that fail on {node} load in this process, so their batches are "
                warn(f"{message}loaded here, slowly. {_SAME_FILES}")
                return self._load_inline(job)
        if job.status is Status.RAISED or parts[0].mode is not Mode.LOAD:
            return super().result(job)
        job.parts = ()
        # Twice, as a large copy lifts one limit, and its threads would slow Ray's transfers.
        with OneThread(), OneThread():
            return perform(plan, Mode.JOIN, task, [self._open(each, each.reply) for each in parts])

    def describe(self, job: Job) -> str:
        having = (actor for actor, parts in self._sent.items() for p in parts if p.job is job)
        ray, actor = library(), next(having, None)
        if actor is None or actor.dead:
            return "The actors were being replaced."
        try:
            where = ray.get(actor.interrupt("whereabouts"), timeout=_ANSWER_SECONDS)
        except ray.exceptions.RayError:
            where = f"silent. It was given the batch of samples {job.task.index_list()!r:.200}."
        actor.end()
        return f"An actor on {actor.node} is {where}"

    def _await_reply(self, part: Part, seconds: float) -> Reply | None:
        if not any(each is part for _, each, _ in self._unread):
            with suppress(Empty):
                self._unread.append(self._inbox.get(timeout=seconds))
        replies = (reply or Reply(Status.FAILED) for _, each, reply in self._unread if each is part)
        return next(replies, None)

    def _open(self, part: Part, reply: Reply) -> Any:
        content, task, position = reply.content, part.job.task, reply.position
        value = unpack(content, content.memory, self._classes, content.memory.__getitem__)
        if reply.status is Status.DONE:
            return value
        error, note = rebuild_error(*value), f"That worker is a Ray actor on {part.affinity}."
        if position in task.positions and loads_inline(self._plan, task, position):
            note += f" The same sample loads in this process. {_SAME_FILES}"
        add_note(error, note)
        return error

    def _load_inline(self, job: Job) -> Any:
        job.skipped, plain = [each for each in job.skipped if each.crashed], self._plan.plain
        plain.omit = frozenset(each.position for each in job.skipped)
        job.parts = ()
        try:
            with OneThread():
                return plain.run(job.task)
        finally:
            plain.omit = frozenset()
            job.skipped += self._plan.take_skipped()

    def _interrupt(self) -> None:
        for actor, parts in self._sent.items() if self._pool.connected else ():
            if parts and not actor.dead:
                actor.interrupt("cancel_up_to", self._key, self._serial)

    def _shut_down(self) -> None:
        self._interrupt()
        sent, self._sent = self._sent, {}
        for actor in sent if self._pool.connected else ():
            if not actor.dead:
                actor.remote.forget.remote(self._key, set(self._pool.caches.values()))

    def _dispatch(self) -> None:
        while self._backlog and (actor := self._choose(part := self._backlog[0])):
            if actor not in self._sent:
                number = self._actors.index(actor)
                actor.remote.admit.remote(self._key, number, self._bundle, self._options)
                self._sent[actor] = []
            # Ray must see the references to the inputs, so they go apart from the request.
            request, stays = self._request(part), part.mode is Mode.LOAD and self._joins_in_workers
            message = write_request(request._replace(inputs=[]), self._classes)
            answer = actor.remote.run.remote(self._key, message, request.inputs, stays)
            self._sent[actor].append(self._take())
            arrive = partial(_arrive, self._inbox, self._buffers, actor, part)
            answer.future().add_done_callback(arrive)

    def _choose(self, part: Part) -> ActorHandle | None:
        """A part that may have killed an actor gets one to itself, so that the blame is clear."""
        loads = {}
        for actor in self._actors:
            sent = self._sent.get(actor, [])
            if actor.ready and not (sent and (part.crashes or sent[0].crashes)):
                loads[actor] = (actor.node != part.affinity, sum(len(p.positions) for p in sent))
        return min(loads, key=loads.__getitem__, default=None)

    def _receive(self, node: ClusterNode, part: Part, reply: Reply) -> None:
        """The user asked for Ray, so what does not fit it is an error, and nothing falls back."""
        part.affinity = node  # so that messages can name it
        self._routes |= any(reply.lookups or ())
        change = reply.change and f"A sample changed {reply.change}. {_OWN_COPIES}"
        if change and self._options.auto:
            reply = Reply(Status.FAILED, f"{change} {_GIVE_A_NUMBER}")
        elif reply.status is Status.UNFIT:
            reply = Reply(Status.FAILED, f"The DataLoader cannot use {node}: {reply.content}")
        elif reply.status is Status.UNSENDABLE and part.mode is not Mode.LOAD:
            reply = Reply(Status.FAILED, f'DataLoader: {reply.content}. Leave out executor="ray".')
        elif change and not self._has_warned:
            self._has_warned = True
            warn(change)
        self._accept(part, reply)

    def _replace_lost(self, crashed: set[ActorHandle]) -> None:
        # Those on a lost node, or ended on purpose, are marked dead by now: no part is to blame.
        self._refresh_actors()
        crashed = {actor for actor in crashed if not actor.dead}
        if crashed:
            for actor in crashed:
                actor.end()
            self._refresh_actors()
        for actor in [actor for actor in self._sent if actor.dead]:
            self.restarts += 1
            crash = Crash(f"A DataLoader actor on {actor.node} exited unexpectedly.", "on Ray")
            for part in reversed(self._sent.pop(actor)):
                self._retry(part, crash if actor in crashed else None)

    def _refresh_actors(self) -> None:
        known, self._actors = self._actors, self._pool.actors(self.count)
        for actor in self._actors:
            if actor not in known and not actor.ready:
                actor.started.add_done_callback(partial(_announce, self._inbox, actor))

    def _check_start(self, actor: ActorHandle) -> None:
        if (error := actor.started.exception()) is None or actor.dead:
            return
        actor.end()
        self._failed_starts[actor.node] += 1
        if self._failed_starts[actor.node] >= _FAILED_STARTS:
            raise RuntimeError(
                f"A DataLoader actor could not start on {actor.node}. Every node with CPUs needs "
                "Stoker and torch, in the versions that this process has."
            ) from error


def _announce(inbox: Inbox, actor: ActorHandle, _: Future[str]) -> None:
    inbox.put((actor, None, None))


def _arrive(
    inbox: Inbox, buffers: Buffers, actor: ActorHandle, part: Part, answer: Future[Reply]
) -> None:
    """On Ray's thread, during the step: move the arrays out of the read-only object store."""
    exceptions = library().exceptions
    try:
        reply: Reply | None = answer.result()
        if reply and isinstance(content := reply.content, Serialized):
            own = buffers.empty((len(content.memory),), torch.uint8).numpy()
            np.copyto(own, content.memory)
            reply = reply._replace(content=content._replace(memory=own))
    except (exceptions.RayTaskError, exceptions.RaySystemError, MemoryError) as error:
        reply = Reply(Status.UNFIT, str(error))
    except BaseException:
        reply = None
    inbox.put((actor, part, reply))

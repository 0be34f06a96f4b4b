"""What a Ray actor does: hold a replica for each loader that uses it, and answer their orders."""

import gc
import os
import sys
import threading
import traceback
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from itertools import dropwhile
from typing import Any

import torch

from stoker.cache.cache import CacheClient
from stoker.cache.store import mapping_size
from stoker.compiler.spot_check import SpotCheck
from stoker.kernels.native import Build
from stoker.memory import host
from stoker.memory.arena import Block, SharedMapping
from stoker.run.executors.ray.bundle import Bundle
from stoker.run.executors.ray.connection import library
from stoker.run.executors.ray.messages import (
    Crate,
    Order,
    Outcome,
    Reply,
    Terms,
    in_order,
    read_order,
)
from stoker.run.executors.ray.replica import Replica
from stoker.run.executors.transport import Space
from stoker.run.executors.worker import limit_threads

# An actor ends itself if a sample that nobody wants goes on for this long.
_GRACE_SECONDS = 5.0
_SAME_CODE = "Give every node the same code, or have Ray copy it with runtime_env's working_dir."


class Actor:
    """`abandon` and `whereabouts` run on a thread of their own, and all else on one other."""

    def __init__(self, node: str, compiles: bool) -> None:
        host.share_within(f"Ray node {node}")
        self._compiles = compiles
        self._spot_check = SpotCheck()
        mapping = SharedMapping(mapping_size(None))
        self._space = Space(mapping)
        self._space.open(Block(0, mapping.size))
        # By the number of the loader's pool.
        self._replicas: dict[int, Replica] = {}
        self._refusals: dict[int, Reply] = {}
        self._abandoned: dict[int, int] = {}
        self._shelves: dict[int, CacheClient] = {}
        self._entered: tuple[Replica | None, ExitStack] = (None, ExitStack())
        self._running: tuple[int, Order, int] | None = None
        self._is_new = True

    def greet(self) -> str:
        return str(torch.backends.cpu.get_cpu_capability())

    def admit(self, pool: int, bundle: Bundle, terms: Terms) -> None:
        self._enter(None)
        try:
            refusal = self._admit(pool, bundle, terms)
        except Exception as error:
            reason = f"the Dataset could not be set up there:\n{traceback.format_exc()}"
            if isinstance(error, (ImportError, AttributeError)):
                refusal = self._unlike_code(reason + _SAME_CODE)
            else:
                refusal = Reply(Outcome.REFUSED, reason.rstrip())
        if refusal:
            self._refusals[pool] = refusal
        self._is_new = False

    def run(self, pool: int, message: bytes, sources: list[Any], rows: list[list[int]]) -> Reply:
        """For a join, `sources` refer to samples, and `rows` has their places in the batch."""
        if refusal := self._refusals.get(pool):
            return refusal
        ray, replica = library(), self._replicas[pool]
        order = read_order(message, replica.classes)

        def wanted() -> bool:
            return order.serial > self._abandoned.get(pool, 0)

        if not wanted():
            return Reply(Outcome.DROPPED)
        try:
            crates = ray.get(sources) if sources else []
        except ray.exceptions.RayError:
            return Reply(Outcome.DROPPED)
        self._enter(replica)
        self._running = (pool, order, threading.get_ident())
        try:
            crates = [Crate(pickled, arrays.copy()) for pickled, arrays in crates]
            loaded = [in_order(order.task, crates, rows, replica.classes)]
            reply = replica.answer(order, loaded, wanted)
        finally:
            self._running = None
        if order.stays and reply.outcome is Outcome.DONE:
            return reply._replace(content=ray.put(reply.content))
        return reply

    def forget(self, pool: int, live_caches: Collection[int]) -> None:
        self._enter(None)
        finalisers = self._replicas[pool].finalisers if pool in self._replicas else {}
        with _without(finalisers):
            for by_pool in (self._replicas, self._refusals, self._abandoned):
                by_pool.pop(pool, None)
        self._shelves = {
            n: cache_client for n, cache_client in self._shelves.items() if n in live_caches
        }

    def abandon(self, pool: int, serial: int) -> None:
        """Break off the pool's orders up to `serial`, at the next sample."""
        self._abandoned[pool] = serial
        running = self._running
        if running and running[0] == pool and running[1].serial <= serial:
            timer = threading.Timer(_GRACE_SECONDS, self._end_if_still, (running,))
            timer.daemon = True
            timer.start()

    def whereabouts(self) -> str:
        if (running := self._running) is None:
            return "setting up the Dataset."
        pool, order, thread = running
        frames = traceback.extract_stack(sys._current_frames()[thread])
        past_ray = dropwhile(lambda frame: frame.filename != __file__, frames)
        stack = "".join(traceback.format_list(list(past_ray)))
        return f"in {self._replicas[pool].busy_with(order)}.\n{stack}".rstrip()

    def _admit(self, pool: int, bundle: Bundle, terms: Terms) -> Reply | None:
        versions, cache_client = bundle.versions, None
        if terms.cache:
            cache_client = self._shelves.setdefault(terms.cache_number, CacheClient(terms.cache))
            cache_client.open()
        bundle.prepare()
        # Before, as another version may not unpickle; and after, as unpickling imports more.
        if not (difference := versions.other_library()):
            replica = self._replicas[pool] = Replica(bundle, terms, cache_client, self._space)
            difference = versions.other_library()
        if difference:
            fix = "The batches could differ, so install the same version on every node."
            return Reply(Outcome.REFUSED, f"{difference}. {fix}")
        self._enter(replica)
        limit_threads(forked=False)
        Build.may_compile = self._compiles
        if name := versions.other_code(replica.plan(self._spot_check)):
            return self._unlike_code(
                f"it imports another version of {name} than this process runs. {_SAME_CODE} "
                "If you have edited the file since importing it, reload it or restart."
            )
        try:
            replica.initialise()
        except Exception as error:
            reply = replica.failure(error)
            return reply._replace(content=Crate(reply.content[0], reply.content[1].copy()))
        return None

    def _unlike_code(self, reason: str) -> Reply:
        return Reply(Outcome.REFUSED if self._is_new else Outcome.OUTDATED, reason)

    def _enter(self, replica: Replica | None) -> None:
        if replica is not self._entered[0]:
            self._entered[1].close()
            self._entered = (replica, replica.enter() if replica else ExitStack())

    def _end_if_still(self, running: Any) -> None:
        if self._running is running:
            os._exit(1)


@contextmanager
def _without(finalisers: dict[Any, Any]) -> Iterator[None]:
    """A copy that goes must not clean up after the original, as a worker process's never does."""
    for cls in finalisers:
        del cls.__del__
    yield
    if finalisers:
        gc.collect()
    for cls, finaliser in finalisers.items():
        cls.__del__ = finaliser

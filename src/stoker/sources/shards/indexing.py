"""Indexes many archives at once, with a progress bar."""

import multiprocessing
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from concurrent import futures
from contextlib import ExitStack
from typing import Any, TypeVar

from stoker.memory.limits import cores
from stoker.sources.shards.files import RemoteFile, Version
from stoker.sources.shards.index import ArchiveFile, ShardIndex, index_of, saved_index

T = TypeVar("T")

_THREADS = 16
# Reading headers holds the GIL, so more than this is worth some processes.
_MANY_BYTES = 128 << 20
_QUIET_SECONDS = 0.5


def indexes_of(files: Sequence[ArchiveFile]) -> list[ShardIndex]:
    found = _each(futures.ThreadPoolExecutor(_THREADS), _look_up, files, "Checking shards")
    missing = [number for number, (_, index) in enumerate(found) if index is None]
    # Ranks share the work, as each begins at another shard.
    turn = os.getpid() * 7919 % max(len(missing), 1)
    missing = missing[turn:] + missing[:turn]
    needed = [files[number] for number in missing]
    pool = _pool_for(needed, sum(found[number][0].size for number in missing))
    made = dict(zip(missing, _each(pool, index_of, needed, "Indexing shards"), strict=True))
    return [index or made[number] for number, (_, index) in enumerate(found)]


def _look_up(file: ArchiveFile) -> tuple[Version, ShardIndex | None]:
    version = file.version()
    return version, saved_index(file, version)


def _pool_for(files: Sequence[ArchiveFile], size: int) -> futures.Executor:
    # A spawned process would run the user's script again.
    may_fork = sys.platform == "linux" and not multiprocessing.current_process().daemon
    if not may_fork or size < _MANY_BYTES or min(len(files), cores()) < 2:
        return futures.ThreadPoolExecutor(_THREADS)
    count = max(cores(), _THREADS // 2 * any(isinstance(each, RemoteFile) for each in files))
    return futures.ProcessPoolExecutor(min(count, len(files)), multiprocessing.get_context("fork"))


def _each(
    pool: futures.Executor, function: Callable[[Any], T], items: Sequence[Any], title: str
) -> list[T]:
    with ExitStack() as stack:
        stack.callback(pool.shutdown, cancel_futures=True)
        jobs = [pool.submit(function, each) for each in items]
        finished: Iterator[Any] = futures.as_completed(jobs)
        if futures.wait(jobs, _QUIET_SECONDS, futures.FIRST_EXCEPTION).not_done:
            from rich.console import Console
            from rich.progress import Progress

            bar = Progress(
                console=Console(stderr=True), redirect_stdout=False, redirect_stderr=False
            )
            finished = iter(stack.enter_context(bar).track(finished, len(jobs), description=title))
        for job in finished:
            job.result()
        return [job.result() for job in jobs]

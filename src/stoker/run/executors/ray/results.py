"""Turns the replies to a job into its batch or its error, in the calling thread."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from stoker.errors import add_note
from stoker.kernels.intraop import OneThread
from stoker.order.tasks import Task
from stoker.plan.plan import Plan
from stoker.run.executors.jobs import Job, Mode, perform
from stoker.run.executors.messages import rebuild_error
from stoker.run.executors.ray.dispatch import Piece
from stoker.run.executors.ray.messages import in_order

_SAME_FILES = "Check that every node has the Dataset's files, at the same paths."


def batch(plan: Plan, job: Job, pieces: list[Piece], classes: Sequence[type]) -> Callable[[], Any]:
    """Lists the job's skipped samples, and returns a function that gives its batch."""
    task, crashed = job.task, list(job.skipped)
    for piece in pieces:
        for skipped in piece.result.skipped:
            if _loads_here(plan, task, skipped.position):
                message = f"Samples that fail on {node_of(piece)} load in this process, so their "
                message += f"batches are loaded here, slowly. {_SAME_FILES}"
                warnings.warn(message, RuntimeWarning, stacklevel=2)
                loaded = _load_here(plan, task, frozenset(each.position for each in crashed))
                job.skipped = crashed + plan.take_skipped()
                return partial(_join, plan, task, loaded)
            index = list(task.index_list())[task.positions.index(skipped.position)]
            job.skipped.append(replace(skipped, index=index))
    if pieces and pieces[-1].mode is not Mode.LOAD:
        return partial(pieces[-1].result.content.open, classes)
    crates, rows = [piece.result.content for piece in pieces], list(map(rows_in, pieces))
    return lambda: _join(plan, task, in_order(task, crates, rows, classes))


def error(plan: Plan, piece: Piece, classes: Sequence[type]) -> BaseException:
    raised = rebuild_error(*piece.result.content.open(classes))
    note, position = f"That worker is a Ray actor on {node_of(piece)}.", piece.result.position
    if position in piece.task.positions and _loads_here(plan, piece.task, position):
        note += f" The same sample loads in this process. {_SAME_FILES}"
    add_note(raised, note)
    return raised


def rows_in(piece: Piece) -> list[int]:
    """The places in the batch of the samples that a piece has loaded."""
    skipped = {each.position for each in piece.result.skipped}
    return [row for row in piece.rows if piece.task.positions[row] not in skipped]


def node_of(piece: Piece) -> str:
    return str(piece.seat and piece.seat.node)


def _loads_here(plan: Plan, task: Task, position: int) -> bool:
    """No sample may be dropped, or blamed, for a fault that only a node has."""
    row = task.positions.index(position)
    try:
        _load_here(plan, task.part(row, row + 1), frozenset())
    except Exception:
        return False
    return not plan.take_skipped()


def _load_here(plan: Plan, task: Task, omit: frozenset[int]) -> Any:
    plan.plain.omit = omit
    try:
        with OneThread():
            return perform(plan, Mode.LOAD, task)
    finally:
        plan.plain.omit = frozenset()


def _join(plan: Plan, task: Task, loaded: Any) -> Any:
    # Twice, as a large copy lifts one limit, and its threads would spin against Ray's transfers.
    with OneThread(), OneThread():
        return perform(plan, Mode.JOIN, task, [loaded])

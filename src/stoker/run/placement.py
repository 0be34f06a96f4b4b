"""Decides where an epoch's work may run, from what is known before it is timed."""

import multiprocessing
from dataclasses import dataclass

from stoker.memory.pages import CAN_PROTECT
from stoker.plan.plan import Plan
from stoker.plan.watch import Watch
from stoker.run.options import Options


@dataclass(frozen=True)
class Placement:
    workers: int | None  # None: as many as the tuner finds useful
    reason: str = ""
    drafts: bool = False  # on Stoker's own threads


def place(plan: Plan, options: Options) -> Placement:
    if options.workers == 0:
        return Placement(0, "num_workers=0")
    if options.stream and (options.auto or options.threads):
        return Placement(
            0, "workers would each repeat an IterableDataset that does not split itself"
        )
    if not options.custom_init and plan.drafts:
        return Placement(options.workers, f"num_workers={options.workers}", drafts=True)
    waits = plan.root.on_disk or plan.root.caches or plan.root.sketched or plan.root.gil_bound
    if plan.compiled and not options.custom_init and not waits:
        return Placement(0, "every step is compiled, so workers would only add a hand-over")
    if options.threads and plan.root.random:
        return Placement(0, 'executor="threads" is for code that is not random, and this draws')
    if options.workers:
        return Placement(options.workers, f"num_workers={options.workers}")
    if options.custom_init:
        return Placement(0, 'worker_init_fn is called only if num_workers is a number, not "auto"')
    if not options.threads and (reason := _why_no_processes(plan)):
        return Placement(0, reason)
    return Placement(None)


def _why_no_processes(plan: Plan) -> str | None:
    if multiprocessing.current_process().daemon:
        return "this is a daemon process, which may not have children"
    if plan.reach.hazards:
        return str(plan.reach.hazards[0])
    if plan.ambient:
        return plan.ambient
    if not CAN_PROTECT and Watch(plan.reach).has_large_arrays:
        return "writes to the Dataset's arrays cannot be noticed on this system"
    return None

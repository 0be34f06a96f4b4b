"""Decides where an epoch's work may run, from what is known before it is timed."""

import multiprocessing
from dataclasses import dataclass

from stoker.memory.pages import CAN_PROTECT
from stoker.order.seeds import OPENCV
from stoker.plan.plan import Plan
from stoker.run.auto.tuner import Tuner
from stoker.run.changes import TORCH_DRAWS_HERE, objection_from
from stoker.run.executors.ray.connection import library, share_of_cpus
from stoker.run.options import Options
from stoker.state.bulk import hazard_in_bulk
from stoker.state.snapshot import Snapshot

_INIT_NEEDS_A_NUMBER = 'worker_init_fn is called only if num_workers is a number, not "auto"'
_MAY_REPEAT = (
    "each worker might repeat all of an IterableDataset. If yours splits its data by "
    "get_worker_info(), give num_workers a number, without executor="
)
_THREADS_ARE_NOT_FOR_RANDOM = (
    'executor="threads" is for code that is not random, and this Dataset draws random numbers. '
    "Leave out executor= to use processes"
)


@dataclass(frozen=True)
class Placement:
    workers: int | None  # None: as many as the tuner finds useful
    reason: str = ""
    drafts: bool = False  # on Stoker's own threads


def place(plan: Plan, options: Options, tuner: Tuner, quiet: bool = False) -> Placement:
    choice, traits = plan.choice, plan.choice.traits
    if options.ray:
        library()
    if options.workers == 0:
        return Placement(0, "num_workers=0")
    if options.stream and (options.auto or options.threads):
        return Placement(0, _MAY_REPEAT)
    if options.draws_in_workers:
        return Placement(options.workers, f'num_workers={options.workers}, with rng="torch"')
    if options.torch_rng and options.auto and (traits.random or OPENCV in choice.rng_ids):
        return Placement(0, TORCH_DRAWS_HERE)
    # Files are checked at each hand-over. A write to memory would be missed, as workers miss it.
    may_write_ahead = traits.caches or not options.auto or options.keeps_workers
    if not (options.custom_init or options.ray) and choice.wants_threads and may_write_ahead:
        may_choose = options.auto and traits.caches and not options.threads
        if may_choose and tuner.kind.is_processes and not _why_no_processes(plan):
            return Placement(None)
        return Placement(options.workers, f"num_workers={options.workers}", drafts=True)
    waits = traits.on_disk or traits.caches or traits.renders or traits.gil_bound
    if choice.compiled and not options.custom_init and not waits:
        return Placement(0, "every step is compiled, so workers would only slow it down")
    if options.threads and traits.downloads and choice.compiled:
        return Placement(0, "for now, each batch's downloads are made at the same time")
    if options.threads and traits.random and not traits.downloads:
        return Placement(0, _THREADS_ARE_NOT_FOR_RANDOM)
    if options.ray:
        return _on_ray(plan, options, quiet)
    if options.workers:
        return Placement(options.workers, f"num_workers={options.workers}")
    if options.custom_init:
        return Placement(0, _INIT_NEEDS_A_NUMBER)
    if not options.threads and (reason := _why_no_processes(plan)):
        return Placement(0, reason)
    return Placement(None)


def _on_ray(plan: Plan, options: Options, quiet: bool) -> Placement:
    reason, found = plan.choice.ambient, plan.reach
    if options.auto and options.custom_init:
        reason = _INIT_NEEDS_A_NUMBER
    elif options.auto and (hazard := found.hazard() or hazard_in_bulk(found)):
        reason = objection_from(hazard)
    if reason:
        if not quiet:
            message = f'Despite executor="ray", the loader runs without workers: {reason}.'
            plan.notices.give("not on Ray", message)
        return Placement(0, reason)
    if options.workers:
        return Placement(options.workers, f'executor="ray", num_workers={options.workers}')
    return Placement(share_of_cpus(), 'executor="ray", one for each of the cluster\'s CPUs')


def _why_no_processes(plan: Plan) -> str | None:
    if multiprocessing.current_process().daemon:
        return "this is a daemon process, which may not have children"
    if hazard := plan.reach.hazard():
        return objection_from(hazard)
    if plan.choice.ambient:
        return plan.choice.ambient
    if not CAN_PROTECT and Snapshot(plan.reach).large_regions:
        return (
            "on this system, Stoker cannot notice writes to the Dataset's arrays, which workers "
            "would miss. If you write to none, give num_workers a number"
        )
    return None

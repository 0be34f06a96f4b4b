"""Puts together what `explain()` says."""

from dataclasses import replace

from torch.utils.data import default_collate, default_convert

from stoker.adapters.selftest import failures
from stoker.cache.cache import CacheClient
from stoker.compiler.steps import AS_IS, CACHED, COMPILED, FUSED, Explanation, Step
from stoker.kernels.native import all_ready
from stoker.plan.plain import Workload
from stoker.plan.plan import Plan
from stoker.run.options import Options
from stoker.run.placement import Placement, place
from stoker.run.resources import LoaderResources

_PER_BATCH = "as it is, per batch"


def explain(
    resources: LoaderResources, work: Workload, options: Options, stock_sampler: bool
) -> Explanation:
    plan = resources.plan(work)
    resources.keep_plan(plan)
    placement = place(plan, options, quiet=True)
    if placement.drafts:
        options = options.for_drafts()
    if resources.device_cache.resident:
        placement = Placement(0, "batches are gathered on the device")
    workers, reason = placement.workers or 0, placement.reason
    if placement.workers is None:
        workers = (resources.tuned and resources.tuned.workers) or 0
        reason = (resources.tuned and resources.tuned.reason) or resources.tuner.reason(workers)
    on_ray, choice = bool(options.ray and workers), plan.choice
    if options.stream:
        why = "a stream has no indices to plan for"
        steps = [Step(f"iter({type(work.dataset).__name__})", "opaque", "as it is", why)]
    else:
        steps = _dataset_steps(
            plan, on_threads=bool(options.threads and workers and not placement.drafts)
        )
    has_run = resources.stats.batches > 0 and not resources.device_cache.resident
    if unkept := _why_nothing_is_cached(work.cache_client, has_run, on_ray):
        steps = [replace(s, how="every epoch", why=unkept) if s.how == CACHED else s for s in steps]
    steps.append(_collate_step(plan))
    if options.batch_transform:
        steps.append(Step("batch_transform", "opaque", _PER_BATCH))

    notes = []
    hows = {step.how for step in steps}
    if (COMPILED in hows and not choice.ready) or (hows & {FUSED, CACHED} and not all_ready()):
        notes.append(
            "The kernels are compiling, once for this machine; the plain path serves meanwhile."
        )
    if choice.compiled and (count := resources.spot_check.fallbacks):
        notes.append(
            f"{count:,} of the batches so far could not be compiled, and took the plain path."
        )
    if resources.device_cache.note:
        notes.append(resources.device_cache.note)
    if choice.writer and choice.writer.tables and not resources.device_cache.resident:
        notes.append("Images are sent as bytes, and get their values on the device.")
    if work.cache_client and (CACHED in hows or work.cache_client.hits + work.cache_client.misses):
        notes.append(
            f"Each node has its own {work.cache_client.cache}."
            if on_ray
            else str(work.cache_client)
        )
    if options.timeout and not workers and choice.unknown:
        notes.append("timeout has no effect on work in the calling thread.")
    if not (stock_sampler or options.stream) and (
        options.overlap or placement.workers is None or (on_ray and options.auto)
    ):
        notes.append(
            'The sampler is not one of torch\'s, so "auto" and overlap_epochs do not read it ahead.'
        )
    notes += [f"{failure}, so Stoker does without it." for failure in failures()]
    executor = "calling thread" if not workers else "threads" if options.threads else "processes"
    return Explanation(
        tuple(steps), workers, "actors" if on_ray else executor, reason, tuple(notes)
    )


def _dataset_steps(plan: Plan, on_threads: bool) -> list[Step]:
    """The plan's own account, less what is fused or cached only by a stand-in that is not used."""
    choice = plan.choice
    steps = choice.root.steps(choice.why or choice.build_failure)
    unfused = "threads run the library's own code" if on_threads else choice.build_failure
    if not (unfused or choice.compiled) and plan.plain.dataset is plan.work.dataset:
        unfused = "nothing can stand in for the Dataset"
    if not unfused:
        return steps
    return [
        replace(s, how=AS_IS, why=unfused) if s.how in (FUSED, CACHED) and not s.built_in else s
        for s in steps
    ]


def _why_nothing_is_cached(client: CacheClient | None, has_run: bool, on_ray: bool) -> str | None:
    if client is None:
        return "the cache is off"
    if not has_run or client.hits:
        return None
    # What Ray's nodes and the disk hold is not counted here, so a miss is taken to be kept there.
    elsewhere = on_ray or (client.disk and not client.disk.failure)
    is_kept = client.misses and (elsewhere or (client.store and client.store.count))
    return None if is_kept else "nothing has been kept"


def _collate_step(plan: Plan) -> Step:
    choice, collate_fn = plan.choice, plan.work.collate_fn
    name = getattr(collate_fn, "__name__", type(collate_fn).__name__)
    if choice.compiled:
        return Step(name, "pure", COMPILED)
    if not (choice.collate_why or choice.veto):
        return Step(name, "pure", "stacked into reused memory")
    is_torchs = collate_fn in (default_collate, default_convert)
    return Step(name, "pure" if is_torchs else "opaque", _PER_BATCH)

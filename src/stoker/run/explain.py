"""Puts together what `explain()` says."""

from stoker.adapters.selftest import failures
from stoker.compiler.steps import CACHED, COMPILED, FUSED, Explanation, Step
from stoker.kernels.native import all_ready
from stoker.plan.plain import Work
from stoker.run.options import Options
from stoker.run.placement import Placement, place
from stoker.run.resources import LoaderResources


def explain(
    resources: LoaderResources, work: Work, options: Options, stock_sampler: bool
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
    steps = plan.steps(fuses=placement.drafts or not (options.threads and workers))
    if options.stream:
        why = "a stream has no indices to plan for"
        steps[:-1] = [Step(f"iter({type(work.dataset).__name__})", "opaque", "as it is", why)]
    if options.batch_transform:
        steps.append(Step("batch_transform", "opaque", "as it is, per batch"))

    notes = []
    hows = {step.how for step in steps}
    if (COMPILED in hows and not plan.ready) or (hows & {FUSED, CACHED} and not all_ready()):
        notes.append(
            "The kernels are compiling, once for this machine; the plain path serves meanwhile."
        )
    if resources.device_cache.note:
        notes.append(resources.device_cache.note)
    if any(plan.tables) and not resources.device_cache.resident:
        notes.append("Images are sent as bytes, and get their values on the device.")
    on_ray = options.ray and workers
    if work.cache_client and (CACHED in hows or work.cache_client.hits + work.cache_client.misses):
        notes.append(
            f"Each node has its own {work.cache_client.cache}."
            if on_ray
            else str(work.cache_client)
        )
    if options.timeout and not workers and plan.unknown:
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

"""Puts together what `explain()` says."""

from stoker.kernels.native import kernels
from stoker.plan.plain import Work
from stoker.plan.steps import COMPILED, FUSED, Explanation, Step
from stoker.run.engine import Engine
from stoker.run.options import Options
from stoker.run.placement import place


def explain(engine: Engine, work: Work, options: Options, stock_sampler: bool) -> Explanation:
    plan = engine.plan(work)
    placement = place(plan, options)
    workers, reason = placement.workers or 0, placement.reason
    if placement.workers is None:
        workers = (engine.tuned and engine.tuned.workers) or 0
        reason = (engine.tuned and engine.tuned.reason) or engine.tuner.reason(workers)
    steps = plan.steps(fuses=not (options.threads and workers))
    if options.stream:
        why = "a stream has no indices to plan for"
        steps[:-1] = [Step(f"iter({type(work.dataset).__name__})", "opaque", "as it is", why)]
    if options.batch_transform:
        steps.append(Step("batch_transform", "opaque", "as it is, per batch"))

    notes = []
    if any(step.how in (COMPILED, FUSED) for step in steps) and not kernels.ready():
        notes.append(
            "The kernels are compiling, once for this machine; the plain path serves meanwhile."
        )
    if options.timeout and not workers and plan.unknown:
        notes.append("timeout has no effect on work in the calling thread.")
    if not (stock_sampler or options.stream) and (options.overlap or placement.workers is None):
        notes.append(
            'The sampler is not one of torch\'s, so "auto" and overlap_epochs do not read it ahead.'
        )
    executor = "calling thread" if not workers else "threads" if options.threads else "processes"
    return Explanation(tuple(steps), workers, executor, reason, tuple(notes))

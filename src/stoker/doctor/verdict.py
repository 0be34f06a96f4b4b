"""Names the bottleneck, and says it in plain words."""

from collections import Counter

from stoker.doctor.measurements import Breakdown, Finding, Loop, Stage
from stoker.units import duration

# Below this share of waiting, even a loader that cost nothing would gain little.
MODEL_BOUND = 0.1
# A sample this cheap is mostly Python's calls and small allocations, whichever stage makes them.
_CHEAP_SAMPLE = 150e-6


def judge(loop: Loop, breakdown: Breakdown | None) -> tuple[str, str]:
    """The bottleneck's name, and the verdict."""
    share = f"{loop.wait_share:.0%}"
    if loop.wait_share < MODEL_BOUND:
        return "model", (
            f"The model is the bottleneck: a step takes {duration(loop.step_seconds)}, and the "
            f"loop waits for data {share} of the time. No loader will make it much faster."
        )
    name, cause = _cause(loop, breakdown)
    return name, f"The loop waits for data {share} of the time. {cause}"


def _cause(loop: Loop, breakdown: Breakdown | None) -> tuple[str, str]:
    if loop.turnover_seconds > loop.wait_share * loop.epoch_seconds / 2:
        return "epoch start", (
            f"Most of that is the start of each epoch, which costs "
            f"{duration(loop.turnover_seconds)}; a later batch comes after "
            f"{duration(loop.wait_seconds)}."
        )
    if breakdown is None:
        return "loading", f"A batch comes after {duration(loop.wait_seconds)}."
    total, sample = breakdown.seconds, breakdown.seconds / breakdown.batch_samples
    if loop.num_workers not in (0, "auto") and loop.wait_seconds > 3 * total:
        return "hand-over", (
            f"A batch loads in {duration(total)}, but takes {duration(loop.wait_seconds)} to come "
            "from a worker: the hand-over costs more than the work."
        )
    kinds: Counter[str] = Counter()
    for stage in breakdown.loading:
        kinds[stage.kind] += stage.seconds  # type: ignore[assignment]
    kind, seconds = kinds.most_common(1)[0]
    top = _costliest(breakdown, kind)
    part = f"{seconds / total:.0%} of the {duration(total)} that a batch takes to load"
    if kind == "reading":
        blocked = f"{breakdown.blocked_share:.0%}"
        return "I/O", f"Reading is {part}, and loading is off the CPU for {blocked} of its time."
    if sample < _CHEAP_SAMPLE and kind != "decoding":
        return "per-sample overhead", (
            f"A sample takes only {duration(sample)}, but each of a batch's "
            f"{breakdown.batch_samples:,.0f} is fetched by Python calls of its own: the cost is "
            "per-sample overhead."
        )
    if kind == "transform":
        alone = f"{top.name} alone is {top.seconds / total:.0%}"
        return "transform", f"Transforms are {part}; {alone}."
    what = {"decoding": "Decoding", "collating": "Collating"}.get(kind)
    if what:
        return kind, f"{what} is {part}."
    return "dataset code", f"The Dataset's own code is {part}, above all {top.name}."


def about_own_code(bottleneck: str, breakdown: Breakdown | None) -> list[Finding]:
    """Advice on what only a change to the Dataset can cure. No trial has measured it."""
    kind, fix = _FIXES.get(bottleneck, (None, ""))
    if breakdown is None or kind is None:
        return []
    top = _costliest(breakdown, kind)
    each = duration(top.seconds / breakdown.batch_samples)
    text = f"{top.name} takes {each} a sample, {top.seconds / breakdown.seconds:.0%} of loading. "
    return [Finding("costly-stage", text + fix, top.place)]


_FIXES = {
    "transform": (
        "transform",
        "Make it cheaper, run it on a smaller sample, or apply it to whole batches on the device.",
    ),
    "dataset code": ("dataset", "If it is not random, stoker.cached keeps its results."),
    "collating": ("collating", "Fill one array in place of joining many small ones."),
}


def _costliest(breakdown: Breakdown, kind: str) -> Stage:
    return max((s for s in breakdown.stages if s.kind == kind), key=lambda stage: stage.seconds)

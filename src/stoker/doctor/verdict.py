"""Names the bottleneck, and says it in plain words."""

from collections import Counter

from stoker.doctor.measurements import Breakdown, Finding, Loop, Stage
from stoker.memory.limits import cores
from stoker.units import duration

# Below this share of waiting, even a loader that cost nothing would gain little.
MODEL_BOUND = 0.1
# A sample this cheap is mostly Python's calls and small allocations, whichever stage makes them.
_CHEAP_SAMPLE = 150e-6
_SLOWED = 0.75


def loading_matters(loop: Loop) -> bool:
    return loop.wait_share >= MODEL_BOUND or _workers_slow_the_step(loop)


def _workers_slow_the_step(loop: Loop) -> bool:
    """Then loading costs time although the loop hardly waits."""
    workers = loop.num_workers if isinstance(loop.num_workers, int) else cores()
    is_crowded = workers > 0 and workers + loop.step_cores > cores() + 0.5
    return is_crowded and loop.sprint_step_seconds < _SLOWED * loop.step_seconds


def judge(loop: Loop, breakdown: Breakdown | None) -> tuple[str, str]:
    """The bottleneck's name, and the verdict."""
    subject = f"{loop.role} loop" if loop.role else "loop"
    waits = f"{subject} waits for data {loop.wait_share:.0%} of the time"
    if not loading_matters(loop):
        return "model", (
            f"The model is the bottleneck: a step takes {duration(loop.step_seconds)}, and the "
            f"{waits}. No loader will make it much faster."
        )
    if _workers_slow_the_step(loop):
        waits += (
            f", and the workers take cores from the model: a step takes "
            f"{duration(loop.step_seconds)} beside them, and {duration(loop.sprint_step_seconds)} "
            "without"
        )
    name, cause = _cause(loop, breakdown)
    return name, f"The {waits}. {cause}"


def _cause(loop: Loop, breakdown: Breakdown | None) -> tuple[str, str]:
    lost = loop.wait_share * loop.epoch_seconds
    if _workers_slow_the_step(loop):
        lost += loop.span * (loop.step_seconds - loop.sprint_step_seconds)
    if loop.turnover_seconds > lost / 2:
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
            "from a worker: sending it between processes costs more than loading it."
        )
    kinds: Counter[str] = Counter()
    for stage in breakdown.loading:
        kinds[stage.kind] += stage.seconds  # type: ignore[assignment]
    kind, seconds = kinds.most_common(1)[0]
    top = _costliest(breakdown, kind)
    part = f"{seconds / total:.0%} of the {duration(total)} that a batch takes to load"
    if kind == "reading":
        blocked = f"{breakdown.blocked_share:.0%}"
        return "I/O", (
            f"Reading is {part}. Loading spends {blocked} of its time waiting, as for a disk or "
            "the network."
        )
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


def about_cores(loop: Loop) -> list[Finding]:
    if not _workers_slow_the_step(loop) or loop.step_cores <= 1.25:
        return []
    text = (
        "The model's threads and the workers want more cores than there are. Give the model fewer "
        "threads, as with OMP_NUM_THREADS or torch.set_num_threads, and run the doctor again."
    )
    return [Finding("crowded-cores", text, None)]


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
        "Make it cheaper, crop or resize before it, or apply it to whole batches on the GPU.",
    ),
    "dataset code": (
        "dataset",
        "If it draws no random numbers, decorate it with @stoker.cached to compute it once.",
    ),
    "collating": ("collating", "Fill one array in place of joining many small ones."),
}


def _costliest(breakdown: Breakdown, kind: str) -> Stage:
    return max((s for s in breakdown.stages if s.kind == kind), key=lambda stage: stage.seconds)

"""The phrases that the terminal's summary and the page share."""

from collections.abc import Mapping
from typing import Any

from stoker.doctor.measurements import Advice, Breakdown, Diagnosis, Finding, Loop, Trial
from stoker.doctor.source_lines import SourceLine
from stoker.units import duration, spell_bytes

_STARTS_SHOWN = 6
# With this share of the cores taken by other programs, times are off by more than advice gains.
_BUSY = 0.2
# Findings that make a run wrong, which matters more than its speed.
_MISTAKES = ("stream-duplicated", "same-shuffle")


def keywords(values: Mapping[str, Any]) -> str:
    return ", ".join(f"{name}={value!r}" for name, value in values.items()).replace("'", '"')


def setting(library: str, arguments: Mapping[str, Any]) -> str:
    name = "Stoker" if library == "stoker" else "torch's loader"
    return f"{name} with {keywords(arguments) or 'the same arguments'}"


def trial_name(profile: Diagnosis, trial: Trial) -> str:
    is_unchanged = trial.library == profile.loop.library and not trial.arguments
    return "Your loader, unchanged" if is_unchanged else setting(trial.library, trial.arguments)


def loader_name(loop: Loop) -> str:
    name = f"{'Stoker' if loop.library == 'stoker' else 'torch'}'s DataLoader"
    if loop.loader_class not in ("DataLoader", "_InnerLoader"):
        name = f"{loop.loader_class} (a subclass of {name})"
    inside = f" inside {loop.wrapper}" if loop.wrapper else ""
    size = f", batch_size={loop.batch_size}" if loop.batch_size else ""
    where = f", at {loop.place}" if loop.place else ""
    return f"{name}{inside}, over {loop.dataset}{size}, num_workers={loop.num_workers}{where}"


def line_to_edit(advice: Advice) -> SourceLine | None:
    """None where only the command changes."""
    return advice.place if advice.place and advice.place.short in advice.text else None


def busy_warning(profile: Diagnosis) -> str | None:
    if (profile.busy_share or 0) < _BUSY:
        return None
    return (
        f"The machine was busy: other programs took {profile.busy_share:.0%} of the cores during "
        "the measurements. All times are longer than on a quiet machine, and workers gain less."
    )


def next_step(profile: Diagnosis) -> str:
    """The one thing to do now."""
    mistakes = [each for each in profile.findings if each.code in _MISTAKES]
    if mistakes:
        return f"Fix this first. {_with_place(mistakes[0])}"
    step = _for_speed(profile)
    if busy_warning(profile):
        return f"{step} The machine was busy, so measure again when it is quiet."
    return step


def _for_speed(profile: Diagnosis) -> str:
    if profile.advice:
        best, now = profile.advice[0], duration(profile.loop.epoch_seconds)
        later = duration(best.trial.epoch_seconds)
        return (
            f"{best.text} Epochs after the first should then take about {later}, down from {now}."
        )
    costly = [each for each in profile.findings if each.code != "unshuffled"]
    if profile.bottleneck == "model":
        others = [each for each in costly if each.code in ("costly-wrapper", "data-parallel")]
        if others:
            return _with_place(others[0])
        return "Leave the loader alone. To see where the step's time goes, use torch.profiler."
    if not profile.trials:
        return (
            "No other setting was tried. Run the doctor again with --trial-seconds (in code, "
            "trial_seconds) above 0, after fixing anything that the notes name."
        )
    tried = "No other setting was clearly faster."
    if len(profile.trials) == 1:
        tried = "No other setting could be tried."
    if costly:
        return f"{tried} {_with_place(costly[-1])}"
    return f"{tried} {_WITHOUT_ADVICE.get(profile.bottleneck, _WITHOUT_ADVICE['loading'])}"


_WITHOUT_ADVICE = {
    "I/O": "Copy the data to a faster disk, or pack small files into larger ones.",
    "decoding": "Store the data at the size that the model uses, or train with more cores.",
    "epoch start": "Do less when a worker starts, or make the epochs longer.",
    "hand-over": "Return fewer and smaller arrays, such as uint8 images, and convert them later.",
    "per-sample overhead": "Give the Dataset a __getitems__ that loads a whole batch at once.",
    "loading": "Do less work for each sample, or train with more cores.",
}


def _with_place(finding: Finding) -> str:
    return finding.text + (f" See {finding.place}." if finding.place else "")


def prediction(advice: Advice) -> str:
    later, first = advice.trial.epoch_seconds, advice.trial.first_epoch_seconds
    slow_start = f" (the first in {duration(first)})" if first > 1.25 * later else ""
    return f"{advice.gain:.1f}x as fast: an epoch in {duration(later)}{slow_start}"


def cpu_against_io(breakdown: Breakdown) -> str:
    blocked = breakdown.blocked_share
    return (
        f"{duration(breakdown.seconds)} a batch on one thread: {1 - blocked:.0%} on the CPU, "
        f"{blocked:.0%} waiting for I/O"
    )


def slowest_title(breakdown: Breakdown) -> str:
    usual = duration(breakdown.median_sample_seconds)
    # A Dataset with `__getitems__` is given a whole list of indices.
    if all(each.index.startswith("[") for each in breakdown.slowest):
        return f"Slowest batches, which the Dataset loads whole (the median takes {usual})"
    return f"Slowest of {breakdown.samples:,} samples (the median takes {usual})"


def sweep_title(profile: Diagnosis) -> str:
    latency = profile.sweep_latency_seconds
    return f"Sweep, with {duration(latency)} added to each sample" if latency else "Sweep"


def facts(profile: Diagnosis) -> list[tuple[str, str]]:
    loop, memory, breakdown = profile.loop, profile.memory, profile.breakdown
    starts = [duration(seconds) for seconds in loop.first_waits[:_STARTS_SHOWN]]
    more = ", ..." if len(loop.first_waits) > _STARTS_SHOWN else ""
    used = [f"{spell_bytes(memory.process_bytes)} in this process"]
    if memory.worker_bytes:
        used.append(f"{spell_bytes(memory.worker_bytes)} more in workers")
    if breakdown and breakdown.batch_bytes:
        used.append(f"{spell_bytes(breakdown.batch_bytes)} a batch")
    epoch = f"{duration(loop.epoch_seconds)} for {loop.span:,} batches"
    epoch += ", without validation" if loop.role == "training" else ""
    wrapped = f" ({duration(loop.wrapper_seconds)} of it in {loop.wrapper})"
    wait, step = duration(loop.wait_seconds), duration(loop.step_seconds)
    rows = [
        (_title(loop, "Loader"), loader_name(loop)),
        ("Epoch", f"{epoch}; {loop.batches:,} batches were watched"),
        (
            "Each batch",
            f"{wait} waiting, {step} in the step"
            + wrapped * (loop.wrapper_seconds > loop.step_seconds / 100),
        ),
        (
            "First batch",
            f"comes after {', '.join(starts)}{more}" + " in the epochs watched" * (len(starts) > 1),
        ),
        *([("Loading", cpu_against_io(breakdown))] if breakdown else []),
        ("Memory", f"{', '.join(used)}; {spell_bytes(memory.available_bytes)} available"),
    ]
    if device := profile.gpu:
        busy = device.busy_share
        load = "install nvidia-ml-py for its load" if busy is None else f"{busy:.0%} busy"
        peak = f"{spell_bytes(device.peak_bytes)} of {spell_bytes(device.total_bytes)} at the peak"
        # Some allocators keep no count.
        rows.append(("GPU", f"{device.name}: {load}" + f"; {peak}" * bool(device.peak_bytes)))
    for other in profile.other_loops:
        pace = f"waits {other.wait_share:.0%} of an epoch of {duration(other.epoch_seconds)}"
        rows.append((_title(other, "Another loader"), f"{loader_name(other)}: {pace}"))
    return rows


def _title(loop: Loop, otherwise: str) -> str:
    return f"{loop.role.capitalize()} loader" if loop.role else otherwise

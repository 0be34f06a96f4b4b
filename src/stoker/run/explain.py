"""Puts together what `explain()` says."""

from dataclasses import replace

from torch.utils.data import default_collate, default_convert

from stoker.adapters.selftest import failures
from stoker.cache.cache import CacheClient
from stoker.compiler.collation.choice import PADDING, REGROUPING, kind_of_collation
from stoker.compiler.recorded.report import Recording
from stoker.compiler.steps import CACHED, COMPILED, FUSED, Explanation, Step
from stoker.kernels.native import all_ready
from stoker.plan.plain import Workload
from stoker.plan.plan import Plan
from stoker.run.options import Options
from stoker.run.placement import Placement, place
from stoker.run.resources import LoaderResources
from stoker.run.stats import Stats
from stoker.units import spell_bytes

_PER_BATCH = "as it is, per batch"


def explain(
    resources: LoaderResources, work: Workload, options: Options, stock_sampler: bool, stats: Stats
) -> Explanation:
    plan = resources.plan(work)
    resources.keep_plan(plan)
    placement = place(plan, options, resources.tuner, quiet=True)
    if placement.drafts:
        options = options.for_drafts()
    if resources.device_cache.resident:
        placement = Placement(0, "the data is kept on the device, and batches are made there")
    workers, reason = placement.workers or 0, placement.reason
    if placement.workers is None:
        workers = (resources.tuned and resources.tuned.workers) or 0
        reason = (resources.tuned and resources.tuned.reason) or resources.tuner.reason(workers)
    on_ray, choice = bool(options.ray and workers), plan.choice
    recording = resources.spot_check.recording
    on_threads = bool(options.threads and workers and not placement.drafts)
    if options.stream:
        why = "a stream has no indices to plan for"
        steps = [Step(f"iter({type(work.dataset).__name__})", "opaque", "as it is", why)]
    else:
        steps = _dataset_steps(plan, recording, on_threads)
    has_run = resources.stats.batches > 0 and not resources.device_cache.resident
    if unkept := _why_nothing_is_cached(work.cache_client, has_run, on_ray):
        steps = [replace(s, how="every epoch", why=unkept) if s.how == CACHED else s for s in steps]
    steps.append(_collate_step(plan))
    if options.batch_transform:
        steps.append(Step("batch_transform", "opaque", _PER_BATCH))

    notes = [] if options.stream or on_threads else _recording_notes(plan, recording, stats)
    hows = {step.how for step in steps}
    if (COMPILED in hows and not choice.ready) or (hows & {FUSED, CACHED} and not all_ready()):
        notes.append(
            "Stoker is compiling its fast code in the background, once for this machine. Until "
            "then, batches come from dataset[i], called one sample at a time."
        )
    if choice.compiled and (count := resources.spot_check.fallbacks):
        notes.append(
            f"{count:,} of the batches so far could not be compiled, and came from dataset[i], "
            "called one sample at a time."
        )
    if resources.device_cache.note:
        notes.append(resources.device_cache.note)
    if choice.writer and choice.writer.tables and not resources.device_cache.resident:
        notes.append("Images are copied to the device as uint8, and converted there.")
    if work.cache_client and (CACHED in hows or work.cache_client.hits + work.cache_client.misses):
        notes.append(
            f"Each node has its own {work.cache_client.cache}."
            if on_ray
            else str(work.cache_client)
        )
    if options.timeout and not workers and choice.unknown:
        notes.append("timeout has no effect without workers. Give num_workers a number above 0.")
    if not (stock_sampler or options.stream) and (
        options.overlap or placement.workers is None or (on_ray and options.auto)
    ):
        notes.append(
            'Stoker does not know this sampler, so num_workers="auto" and overlap_epochs do not '
            "ask it for indices early. To load ahead, give num_workers a number."
        )
    notes += [f"{each}, so Stoker does without it, which may be slower." for each in failures()]
    executor = "calling thread" if not workers else "threads" if options.threads else "processes"
    return Explanation(
        tuple(steps), workers, "actors" if on_ray else executor, reason, tuple(notes)
    )


def _dataset_steps(plan: Plan, recording: Recording, on_threads: bool) -> list[Step]:
    choice = plan.choice
    steps = choice.root.steps(choice.why or choice.build_failure)
    if choice.compiled or on_threads or choice.veto:
        return steps
    # A whole-batch plan was found, and could not be used.
    dropped = (choice.why or "") if choice.root.schema and not choice.collate_why else ""
    if recording.whole_bytes:
        steps = [Step(f"{type(plan.work.dataset).__name__}[i]", "pure", CACHED, dropped)]
    elif recording.why_not_whole and not dropped:
        steps[0] = replace(steps[0], why=recording.why_not_whole)
    return [*steps, *(each for each in recording.steps.values() if each not in steps)]


def _recording_notes(plan: Plan, recording: Recording, stats: Stats) -> list[str]:
    choice = plan.choice
    if choice.compiled or choice.veto or not (choice.traits.unknown or choice.traits.expensive):
        return []
    if not recording.has_run:
        return ["Load a batch and call explain() again to see what is cached or compiled."]
    notes = []
    if recording.whole_bytes:
        size = spell_bytes(recording.whole_bytes)
        notes.append(f"Finished samples are cached, at about {size} each.")
    if stats.cache_hits + stats.cache_misses:
        hits, misses = stats.cache_hits, stats.cache_misses
        notes.append(f"In this epoch, the cache had {hits:,} hits and {misses:,} misses.")
    if "no record of" in recording.why_not_whole and not recording.whole_bytes:
        notes.append(
            "A call that Stoker does not know might be random, so its result is not cached. If it "
            "always gives the same result, move it into a function decorated with @stoker.cached, "
            "or call it once in __init__."
        )
    return notes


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
    kind = kind_of_collation(collate_fn, plan.work.batched)
    if kind == PADDING and not choice.veto:
        return Step(name, "pure", "padded from packed numbers", "")
    is_pure = kind == REGROUPING or collate_fn in (default_collate, default_convert)
    return Step(name, "pure" if is_pure else "opaque", _PER_BATCH)

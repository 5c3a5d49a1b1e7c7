"""The steps after training: the last variants, precise measurements, and confidence intervals."""

import statistics

from ..analysis.baselines import BASELINE_ROWS
from ..config.constraints import FINALIZATION_OVERRUN
from .assessment import assess_models, list_scored_splits, select_reported
from .context import StudyContext
from .variants import measure_variants

# Constants of the time estimate.
TYPICAL_CONTENDER_COUNT, TYPICAL_GFLOPS = 6, 0.2
MAX_BUDGET_FRACTION = 0.2
VARIANT_SECONDS = 3.0  # to export, quantize and measure one, without scoring it
SCORING_OVERHEAD_MS, SCORING_MS_PER_GFLOP = 4.0, 15  # per image


def estimate_finalization_seconds(context: StudyContext) -> float:
    """Return the time to reserve for `finalize_study`, allowing for a front that still grows."""
    contenders = context.profiler.list_contenders()
    size_count = max(len(context.storage.plan.space.input_sizes), 1)
    typical_count = min(TYPICAL_CONTENDER_COUNT, context.budget.trials) + size_count - 1
    model_count = max(len(contenders), typical_count)
    seconds = _estimate_reporting_seconds(context, model_count)
    if context.profiler.runs_onnx:  # the end-to-end measurements
        seconds += model_count * context.profiler.precise_seconds
    # Each worker's last trial ends at the deadline, before its variants are built.
    seconds += size_count * (VARIANT_SECONDS + _estimate_scoring_seconds(context, TYPICAL_GFLOPS))
    return min(seconds, MAX_BUDGET_FRACTION * context.budget.seconds)


def _estimate_reporting_seconds(context: StudyContext, model_count: float) -> float:
    """Return the time to measure `model_count` models precisely, and to assess them."""
    profiler = context.profiler
    gflops = statistics.mean(
        [r.gflops or 0 for r in profiler.list_contenders()] or [TYPICAL_GFLOPS]
    )
    job_seconds = sum(
        _estimate_scoring_seconds(context, gflops, s) for s in list_scored_splits(context.dataset)
    )
    seconds = (len(BASELINE_ROWS) + model_count) * profiler.precise_seconds
    return seconds + model_count * job_seconds / context.executor.worker_count


def finalize_study(context: StudyContext) -> None:
    """Build, measure and assess the models on the front, skipping what is already stored.

    If the study stops for time, further variants and end-to-end measurements are left out when
    they would overrun its budget.
    """
    profiler, storage, observer = context.profiler, context.storage, context.observer
    policy = storage.plan.policy

    def check_time(seconds: float, step: str) -> bool:
        seconds_left = context.budget.get_remaining_seconds(FINALIZATION_OVERRUN)
        if is_too_slow := policy.stops_for_time and seconds > seconds_left:
            observer.say(f"No time is left for {step}. Resume with a larger --time to add them.")
        return not is_too_slow

    def has_time_for_variants() -> bool:
        contender_count = len(profiler.list_contenders())
        seconds = _estimate_reporting_seconds(context, contender_count + 1)
        return not contender_count or check_time(seconds, "further variants")

    measure_variants(profiler, lambda: context.data, observer, has_time_for_variants)
    profiler.repeat_disturbed(observer)
    profiler.measure_precise(observer)
    reported = select_reported(profiler.load_results())
    assess_models(storage, context.dataset, context.executor, reported, observer)

    pending = [r for r in reported if r.end_to_end_mj is None and profiler.runs_onnx]
    if pending and check_time(len(pending) * profiler.precise_seconds, "end-to-end measurements"):
        profiler.measure_end_to_end(pending, context.dataset, observer)


def _estimate_scoring_seconds(context: StudyContext, gflops: float, split: str = "val") -> float:
    image_ms = SCORING_OVERHEAD_MS + gflops * SCORING_MS_PER_GFLOP
    return len(context.dataset.splits[split]) * image_ms / 1e3

"""Builds and measures the variants that a study still lacks, outside the coordinator's loop."""

from collections.abc import Callable
from contextlib import closing
from itertools import chain, islice

from ...pipelines.data.image_cache import CachedDataset
from ...pipelines.models.deployment import AS_TRAINED
from ...pipelines.utils.filesystem import is_disk_full_error
from ..executors import JobError
from ..scheduling.scheduler import FixedScheduler
from ..scheduling.trial_state import VariantEstimate, VariantResult, VariantTask
from .callbacks import Observer
from .profiling_queue import ProfilingQueue
from .resume import restore_trials
from .study_profiler import StudyProfiler


def build_variant_result(task: VariantTask, outcome: object) -> VariantResult:
    """Return the scheduler's result for the `outcome` of `task`, from a `ProfilingQueue`.

    An error that the variant did not cause, such as a full disk, is raised.
    """
    if isinstance(outcome, VariantEstimate):
        return VariantResult(task.index, task.deployment, outcome)
    assert isinstance(outcome, BaseException)
    if not isinstance(outcome, JobError) or is_disk_full_error(outcome):
        raise outcome
    return VariantResult(task.index, task.deployment)


def measure_variants(
    profiler: StudyProfiler,
    get_data: Callable[[], CachedDataset | None],
    observer: Observer,
    has_time: Callable[[], bool] = lambda: True,
) -> None:
    """Build, score and measure each variant that may be on the Pareto front of a target.

    Args:
        profiler: Supplies the study, the workers and the target.
        get_data: Returns the study's dataset. Without one, only fp32 ONNX variants are built.
        observer: Is told of each variant that fails.
        has_time: Called before each batch of variants. False ends the work.
    """
    scheduler, trials = FixedScheduler(restore_trials(profiler)), profiler.storage.read_trials()
    batch_size = profiler.executor.worker_count
    storage, as_trained = profiler.storage, profiler.deploy(AS_TRAINED)
    complete = (trial.index for trial in scheduler.trials if trial.final_score is not None)
    conversions = [
        VariantTask(i, AS_TRAINED) for i in complete if not storage.find_final_score(i, as_trained)
    ]
    tasks = iter(conversions)
    while (
        batch := list(islice(chain(tasks, iter(scheduler.suggest_variant, None)), batch_size))
    ) and has_time():
        with closing(queue := ProfilingQueue(profiler, data := get_data())):
            for task in batch:
                if data or storage.find_final_score(task.index, profiler.deploy(task.deployment)):
                    queue.submit_variant(task, trials[task.index])
                else:
                    scheduler.on_result(VariantResult(task.index, task.deployment))
            for task, outcome in queue.drain():
                assert isinstance(task, VariantTask)
                scheduler.on_result(build_variant_result(task, outcome))
                if isinstance(outcome, JobError):
                    name = f"{task.index}{profiler.deploy(task.deployment).suffix}"
                    observer.say(f"The variant {name} could not be built: {outcome}")

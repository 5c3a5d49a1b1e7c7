"""The entry point of a search."""

from contextlib import closing
from functools import partial

from msgspec.structs import replace

from ..blocks.overrides import apply_overrides
from ..blocks.plugins import load_plugins
from ..pipelines.energy import TargetSettings
from .analysis.baselines import get_baseline_candidates
from .analysis.results import Result, load_results, select_nondominated
from .config.search_space import Axes
from .config.settings import StudySettings
from .engine.callbacks import Observer
from .engine.context import StudyContext, StudySpec, open_study
from .engine.coordinator import Coordinator
from .engine.finalization import finalize_study
from .engine.lineage import check_backbone, resolve_parent
from .engine.planner import LIMITED_SIZE_FRACTIONS, SIZE_FRACTIONS, TARGET_TRIAL_COUNT, plan_search
from .engine.preflight import resolve_search_space
from .engine.profiling_queue import ProfilingQueue
from .engine.study_log import LoggingObserver
from .reporting.callback import ReportCallback
from .scheduling.trial_state import CostEstimate, ProfileTask, ScheduledTrial
from .tracking.callback import MlflowCallback

DEMO_AXES: dict[str, Axes] = {"wide": {"image_size": (64, 96, 128)}}
DEMO_TRIAL_COUNT = 16  # the demo shows a search, so more trials matter more than accuracy
MAX_BASELINE_FRACTION = 0.06  # of the time or of the trial count, for training one baseline


def run_study(settings: StudySettings, observer: Observer | None = None) -> list[Result]:
    """Search for the highest accuracy at the lowest energy. A study of the same name is resumed.

    Args:
        settings: The dataset, space, budget and limits. Without `data`, a synthetic demo runs.
        observer: Receives messages and progress.

    Returns:
        The Pareto front.

    Raises:
        InputError: The settings are invalid or differ from the stored study, the time is too
            short, no candidate is within the limits, or the trials keep failing.
    """
    load_plugins(settings.config.plugins)
    parent = resolve_parent(settings)
    if settings.is_synthetic:
        axes = DEMO_AXES.get(settings.space, {}) | settings.config.space
        config = replace(settings.config, space=axes)
        settings = replace(
            settings, from_scratch=not parent, config=config
        )  # so that it runs offline
    space, fractions = resolve_search_space(settings, parent and parent.training.candidate), (1.0,)
    if parent:
        for key in "backbone", "pretrained", "width", "depth":
            for value in space.axes[key]:
                check_backbone(parent, apply_overrides(parent.training.candidate, {key: value}))
    if space.varies_size:
        fractions = LIMITED_SIZE_FRACTIONS if settings.limits.needs_measurement else SIZE_FRACTIONS
    trial_count = DEMO_TRIAL_COUNT if settings.is_synthetic else TARGET_TRIAL_COUNT
    spec = StudySpec(
        kind="study",
        name=f"study-{{data}}-{settings.space}",
        space=space,
        resume_keys={"space": settings.space},
        target=settings.target or TargetSettings(),
        seconds=settings.seconds or (None if settings.trials else settings.default_seconds),
        trials=settings.trials,
        plan_space=partial(
            plan_search, space, size_fractions=fractions, target_trial_count=trial_count
        ),
        has_flip="flip" in space.axes,
        parent=parent,
    )
    observer = LoggingObserver(observer or Observer())
    callbacks = [ReportCallback(observer), MlflowCallback(observer)]  # MLflow uploads the report
    with open_study(settings, spec, observer, callbacks) as context:
        _add_baseline_trials(context)
        Coordinator(context).run_trials()
        finalize_study(context)
    return select_nondominated(load_results(context.storage))


def _add_baseline_trials(context: StudyContext) -> None:
    """Add the baselines that are cheap to train as fixed trials. Finalization measures them all."""
    storage, budget = context.storage, context.budget
    taken = {trial.candidate for trial in storage.read_trials()}
    rows = [row for row in get_baseline_candidates(storage.plan).items() if row[1] not in taken]
    seconds = MAX_BASELINE_FRACTION * budget.seconds * context.executor.worker_count
    seconds = min(seconds, budget.get_remaining_seconds() / 2)
    min_trial_count = max(1 / MAX_BASELINE_FRACTION, len(taken) + len(rows))
    if budget.trials < min_trial_count or seconds <= 0:
        return
    with closing(ProfilingQueue(context.profiler, context.data)) as queue:
        for index, (_, candidate) in enumerate(rows):
            queue.submit(ProfileTask(index, candidate), seconds)
        costs = {task.index: cost for task, cost in queue.drain() if isinstance(cost, CostEstimate)}
    for index, (name, candidate) in enumerate(rows):
        if ScheduledTrial(candidate, {}, cost=costs.get(index)).can_finish_in(seconds):
            storage.add_trial(candidate, {}, name)

"""Opens a study: loads its dataset, plans or resumes it, and starts its workers and target."""

import math
import re
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from typing import NamedTuple

from msgspec.structs import replace

from ...blocks.backbones import BACKBONES
from ...blocks.backbones.timm_models import fetch_weights
from ...blocks.config import Candidate
from ...blocks.errors import InputError
from ...blocks.overrides import apply_overrides
from ...blocks.presets import PRESETS
from ...pipelines.data.dataset import Dataset
from ...pipelines.data.frame_spec import derive_frame_spec, override_frame_size
from ...pipelines.data.image_cache import CachedDataset, compute_typical_aspect
from ...pipelines.data.loader import get_dataset_name
from ...pipelines.data.membership import MEMBERSHIP_FILE, compute_membership
from ...pipelines.energy import Target, TargetSettings, open_target
from ...pipelines.evaluation.operating_points import check_min_recall
from ...pipelines.models.device import select_device
from ...pipelines.profiling.measurement import GraphSpec
from ...pipelines.profiling.profiler import list_usable_runtimes, select_runtime
from ...pipelines.training.schedule import get_image_size_range
from ...pipelines.utils.filesystem import open_scratch_directory
from ...pipelines.utils.formatting import pluralize
from ...pipelines.utils.serialization import write_record
from ..analysis.descriptions import describe_frame, describe_meter, describe_target
from ..config.constraints import Budget, format_duration
from ..config.search_space import SearchSpace
from ..config.settings import StudySettings
from ..executors import Executor, open_executor
from ..scheduling.config import get_planned_config
from ..storage.schema import Plan, StudyKind
from ..storage.study_metadata import record_study_metadata
from ..storage.study_storage import StudyStorage
from . import preflight
from .baselines import add_baselines
from .callbacks import Observer, StudyCallback
from .lineage import (
    Parent,
    describe_inheritance,
    load_labeled_data,
    prepare_training_data,
    reload_training_data,
)
from .planner import cache_study_images
from .study_log import LoggingObserver, open_study_log
from .study_profiler import StudyProfiler


class StudyContext(NamedTuple):
    """The resources of one run of a study, which are valid inside `open_study`."""

    storage: StudyStorage
    dataset: Dataset
    data: CachedDataset  # the dataset, decoded at the planned image sizes
    target: TargetSettings
    executor: Executor
    profiler: StudyProfiler
    budget: Budget
    observer: Observer
    callbacks: Sequence[StudyCallback] = ()
    parent: Parent | None = None


class StudySpec(NamedTuple):
    """What an entry point asks of `open_study`, besides the user's settings."""

    kind: StudyKind
    name: str  # the default name, in which {data} stands for the dataset's name
    space: SearchSpace
    resume_keys: dict[str, object]  # must match on resuming, like the data, seed and target
    target: TargetSettings
    seconds: float | None
    trials: int | None
    plan_space: Callable[[Dataset, Budget, Executor], SearchSpace]  # sets epochs and image sizes
    exclusive_device: bool = False  # each trial gets a whole device
    has_flip: bool = False  # the user set `flip`, so the plan does not choose it
    parent: Parent | None = None  # from --init


@contextmanager
def open_study(
    settings: StudySettings, spec: StudySpec, observer: Observer, callbacks: Sequence[StudyCallback]
) -> Iterator[StudyContext]:
    """Create or resume a study, and hold its lock, log, workers and target during the block.

    Args:
        settings: The user's settings.
        spec: The kind of study, its space and its budget.
        observer: Receives the dataset's summary and the plan.
        callbacks: Their `on_finish` is called on exit, also after an `InputError` in the block.

    Raises:
        InputError: The settings are invalid or differ from the stored plan, the time is too short,
            or another process is running the study.
    """
    started_at, observer = time.monotonic(), LoggingObserver(observer)
    paths = settings.data.paths if settings.data else [*map(str, settings.unlabeled)]
    paths = paths or preflight.resolve_data(None).paths
    data_name = "-".join(re.findall(r"\w+", get_dataset_name(paths)[:60])) or "data"
    storage = StudyStorage(settings.root, settings.name or spec.name.replace("{data}", data_name))
    prepared = labeled = None
    if storage.has_started_training:
        plan = storage.plan
        prepared = reload_training_data(
            settings, spec.parent, storage.directory, plan.preprocessing, plan.lineage
        )
    else:
        labeled = load_labeled_data(settings)

    with ExitStack() as stack:
        target = stack.enter_context(open_target(spec.target))
        precision = preflight.resolve_precision(settings.precision, target.info)
        stack.enter_context(storage.acquire_lock())  # rejects a foreign directory, so it is first
        stack.enter_context(open_study_log(storage.directory))
        source, dataset, lineage = prepared or prepare_training_data(
            settings, spec.parent, labeled, storage.directory, spec.seconds or math.inf, observer
        )
        preflight.report_dataset(dataset, settings.is_synthetic, observer)
        check_min_recall(settings.min_recall or {}, dataset.classes)
        scratch = stack.enter_context(open_scratch_directory(storage.directory))
        same_data = storage.exists and storage.plan.resume_keys.get("data") == dataset.fingerprint
        frame = (same_data and storage.frame) or derive_frame_spec(dataset)
        frame = override_frame_size(frame, settings.frame_size) or frame
        storage.drop_plan_if_unused()
        budget = Budget(spec.seconds, spec.trials, started_at - storage.elapsed_seconds)
        _select_target_setup(storage, target, dataset, observer)
        resume_keys = spec.resume_keys | preflight.build_resume_keys(
            spec.kind, dataset.classes, dataset.fingerprint, settings.seed, target.info, precision
        )
        config_file = settings.config.file if settings.config.plugins else None
        if storage.exists:
            preflight.check_resumable(storage, resume_keys, spec.space)
            storage.update_source_paths(source, config_file)
        storage.limits = storage.limits.apply_overrides(settings.limits)
        if (min_recall := settings.min_recall) is not None:
            storage.min_recall = min_recall and storage.min_recall | min_recall
        add_baselines(storage, settings, dataset, target.info, observer)

        executor = stack.enter_context(_open_executor(settings, spec))
        executor.write_traceback = storage.write_traceback
        if not spec.parent:
            _fetch_pretrained_weights(spec.space, executor)
        if not storage.exists:
            observer.say("Decoding the images and timing a few training steps to plan the study.")
            flip, flip_note = (None, None) if spec.has_flip else preflight.choose_flip(dataset)
            space = spec.plan_space(dataset, budget, executor)
            write_record(storage.directory / MEMBERSHIP_FILE, compute_membership(dataset))
            plan = Plan(
                kind=spec.kind,
                created_at=time.time(),
                resume_keys=resume_keys,
                requested_axes=spec.space.axes,
                data=source,
                synthetic=settings.is_synthetic,
                classes=dataset.classes,
                aspect=compute_typical_aspect(dataset),
                space=space
                if flip is None
                else replace(space, axes=space.axes | {"flip": (flip,)}),
                seed=settings.seed,
                target=target.info,
                config=config_file,
                preprocessing=dataset.preprocessing,
                flip_note=flip_note,
                precision=precision,
                lineage=lineage,
            )
            storage.write_plan(plan)
        observer.study_opened(storage.name)
        storage.frame = frame
        for line in _format_plan(storage, budget, executor.describe(), target.advice):
            observer.say(line)
        if parent := spec.parent:
            start = apply_overrides(Candidate(), storage.plan.space.get_starting_points()[0])
            observer.say(describe_inheritance(parent, start, dataset.classes))
        observer.say(target.frame_warning or describe_frame(frame.size_label))

        profiler = StudyProfiler(storage, target, executor, scratch, callbacks=callbacks)
        data = cache_study_images(dataset, storage.plan.space)
        with suppress(OSError, InputError):  # the metadata is optional in the report
            record_study_metadata(storage, dataset, executor.describe())
        input_error = None
        try:
            profiler.update_trial_costs(observer)
            yield StudyContext(
                storage,
                dataset,
                data,
                spec.target,
                executor,
                profiler,
                budget,
                observer,
                callbacks,
                spec.parent,
            )
        except InputError as error:
            input_error = error  # the callbacks must still get the trials that led to it
        finally:
            with suppress(OSError):  # a full disk must not mask the error that ended the run
                storage.elapsed_seconds = budget.elapsed_seconds
        if storage.read_trials():
            for callback in callbacks:
                callback.on_finish(storage)
        if input_error:
            raise input_error


def _select_target_setup(
    storage: StudyStorage, target: Target, dataset: Dataset, observer: Observer
) -> None:
    """Choose the runtime of `target`, and move a stored study to its present measurement method."""
    if not storage.exists:
        size = get_image_size_range(dataset)[-1] // 2
        architecture = apply_overrides(PRESETS["deep"], {"image_size": size}).architecture
        graph = GraphSpec(architecture, len(dataset.classes), compute_typical_aspect(dataset))
        select_runtime(target, graph, observer.say)
        return
    stored = storage.plan.target
    if stored.runtime and stored.runtime in list_usable_runtimes(target, lambda _: None):
        target.runtime = stored.runtime
    if stored != target.info == replace(stored, revision=target.info.revision):
        observer.say(
            "This target is now measured by another method, so all costs are measured again."
        )
        storage.update_target(target.info)


def _open_executor(settings: StudySettings, spec: StudySpec) -> AbstractContextManager[Executor]:
    # A power log covers one GPU, and its energy would be attributed to trials on the others too.
    has_gpu_log = spec.target.power_log and spec.target.is_local and spec.target.device != "cpu"
    device = settings.device or (select_device(spec.target.device) if has_gpu_log else None)
    arguments = device, settings.workers, spec.trials or math.inf, settings.config.plugins
    return open_executor(*arguments, settings.ray, exclusive_device=spec.exclusive_device)


def _fetch_pretrained_weights(space: SearchSpace, executor: Executor) -> None:
    """Download all weights before any training, so that a network outage cannot stop it later."""
    if True in space.axes.get("pretrained", ()):
        names = [(name,) for name in space.axes.get("backbone", ()) if name not in BACKBONES]
        for job in executor.map(fetch_weights, names):
            job.result()


def _format_plan(storage: StudyStorage, budget: Budget, workers: str, advice: str) -> Iterator[str]:
    plan, epochs, policy = storage.plan, storage.plan.space.epochs, storage.plan.policy
    has_deadline = budget.has_time_limit and policy.stops_for_time
    totals = [format_duration(budget.seconds)] if has_deadline else []
    totals += [pluralize(int(budget.trials), "trial")] if math.isfinite(budget.trials) else []
    schedule = f"{', '.join(map(str, plan.space.image_sizes))} px for {pluralize(epochs, 'epoch')}"
    if policy.prunes and (rungs := get_planned_config(plan.space).get_rungs(epochs)[:-1]):
        noun = "epochs" if len(rungs) > 1 else "epoch"
        schedule += f" with early stopping at {noun} {' and '.join(map(str, rungs))}"
    yield f"Plan of {storage.name}: {' or '.join(totals)}, at {schedule}, {workers}."
    if len(sizes := plan.space.input_sizes) > 1:
        yield f"Each complete trial is also scored at smaller input sizes, down to {sizes[0]} px."
    meter = describe_meter(plan.target.energy_source)
    yield f"Target: {describe_target(plan.target)}. Energy is {meter}. {advice}".strip()
    if plan.flip_note:
        yield plan.flip_note
    if storage.limits:
        yield f"Candidates over {storage.limits} are not trained."
    if scores := storage.read_scores():
        finished = pluralize(len({s.trial for s in scores if s.is_final}), "finished trial")
        yield f"Resuming after {format_duration(storage.elapsed_seconds)}, with {finished}."

"""The entry points for measuring individual models, or a whole study on another target."""

import tempfile
from collections.abc import Sequence
from itertools import product
from pathlib import Path

from msgspec import to_builtins
from msgspec.structs import replace

from ..blocks.config import Candidate
from ..blocks.errors import InputError
from ..blocks.overrides import apply_overrides, parse_choice
from ..blocks.plugins import load_plugins
from ..pipelines.data.dataset import Dataset
from ..pipelines.data.frame_spec import FrameSpec, derive_frame_spec, override_frame_size
from ..pipelines.data.input_shape import SQUARE
from ..pipelines.energy import TargetSettings, open_target
from ..pipelines.export.converters.conversion import ConversionError
from ..pipelines.export.onnx_model import open_cpu_session
from ..pipelines.inference.third_party import inspect_third_party_model
from ..pipelines.models.precision import Precision
from ..pipelines.profiling.measurement import GraphSpec
from ..pipelines.profiling.onnx_complexity import inspect_onnx_complexity
from ..pipelines.profiling.profiler import (
    ModelArtifact,
    build_artifact,
    list_usable_runtimes,
    load_artifact,
    measure_network_and_frame,
)
from ..pipelines.runtimes.registry import Runtime
from ..pipelines.utils.filesystem import open_scratch_directory
from .analysis.battery import add_battery_life, check_battery_settings
from .analysis.results import (
    Result,
    get_measurement_fields,
    load_results,
    load_user_baselines,
    select_nondominated,
)
from .config.settings import Settings
from .engine.assessment import assess_models, select_reported
from .engine.baselines import add_baselines
from .engine.callbacks import Observer
from .engine.planner import cache_study_images
from .engine.preflight import reload_dataset
from .engine.study_profiler import StudyProfiler
from .engine.variants import measure_variants
from .executors import open_executor
from .reporting.callback import ReportCallback
from .storage.model_resolver import (
    DirectoryModel,
    OnnxModel,
    PresetModel,
    TrialModel,
    resolve_model,
)
from .storage.schema import MeasurementKey
from .storage.study_storage import StudyStorage

PAPER_CLASS_COUNT = 6


def measure_models(
    models: Sequence[str | Path],
    settings: Settings | None = None,
    *,
    classes: int | None = None,
    fps: float | None = None,
    battery_wh: float | None = None,
    sleep_watts: float | None = None,
    observer: Observer | None = None,
) -> list[Result]:
    """Take precise, interleaved measurements of the latency and energy of `models`.

    Args:
        models: Presets, trials, trained directories or any ONNX files.
        settings: The target and overrides. A preset's image size defaults to 640 px. The frame
            size defaults to that of the model's dataset, or else to its input size.
        classes: Replaces the number of classes, which is 6 for a preset.
        fps: The frame rate for `Result.power_at_fps_w`.
        battery_wh: The battery's energy, for `Result.battery_days`.
        sleep_watts: The power between frames. The default is the idle power.
        observer: Receives warnings.

    Returns:
        One result for each model and runtime, with costs but no accuracy.

    Raises:
        InputError: A model is unknown, or is an ONNX file while `classes` or overrides are set.
    """
    settings, observer = settings or Settings(), observer or Observer()
    check_battery_settings(fps, battery_wh, sleep_watts)
    if settings.baselines:
        raise InputError(
            "--baseline adds a file to a study. To measure one alone, pass it as MODEL."
        )
    load_plugins(settings.config.plugins)
    target_settings = settings.target or TargetSettings()
    with tempfile.TemporaryDirectory() as scratch, open_target(target_settings) as target:
        runtimes = list_usable_runtimes(target, observer.say) if target_settings.runtime else [None]
        prepared: dict[tuple[int, Runtime | None], tuple[Result, ModelArtifact]] = {}
        for (index, model), runtime in product(enumerate(models), runtimes):
            try:
                result, artifact = _prepare_model(
                    str(model), settings, classes, runtime, Path(scratch), observer
                )
                prepared[index, result.runtime] = result, artifact
                actual = result.runtime or Runtime.ONNX_RUNTIME
                if len(runtimes) == 1 and runtime not in (None, actual):
                    observer.say(f"{model} is a model file, so it runs in {actual}, not {runtime}.")
            except ConversionError as error:
                if len(runtimes) == 1:
                    raise
                observer.say(f"{model} is not measured in {runtime}. {error}")
        costs = measure_network_and_frame([a for _, a in prepared.values()], target, precise=True)
        if target.frame_warning:
            observer.say(target.frame_warning)
    results = [
        replace(result, **get_measurement_fields(*cost, artifact.frame, fps))
        for (result, artifact), cost in zip(prepared.values(), costs, strict=True)
    ]
    return add_battery_life(results, fps, battery_wh, sleep_watts)


def _prepare_model(
    name: str,
    settings: Settings,
    num_classes: int | None,
    runtime: Runtime | None,
    scratch: Path,
    observer: Observer,
) -> tuple[Result, ModelArtifact]:
    """Return the result of the model `name` without its costs, and the artifact to measure.

    `runtime` applies to a preset, a trial and a trained directory. A model file runs in its own.
    """
    # A directory takes precedence over the preset of the same name only if it contains a model.
    model = resolve_model(name, settings.root, allow_preset=not any(Path(name).glob("model.*")))
    if runtime and isinstance(model, TrialModel | DirectoryModel):
        model = replace(model, deployment=replace(model.deployment, runtime=runtime))
    result = Result(model=name, status="measured")
    if isinstance(model, OnnxModel) or model.deployment.precision != Precision.FP32:
        file = OnnxModel(model.path)
        if num_classes or settings.fixed:
            raise InputError(
                f"{name} is a model file, so --image-size, --num-classes and --set do not apply."
            )
        try:
            metadata = file.metadata
        except InputError:  # the target may run a file that this machine cannot
            return replace(result, dtype=None), _prepare_third_party(file.path, settings, observer)
        result = replace(result, config=metadata.candidate.config, dtype=metadata.dtype)
        artifact = load_artifact(file.path, metadata)
        frame, runtime = metadata.frame, metadata.runtime
    else:
        if isinstance(model, PresetModel):
            result, frame = replace(result, row=name), None
            default_classes, aspect = PAPER_CLASS_COUNT, SQUARE
        elif isinstance(model, TrialModel):
            plan = model.study.plan
            default_classes, aspect, frame = len(plan.classes), plan.aspect, None
        else:
            metadata = model.metadata
            default_classes, aspect, frame = len(metadata.classes), metadata.aspect, metadata.frame
        candidate, runtime = (
            apply_overrides(model.candidate, settings.fixed),
            runtime or model.deployment.runtime,
        )
        result = replace(result, config=candidate.config)
        graph = GraphSpec(candidate.architecture, num_classes or default_classes, aspect)
        if model.deployment.input_size and "image_size" in settings.fixed:
            raise InputError(f"{name} names an input size, so --image-size does not apply.")
        artifact = build_artifact(
            graph.resize(model.deployment.input_size), scratch, runtime=runtime
        )
    if isinstance(model, TrialModel):
        artifact = artifact._replace(preprocessing=model.study.plan.preprocessing)
    elif not isinstance(model, PresetModel):
        artifact = artifact._replace(preprocessing=model.metadata.preprocessing)
    if isinstance(model, TrialModel):
        # Use the study's frame even if it is None, so that the costs match those of `front`.
        result, frame = replace(result, trial=model.trial.number), model.study.frame
    elif not frame and artifact.shape:
        frame = FrameSpec(artifact.shape.width, artifact.shape.height)
    result = replace(
        result, input_size=artifact.shape and artifact.shape.image_size, runtime=runtime
    )
    return result, artifact._replace(frame=override_frame_size(frame, settings.frame_size))


def _prepare_third_party(path: Path, settings: Settings, observer: Observer) -> ModelArtifact:
    """Return an artifact with a frame if `path` is a known kind of detector, or else without."""
    frame = override_frame_size(None, settings.frame_size)
    try:
        spec = inspect_third_party_model(
            open_cpu_session(path), path, settings.model_options, needs_names=False
        )
    except InputError as error:
        observer.say(f"{path} has no frame costs, as lpsearch cannot decode its outputs. {error}")
        return ModelArtifact(path)
    params, gflops, _ = inspect_onnx_complexity(path, spec.width, spec.height)
    frame = frame or FrameSpec(spec.width, spec.height)
    return ModelArtifact(path, None, params, gflops, frame=frame, third_party=to_builtins(spec))


def measure_study(
    name: str,
    settings: Settings | None = None,
    observer: Observer | None = None,
    *,
    fps: float | None = None,
    battery_wh: float | None = None,
    sleep_watts: float | None = None,
) -> list[Result]:
    """Measure a study's trials on a target without retraining, and store the measurements.

    Args:
        name: The study.
        settings: The target, frame size and baselines. They add measurements, and the study keeps
            its own target.
        observer: Receives messages and progress.
        fps: The frame rate for `Result.power_at_fps_w`.
        battery_wh: The battery's energy, for `Result.battery_days`.
        sleep_watts: The power between frames. The default is the idle power.

    Returns:
        The results of all trials, with their costs on that target, and then the user's baselines.

    Raises:
        InputError: The study is unknown or locked, or an override is outside its search space.
    """
    settings, observer = settings or Settings(), observer or Observer()
    check_battery_settings(fps, battery_wh, sleep_watts)
    load_plugins(settings.config.plugins)
    study = StudyStorage.find(settings.root, name)
    for key, value in settings.fixed.items():
        if parse_choice(key, value) not in study.plan.space.axes.get(key, ()):
            raise InputError(f"Can't set {key}={value}: {name} is measured as it was trained.")
    failed = {failure.trial for failure in study.read_failures()}
    candidates = [trial.candidate for trial in study.read_trials() if trial.number not in failed]
    with (
        study.acquire_lock(),
        open_target(settings.target or TargetSettings()) as target,
        open_executor("cpu", None, len(candidates), settings.config.plugins) as executor,
        open_scratch_directory(study.directory) as scratch,
    ):
        executor.write_traceback = study.write_traceback
        dataset = None
        try:
            source = settings.data or study.plan.data.relocate_model_labels(study.directory)
            dataset = reload_dataset(source, study.directory, study.plan.preprocessing)
        except InputError as error:
            observer.say(f"The measurements that need the dataset are omitted: {error}")
        default_frame = study.frame or (dataset and derive_frame_spec(dataset))
        frame = override_frame_size(default_frame, settings.frame_size)
        if frame and not study.frame:
            study.frame = frame
        if target.frame_warning:
            observer.say(target.frame_warning)
        add_baselines(study, settings, dataset, target.info, observer)
        for runtime in (runtimes := list_usable_runtimes(target, observer.say)):
            target.runtime = runtime
            if len(runtimes) > 1:
                observer.say(f"Measuring in {target.runtime}.")
            profiler = StudyProfiler(study, target, executor, scratch, frame)
            _measure_trials(profiler, candidates, dataset, observer)
        info = target.info if len(runtimes) == 1 else replace(target.info, runtime=None)
        if dataset and study.plan.policy.recommends:
            reported = select_reported(load_results(study, info, frame=frame))
            assess_models(study, dataset, executor, reported, observer)
        ReportCallback(observer).on_finish(study)
    results = load_results(study, info, fps, frame=frame) + load_user_baselines(
        study, info, fps, frame
    )
    return add_battery_life(results, fps, battery_wh, sleep_watts)


def _measure_trials(
    profiler: StudyProfiler,
    candidates: Sequence[Candidate],
    dataset: Dataset | None,
    observer: Observer,
) -> None:
    plan = profiler.storage.plan
    profiler.update_trial_costs(observer)
    keys = (MeasurementKey(plan.get_graph_spec(candidate)) for candidate in candidates)
    for message in dict.fromkeys(filter(None, map(profiler.get_error, keys))):
        observer.say(message)
    measure_variants(
        profiler, lambda: dataset and cache_study_images(dataset, plan.space), observer
    )
    profiler.repeat_disturbed(observer)
    profiler.measure_precise(observer, force=True)
    if dataset and profiler.runs_onnx and (front := select_nondominated(profiler.load_results())):
        profiler.measure_end_to_end(front, dataset, observer)

"""Joins a study's records into `Result`s. `--json`, CSV and MLflow use their field names."""

from collections import defaultdict
from collections.abc import Callable
from itertools import compress, product
from typing import Any, Literal, cast

from msgspec import Struct
from msgspec.structs import asdict, replace

from ...blocks.config import Architecture, Choice
from ...pipelines.data.frame_spec import FrameSpec
from ...pipelines.energy import TargetInfo
from ...pipelines.evaluation.results import Accuracy, Assessment
from ...pipelines.models.deployment import AS_TRAINED, DeploymentConfig
from ...pipelines.models.metadata import TrainingRecord
from ...pipelines.models.precision import Precision
from ...pipelines.profiling.measurement import Measurement
from ...pipelines.runtimes.registry import Runtime
from ..config.constraints import Limits
from ..storage.schema import MeasurementKey, ScoreRecord, TrialRecord
from ..storage.study_storage import StudyStorage
from .baselines import get_baseline_candidates
from .pareto import compute_pareto_mask

# The final slope of a learning curve, in fractions of the final score per full schedule, above
# which a model counts as not converged.
MIN_RISING_SLOPE = 0.25
DUPLICATE_ENERGY_MARGIN = 0.1  # the relative error of a quick measurement
GRAPH_KEYS = [
    key for key in Architecture.__struct_fields__ if key not in ("pretrained", "image_size")
]


class Result(Struct, frozen=True, kw_only=True):
    """One model's hyperparameters, accuracy and cost. An unknown value is None, never zero.

    docs/study.md defines the fields. The status `screened` means pruned at a rung, and `measured`
    means that the model has costs but was not trained or scored.
    """

    model: str  # the MODEL argument that names it
    trial: int | None = None
    row: str | None = None
    config: dict[str, Choice] | None = None
    seed: int | None = None
    status: Literal["finished", "screened", "unfinished", "failed", "measured"] = "finished"
    error: str | None = None
    epochs: int | None = None
    dtype: Precision | None = Precision.FP32
    input_size: int | None = None  # the longer side in pixels; `config` has the trained size
    runtime: Runtime | None = Runtime.ONNX_RUNTIME
    parent: str | None = None  # the trial whose weights it started from
    init: str | None = None  # the model outside its study that it descends from
    teacher: str | None = None  # the model that labelled some of its training images
    score_kind: Literal["accuracy", "agreement"] = "accuracy"  # agreement with that teacher
    pareto: bool | None = None
    within_limits: bool | None = None
    tied_with: tuple[str, ...] = ()  # front members with less energy and tied accuracy
    still_rising: bool | None = None

    map50: float | None = None
    map50_95: float | None = None
    precision: float | None = None
    recall: float | None = None
    min_score: float | None = None
    map50_95_interval: tuple[float, float] | None = None
    test_map50: float | None = None
    test_map50_95: float | None = None
    test_map50_95_interval: tuple[float, float] | None = None

    params: int | None = None
    gflops: float | None = None
    latency_ms: float | None = None
    energy_mj: float | None = None
    energy_interval_mj: tuple[float, float] | None = None
    energy_above_idle_mj: float | None = None
    power_w: float | None = None
    idle_w: float | None = None
    power_at_fps_w: float | None = None
    battery_days: float | None = None
    disturbed: bool | None = None
    frame_ms: float | None = None  # from a decoded frame to boxes: resizing, network and NMS
    frame_mj: float | None = None
    frame_size: str | None = None  # WIDTHxHEIGHT
    end_to_end_ms: float | None = None
    end_to_end_mj: float | None = None
    energy_source: str | None = None
    energy_device: str | None = None
    target: str | None = None
    provider: str | None = None
    threads: int | None = None

    train_seconds: float | None = None
    train_energy_j: float | None = None
    train_energy_source: str | None = None
    train_energy_device: str | None = None

    @property
    def deployment(self) -> DeploymentConfig:
        """How it differs from its trained model."""
        trained_size = cast(int, (self.config or {}).get("image_size"))
        precision, runtime = self.dtype or Precision.FP32, self.runtime or Runtime.ONNX_RUNTIME
        return DeploymentConfig(self.input_size, precision, runtime).normalize(trained_size)

    @property
    def is_variant(self) -> bool:
        """Whether it has another input size or precision than its trained model."""
        deployment = replace(self.deployment, runtime=Runtime.ONNX_RUNTIME)
        return deployment != AS_TRAINED and not self.is_user_baseline

    @property
    def is_user_baseline(self) -> bool:
        """Whether it is a file from `--baseline`. Those are never on the front."""
        return self.row is not None and self.config is None

    @property
    def point(self) -> tuple[float, float] | None:
        """(energy_mj, map50_95), or None unless it has both and completed the full schedule."""
        if self.energy_mj is None or self.map50_95 is None or self.status != "finished":
            return None
        return self.energy_mj, self.map50_95

    @property
    def effective_mj(self) -> float | None:
        """The energy that limits and recommendations use: the frame's, or else the network's."""
        return self.frame_mj or self.energy_mj

    @property
    def effective_ms(self) -> float | None:
        """The latency that limits and `fps` use: the frame's, or else the network's."""
        return self.frame_ms or self.latency_ms

    def is_tied_with(self, other: Result) -> bool:
        """Return whether the lower of the two scores is in the higher one's confidence interval."""
        lower, higher = sorted((self, other), key=lambda result: result.map50_95 or 0)
        interval = higher.map50_95_interval
        return bool(interval and lower.map50_95 is not None and lower.map50_95 >= interval[0])


def get_training_fields(training: TrainingRecord, accuracy: Accuracy) -> dict[str, Any]:
    """Return the fields of a `Result` that come from `training` and its `accuracy`."""
    return asdict(accuracy) | {
        "config": training.candidate.config,
        "input_size": training.shape.image_size,
        "init": training.lineage.init,
        "teacher": training.lineage.teacher,
        "score_kind": "agreement"
        if training.data and training.data.is_model_labeled
        else "accuracy",
        "seed": training.seed,
        "epochs": len(training.history),
        "train_seconds": training.history[-1].train_seconds,
        "train_energy_j": training.history[-1].train_energy_j,
        "train_energy_source": training.energy_source,
        "train_energy_device": training.energy_device,
    }


def get_measurement_fields(
    network: Measurement,
    frame_cost: Measurement | None = None,
    frame: FrameSpec | None = None,
    fps: float | None = None,
    end_to_end: Measurement | None = None,
) -> dict[str, Any]:
    """Return the cost fields of a `Result`.

    Args:
        network: The measurement of the network alone.
        frame_cost: The measurement from a decoded `frame` to boxes.
        frame: The frame that `frame_cost` was measured on.
        fps: The frame rate for `power_at_fps_w`, which uses `frame_cost`, or else `network`.
        end_to_end: The measurement from an image file to boxes.
    """
    effective = (frame_cost or network).reading
    target = network.target
    return asdict(network.reading) | {
        "params": network.params,
        "gflops": network.gflops,
        "disturbed": network.reading.disturbed or effective.disturbed,
        "frame_ms": frame_cost and frame_cost.reading.latency_ms,
        "frame_mj": frame_cost and frame_cost.reading.energy_mj,
        "frame_size": frame_cost and frame and frame.size_label,
        "end_to_end_ms": end_to_end and end_to_end.reading.latency_ms,
        "end_to_end_mj": end_to_end and end_to_end.reading.energy_mj,
        "power_at_fps_w": fps and effective.compute_watts_at_fps(fps),
        "energy_source": target.energy_source,
        "energy_device": target.device,
        "target": target.name,
        "provider": target.provider,
        "threads": target.threads,
    }


def select_measurements(
    study: StudyStorage, target: TargetInfo
) -> dict[MeasurementKey, Measurement]:
    """Return each key's latest precise measurement on `target`, or else its latest quick one."""
    records = sorted(study.read_measurements(), key=lambda record: record.measurement.is_precise)
    return {r.key: r.measurement for r in records if r.measurement.target == target}


def get_cost_fields(
    costs: dict[MeasurementKey, Measurement],
    key: MeasurementKey,
    frame: FrameSpec | None,
    fps: float | None = None,
    end_to_end: Measurement | None = None,
) -> dict[str, Any]:
    """Look up `key` in `costs`, with and without `frame`, and return `get_measurement_fields`.

    The result is empty if `costs` has no network measurement for `key`.
    """
    if key not in costs:
        return {}
    frame_cost = frame and costs.get(replace(key, frame=frame))
    return get_measurement_fields(costs[key], frame_cost, frame, fps, end_to_end)


class _ResultBuilder:
    """Indexes a study's records once, to build the results for one target, limits and frame."""

    def __init__(
        self, study: StudyStorage, target: TargetInfo, limits: Limits, frame: FrameSpec | None
    ) -> None:
        self._study, self._limits, self._frame = study, limits, frame
        self._costs = select_measurements(study, target)
        self._as_trained = DeploymentConfig(runtime=target.runtime or Runtime.ONNX_RUNTIME)
        # Once the limits apply to a frame, a network measurement alone cannot satisfy them.
        has_frame_costs = bool(frame) and any(key.frame == frame for key in self._costs)
        self._requires_frame_cost = limits.needs_measurement and has_frame_costs
        self._scores: dict[int, dict[DeploymentConfig, ScoreRecord]] = defaultdict(dict)
        for score in sorted(study.read_scores(), key=lambda score: score.epochs):
            self._scores[score.trial] |= {s.deployment: s for s in score.expand_sizes()}
        # A target without INT8 kernels runs fp32, whatever the study was asked for.
        self._precision = study.plan.precision if target.provider == "cpu" else None
        self._failures = {failure.trial: failure.cause for failure in study.read_failures()}
        self._assessments = {
            (a.trial, a.deployment, a.split): a.assessment for a in study.read_assessments()
        }

    def build_result(
        self,
        trial: TrialRecord,
        deployment: DeploymentConfig = AS_TRAINED,
        fps: float | None = None,
    ) -> Result:
        study, score = self._study, self._scores[trial.number].get(deployment)
        fields: dict[str, Any] = {"config": trial.candidate.config, "seed": trial.seed}
        own_score = self._scores[trial.number].get(AS_TRAINED)
        if not (own_score and own_score.is_final):  # it has no weights to convert
            score, deployment = own_score, AS_TRAINED
        if score and score.is_final:
            fields |= self._get_final_score_fields(score)
        elif own_score and own_score.is_final:  # a score is never copied to another runtime
            fields["status"] = "measured"
        elif error := self._failures.get(trial.number):
            fields |= {"status": "failed", "error": error}
        elif score:
            fields |= get_training_fields(score.training, score.accuracy) | {"status": "screened"}
        else:
            fields["status"] = "unfinished"
        key = study.get_measurement_key(trial, deployment)
        end_to_end = self._costs.get(study.get_measurement_key(trial, deployment, end_to_end=True))
        fields |= get_cost_fields(self._costs, key, self._frame, fps, end_to_end)
        fields["input_size"] = deployment.input_size or trial.candidate.architecture.image_size
        fields["parent"] = None if trial.parent is None else f"{study.name}/{trial.parent}"
        fields["runtime"] = self._as_trained.runtime
        model, dtype = f"{study.name}/{trial.number}{deployment.suffix}", deployment.precision
        result = Result(model=model, trial=trial.number, row=trial.row, dtype=dtype, **fields)
        if result.point and self._precision not in (None, dtype):
            return replace(result, within_limits=False)
        if result.energy_mj is None or not self._limits:
            return result
        is_verified = result.frame_mj is not None or not self._requires_frame_cost
        is_feasible = is_verified and not self._limits.compute_violation(result)
        return replace(result, within_limits=is_feasible)

    def build_with_variants(self, trial: TrialRecord, fps: float | None) -> list[Result]:
        """Return the result of `trial`, then those of its measured variants by descending size.

        Unless the study requires INT8, that precision is listed only where it saves energy.
        """
        results = {self._as_trained: self.build_result(trial, self._as_trained, fps)}
        for deployment in self._scores[trial.number].keys() - {self._as_trained}:
            is_measured = self._study.get_measurement_key(trial, deployment) in self._costs
            if is_measured and deployment.runtime == self._as_trained.runtime:
                results[deployment] = self.build_result(trial, deployment, fps)

        def is_listed(result: Result) -> bool:
            fp32 = results.get(replace(result.deployment, precision=Precision.FP32), result)
            is_cheaper = (result.energy_mj or 0) < (fp32.energy_mj or 0)
            return fp32 is result or is_cheaper or self._precision == result.dtype

        listed = filter(is_listed, results.values())
        return sorted(listed, key=lambda result: (-(result.input_size or 0), result.dtype))

    def _get_final_score_fields(self, score: ScoreRecord) -> dict[str, Any]:
        fields = get_training_fields(score.training, score.accuracy)
        fields["still_rising"] = _is_still_rising(score.training)
        keys = ((score.trial, score.deployment, split) for split in ("val", "test"))
        return fields | _get_assessment_fields(*map(self._assessments.get, keys))


def _get_assessment_fields(val: Assessment | None, test: Assessment | None) -> dict[str, Any]:
    fields: dict[str, Any] = {"map50_95_interval": val and val.map50_95_interval}
    if test:
        fields |= {"test_map50": test.accuracy.map50, "test_map50_95": test.accuracy.map50_95}
        fields["test_map50_95_interval"] = test.map50_95_interval
    return fields


def _is_still_rising(training: TrainingRecord) -> bool | None:
    """Compare the slope between the last two scores to `MIN_RISING_SLOPE`. None with only one."""
    history = enumerate(training.history, 1)
    curve = [(epoch, record.accuracy.map50_95) for epoch, record in history if record.accuracy]
    if len(curve) < 2:
        return None
    (previous_epoch, previous_score), (epoch, score) = curve[-2:]
    return score - previous_score > MIN_RISING_SLOPE * score * (epoch - previous_epoch) / epoch


def resolve_limits(study: StudyStorage, target: TargetInfo, limits: Limits | None = None) -> Limits:
    """Return `limits` if they set or clear any limit, or else the limits of `study`.

    The stored energy and latency limits apply only if `target` is the study's own device.
    """
    if limits is not None and limits != Limits():
        return Limits(**limits.active)
    return (
        study.limits
        if target.is_same_device(study.plan.target)
        else Limits(params=study.limits.params)
    )


def expand_runtimes(study: StudyStorage, target: TargetInfo) -> list[TargetInfo]:
    """Return `target`, or if it has no runtime, one for each that `study` was measured in there."""
    measured = dict.fromkeys(record.measurement.target for record in study.read_measurements())
    return [target] if target.runtime else [*filter(target.is_same_device, measured)]


def load_trial_result(study: StudyStorage, trial: TrialRecord) -> Result:
    """Return the fp32 result of `trial` in `study`, without `pareto` and `tied_with`."""
    return _ResultBuilder(study, study.plan.target, study.limits, study.frame).build_result(trial)


def load_results(
    study: StudyStorage,
    target: TargetInfo | None = None,
    fps: float | None = None,
    limits: Limits | None = None,
    frame: FrameSpec | None = None,
) -> list[Result]:
    """Return the result of every trial, each followed by those of its variants.

    Args:
        study: The study to read.
        target: Selects the measurements to use. Defaults to the study's own target.
        fps: The frame rate for `Result.power_at_fps_w`.
        limits: Replace the stored limits, as in `resolve_limits`.
        frame: Selects the frame measurements to use. Defaults to the study's frame.
    """
    target = target or study.plan.target
    limits = resolve_limits(study, target, limits)
    builders = [
        _ResultBuilder(study, t, limits, frame or study.frame)
        for t in expand_runtimes(study, target)
    ]
    by_model: dict[str, Result] = {}  # a pruned trial has one name in all runtimes
    for trial, builder in product(study.read_trials(), builders):
        for result in builder.build_with_variants(trial, fps):
            by_model.setdefault(result.model, result)
    results = list(by_model.values())
    front = select_nondominated(results)
    ties = {
        member.model: tuple(other.model for other in front[:index] if member.is_tied_with(other))
        for index, member in enumerate(front)
    }
    return [replace(r, pareto=r.model in ties, tied_with=ties.get(r.model, ())) for r in results]


def load_baseline_results(
    study: StudyStorage,
    results: list[Result],
    target: TargetInfo,
    fps: float | None = None,
    frame: FrameSpec | None = None,
) -> list[Result]:
    """Return each preset baseline's finished trial or else its cost, and then the user's baselines.

    The other parameters are those of `load_results`.
    """
    targets, frame, baselines = expand_runtimes(study, target), frame or study.frame, []
    costs = select_measurements(study, targets[0]) if targets else {}
    for row, candidate in get_baseline_candidates(study.plan).items():
        key = MeasurementKey(study.plan.get_graph_spec(candidate))
        if trained := next(
            (r for r in results if r.config == candidate.config and r.point and not r.is_variant),
            None,
        ):
            baselines.append(replace(trained, row=row))
        elif fields := get_cost_fields(costs, key, frame, fps):
            fields |= {"config": candidate.config, "input_size": candidate.architecture.image_size}
            baselines.append(
                Result(model=row, row=row, status="measured", runtime=targets[0].runtime, **fields)
            )
    return baselines + load_user_baselines(study, target, fps, frame)


def load_user_baselines(
    study: StudyStorage,
    target: TargetInfo,
    fps: float | None = None,
    frame: FrameSpec | None = None,
) -> list[Result]:
    """Return the files from `--baseline` that were measured on `target`. See `load_results`."""
    costs, baselines = {}, []
    for each in reversed(expand_runtimes(study, target)) if study.read_baselines() else ():
        costs |= select_measurements(study, each)
    for record in study.read_baselines():
        if fields := get_cost_fields(costs, record.key, frame or study.frame, fps):
            val, class_count = record.assessments["val"], len(study.plan.classes)
            fields |= asdict(val.accuracy) | _get_assessment_fields(
                val, record.assessments.get("test")
            )
            fields |= {"dtype": record.dtype, "input_size": record.input_size}
            count = len(record.scored_classes)
            row = record.name + (
                f" ({count} of {class_count} classes)" if count < class_count else ""
            )
            baselines.append(Result(model=record.name, row=row, **fields))
    return baselines


def select_nondominated(results: list[Result], energy_margin: float = 0.0) -> list[Result]:
    """Return the Pareto front of the finished, feasible `results`, in ascending `energy_mj`.

    `energy_margin` is as in `compute_pareto_mask`.
    """
    return _select_front(results, lambda result: result.energy_mj, energy_margin)


def select_effective_front(results: list[Result], energy_margin: float = 0.0) -> list[Result]:
    """Like `select_nondominated`, but by `effective_mj`. Recommendations use this front."""
    return _select_front(results, lambda result: result.effective_mj, energy_margin)


def _select_front(
    results: list[Result], get_energy: Callable[[Result], float | None], energy_margin: float
) -> list[Result]:
    def get_point(result: Result) -> tuple[float, float]:
        return get_energy(result) or 0.0, result.map50_95 or 0.0

    feasible = (r for r in results if r.point and r.within_limits is not False)
    ranked = sorted((r for r in feasible if not r.is_user_baseline), key=get_point)
    front = list(compress(ranked, compute_pareto_mask([*map(get_point, ranked)], energy_margin)))

    def has_better_duplicate(result: Result) -> bool:
        energy, score = get_point(result)
        key, max_energy = _get_graph_key(result), (1 + DUPLICATE_ENERGY_MARGIN) * energy
        points = (get_point(r) for r in front if r.parent and _get_graph_key(r) == key)
        return any(other_score > score and mj < max_energy for mj, other_score in points)

    # Each INT8 file is measured by itself, so noise can favor a parent over its better child.
    return [r for r in front if r.dtype == Precision.FP32 or not has_better_duplicate(r)]


def _get_graph_key(result: Result) -> tuple[object, ...]:
    return (
        result.dtype,
        result.runtime,
        result.input_size,
        *((result.config or {}).get(k) for k in GRAPH_KEYS),
    )

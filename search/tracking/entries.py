"""The expected content of each MLflow run, as plain data."""

import json
import re
import time
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path, PurePath
from typing import NamedTuple

import msgspec
from msgspec.structs import asdict

from ...pipelines.data.config import DataChoice
from ...pipelines.data.membership import read_membership
from ...pipelines.models.metadata import EpochRecord, TrainingRecord
from ..analysis.descriptions import describe_candidate
from ..analysis.results import Result
from ..analysis.tabular import flatten_result
from ..reporting.style import OTHER_COLOR
from ..storage.study_storage import StudyStorage
from .files import list_model_files

TABLE_FILE = "front.json"
TABLE_COLUMNS = (
    *("model", "map50_95", "energy_mj", "energy_source", "energy_device", "map50"),
    *("latency_ms", "params", "gflops", "dtype", "row", "config"),
    *("frame_mj", "frame_ms", "frame_size", "trial", "input_size", "parent", "runtime"),
)
MAX_DATASET_NAME_LENGTH, MAX_DATASET_DIGEST_LENGTH = 500, 36  # MLflow's limits
PARAM_FIELDS = "trial", "seed", "dtype", "input_size"
SIZE_CURVE_METRIC = "map50_95_by_input_size"  # its step is the input size in pixels


class MetricPoint(NamedTuple):
    """One value of a metric, in the argument order of MLflow's `Metric`."""

    value: float
    timestamp: int  # milliseconds since the Unix epoch
    step: int


class RunEntry(NamedTuple):
    """The content of one MLflow run. Times are in milliseconds since the Unix epoch.

    Attributes:
        files: The run's artifacts.
        dataset: The arguments of MLflow's `Dataset`, for the training data.
        runtime_files: If not empty, the run gets an MLflow model with these files.
    """

    name: str
    started_at: int
    ended_at: int
    params: dict[str, str]
    metrics: dict[str, list[MetricPoint]]
    tags: dict[str, str]
    files: list[Path]
    dataset: dict[str, str] | None = None
    runtime_files: Sequence[Path] = ()


def to_milliseconds(seconds: float) -> int:
    """Convert `seconds` to an MLflow timestamp."""
    return round(seconds * 1e3)


def get_run_status(result: Result) -> str:
    """Return the MLflow run status of `result`."""
    return "FAILED" if result.status == "failed" else "FINISHED"


class RunEntryBuilder:
    """Builds the entries of the trials of `study`, from a snapshot of its records."""

    def __init__(self, study: StudyStorage) -> None:
        self._study = study
        self._start_times = {trial.number: trial.created_at for trial in study.read_trials()}
        self._trainings = {(s.trial, s.epochs): s.training for s in study.read_trial_scores()}

    @cached_property
    def _dataset(self) -> dict[str, str]:
        plan = self._study.plan
        fingerprint = str(plan.resume_keys.get("data"))
        return build_dataset_fields(plan.data, fingerprint, plan.classes, self._study.directory)

    def build_entry(
        self, result: Result, color: str = OTHER_COLOR, runtime_files: Sequence[Path] = ()
    ) -> RunEntry:
        """Return the run of `result`. Only a trial as trained has curves. `color` is for charts."""
        study, has_curves = self._study, not (result.is_variant or result.is_user_baseline)
        training = (
            self._trainings.get((result.trial or 0, result.epochs or 0)) if has_curves else None
        )
        start_time = (
            study.plan.created_at if result.trial is None else self._start_times[result.trial]
        )
        entry = build_run_entry(result, training, start_time, list_model_files(study, result))
        entry.tags.update(
            _stringify_values({"synthetic": study.plan.synthetic, "mlflow.runColor": color})
        )
        return entry._replace(dataset=self._dataset, runtime_files=runtime_files)


def build_dataset_fields(
    data: DataChoice, fingerprint: str, classes: Sequence[str], directory: Path
) -> dict[str, str]:
    """Return the `RunEntry.dataset` of the study or model in `directory`."""
    membership = read_membership(directory)
    profile = {"classes": classes, "paths": data.paths}
    profile |= {"image_counts": membership.image_counts} if membership else {}
    return {
        "name": " + ".join(PurePath(path).name for path in data.paths)[:MAX_DATASET_NAME_LENGTH],
        "digest": fingerprint[:MAX_DATASET_DIGEST_LENGTH],
        "source_type": "local",
        "source": json.dumps({"uri": data.paths[0]}),
        "profile": json.dumps(profile),
    }


def build_run_entry(
    result: Result, training: TrainingRecord | None, start_time: float, files: list[Path]
) -> RunEntry:
    """Map `result` to a run: hyperparameters to params, numbers to metrics, others to tags.

    Args:
        result: The model.
        training: Supplies the curves, if it has any.
        start_time: In seconds since the Unix epoch.
        files: The artifacts.
    """
    fields = {_rename_interval_key(k): v for k, v in flatten_result(result).items()}
    param_keys = *(f"config.{key}" for key in result.config or ()), *PARAM_FIELDS
    params = {key.removeprefix("config."): fields.pop(key) for key in param_keys}
    metrics = {key: value for key, value in fields.items() if type(value) in (int, float)}
    tags = {k: v for k, v in fields.items() if k not in metrics and v not in (None, ())}
    tags |= {"dtype": result.dtype, "candidate": describe_candidate(result)}
    curves = _build_curves(metrics, training.history if training else (), start_time)
    ended_at = to_milliseconds(start_time + (result.train_seconds or 0))
    if training and training.size_accuracies and result.status == "finished":
        scores = {size: a.map50_95 for size, a in training.size_accuracies.items()}
        scores[result.input_size or 0] = result.map50_95 or 0
        curves[SIZE_CURVE_METRIC] = [MetricPoint(scores[s], ended_at, s) for s in sorted(scores)]
    name = result.row if result.is_user_baseline else result.model
    if result.row and result.config and not result.is_variant:
        name = f"{result.row}, seed {result.seed}"
    return RunEntry(
        name=str(name),
        started_at=to_milliseconds(start_time),
        ended_at=ended_at,
        params=_stringify_values(params),
        metrics=curves,
        tags=_stringify_values(tags),
        files=files,
    )


def build_summary_entry(
    front: list[Result], reports: list[Path], scratch_directory: Path
) -> RunEntry:
    """Return the summary run, whose artifacts are `reports` and a table of the Pareto `front`.

    The table is written to `scratch_directory`, which must exist until the run is logged.
    """
    # Written in the format of `log_table`, which can append to a table but not replace it.
    rows = [[getattr(result, column) for column in TABLE_COLUMNS] for result in front]
    table = scratch_directory / TABLE_FILE
    table.write_bytes(msgspec.json.encode({"columns": TABLE_COLUMNS, "data": rows}))
    tags = {"mlflow.loggedArtifacts": json.dumps([{"path": TABLE_FILE, "type": "table"}])}
    now = to_milliseconds(time.time())
    return RunEntry("Pareto front", now, now, {}, {}, tags, [*reports, table])


def _rename_interval_key(key: str) -> str:
    """Map a key such as `energy_interval_mj.low` to its MLflow name, `energy_low_mj`."""
    return re.sub(r"_interval(\w*)\.(low|high)", r"_\2\1", key)


def _build_curves(
    final: Mapping[str, float], history: Sequence[EpochRecord], start_time: float
) -> dict[str, list[MetricPoint]]:
    """Return per-epoch curves that end in the `final` values. MLflow ignores duplicate points."""
    curves: dict[str, dict[int, MetricPoint]] = {}
    for step, epoch in enumerate(history, 1):
        values = asdict(epoch)
        if accuracy := values.pop("accuracy"):
            values |= asdict(accuracy)
        timestamp = to_milliseconds(start_time + epoch.train_seconds)
        for key, value in values.items():
            if type(value) in (int, float):
                curves.setdefault(key, {})[step] = MetricPoint(value, timestamp, step)
    # MLflow shows the latest value at a step, so a newer timestamp corrects an earlier value.
    now = to_milliseconds(time.time())
    for key, value in final.items():
        step = len(history) if key in curves else 0
        curve = curves.setdefault(key, {})
        if step not in curve or curve[step].value != value:
            curve[step] = MetricPoint(value, now, step)
    return {key: list(curve.values()) for key, curve in curves.items()}


def _stringify_values(values: Mapping[str, object]) -> dict[str, str]:
    """Encode non-strings as JSON, and truncate to a length that every MLflow version accepts."""
    return {k: (v if isinstance(v, str) else json.dumps(v))[:5000] for k, v in values.items()}

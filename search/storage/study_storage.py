"""Reads and writes a study's directory. Results, reports and MLflow runs derive from it."""

import itertools
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from ...blocks.config import Candidate, Choices
from ...blocks.errors import InputError, build_unknown_name_error
from ...blocks.plugins import get_block_digests
from ...pipelines.data.config import DataChoice
from ...pipelines.data.frame_spec import FrameSpec
from ...pipelines.energy import TargetInfo
from ...pipelines.evaluation.results import SampleImage
from ...pipelines.models.deployment import AS_TRAINED, DeploymentConfig
from ...pipelines.models.metadata import METADATA_FILE, TrainingRecord
from ...pipelines.models.precision import Precision
from ...pipelines.utils.filesystem import (
    TEMPORARY_FILE_PATTERN,
    acquire_exclusive_lock,
    remove_temporary_files,
)
from ...pipelines.utils.serialization import read_record, write_record
from ..config.constraints import Limits
from .schema import (
    AssessmentRecord,
    BaselineRecord,
    FailureRecord,
    MeasurementKey,
    MeasurementRecord,
    Plan,
    ScoreRecord,
    TrialRecord,
)

STUDIES_DIRECTORY = "studies"
RECORD_DIRECTORIES = "candidates", "scores", "assessments", "failures", "measurements", "baselines"
TRANSIENT_NAMES = "lock", ".lpsearch-scratch", ".DS_Store"  # may exist before any record does
NAME_PATTERN = re.compile(r"\w([\w .+-]{0,98}\w)?")


class _ElapsedTime(Struct):
    seconds: float


class _MinRecall(Struct):
    by_class: dict[str, float]


class StudyStorage:
    """The records in `studies/NAME/`. Every record is written atomically, and reads are cached.

    Args:
        root: The directory that contains `studies/`.
        name: The study's name. The study need not exist yet.

    Raises:
        InputError: `name` does not match `NAME_PATTERN`.
    """

    def __init__(self, root: Path, name: str) -> None:
        if not NAME_PATTERN.fullmatch(name):
            raise InputError(
                f"Invalid study name {name!r}. --name must have at most 100 letters and digits, "
                "with spaces, dots or dashes only between them."
            )
        self.root, self.name = root.absolute(), name
        self.directory = self.root / STUDIES_DIRECTORY / name
        self._plan_file = self.directory / "plan.json"
        self._limits_file = self.directory / "limits.json"
        self._elapsed_file = self.directory / "spent.json"
        self._frame_file = self.directory / "frame.json"
        self._min_recall_file = self.directory / "min_recall.json"
        self._record_cache: dict[Path, Struct] = {}
        self._path_cache: dict[str, list[Path]] | None = None  # None unless the lock is held

    @staticmethod
    def list_names(root: Path) -> list[str]:
        """Return the names of the studies under `root`, with the most recently run last."""
        directories = [plan.parent for plan in root.glob(f"{STUDIES_DIRECTORY}/*/plan.json")]
        directories.sort(key=lambda path: max(file.stat().st_mtime for file in path.glob("*.json")))
        return [directory.name for directory in directories]

    @classmethod
    def find(cls, root: Path, name: str | None = None) -> StudyStorage:
        """Open the existing study `name` under `root`, or the most recently run if `name` is None.

        Raises:
            InputError: There is no such study.
        """
        names = cls.list_names(root)
        if not names:
            raise InputError(
                f"There is no study in {(root / STUDIES_DIRECTORY).absolute()}. "
                "Run `lpsearch study`, or change to the directory where it ran."
            )
        if name is not None and name not in names:
            raise build_unknown_name_error("study", name, names)
        return cls(root, name or names[-1])

    @contextmanager
    def acquire_lock(self) -> Iterator[None]:
        """Hold the study's exclusive write lock, creating its directory if necessary.

        Raises:
            InputError: Another process holds the lock, lpsearch did not create the directory, or
                the study has a newer format version.
        """
        self.check_directory_ownership()
        self.directory.mkdir(parents=True, exist_ok=True)
        message = f"Another process is running {self.name}. Wait for it, or pass another --name."
        with acquire_exclusive_lock(self.directory / "lock", message):
            self._record_cache.clear()
            if self.exists:
                self._read_record(self._plan_file, Plan)  # rejects a newer format before any write
            remove_temporary_files(self.directory, recursive=True)
            if not self._limits_file.exists():
                self.limits = Limits()  # identifies the directory until it has a plan
            self._path_cache = {}
            try:
                yield
            finally:
                self._path_cache = None

    def check_directory_ownership(self) -> None:
        """Raise InputError if the study's directory has content that lpsearch did not create."""
        for path in self._plan_file, self._limits_file:
            if path.is_file() and b'"format_version"' in path.read_bytes():
                return
        for path in self.directory.glob("*"):
            if path.name not in TRANSIENT_NAMES and not path.match(TEMPORARY_FILE_PATTERN):
                raise InputError(
                    f"{self.directory} contains {path.name} and is not a study that lpsearch "
                    "created. Pass another --name, or move that directory."
                )

    @property
    def exists(self) -> bool:
        return self._plan_file.exists()

    @property
    def plan(self) -> Plan:
        return self._read_record(self._plan_file, Plan)

    def write_plan(self, plan: Plan) -> None:
        write_record(self._plan_file, plan)

    def update_source_paths(self, data: DataChoice, config: str | None) -> None:
        """Store the current locations of the dataset (`data`) and plugin file list (`config`)."""
        if (self.plan.data, self.plan.config) == (data, config):
            return
        for path in self.directory.glob(f"models/*/{METADATA_FILE}"):
            write_record(path, replace(read_record(path, TrainingRecord), data=data))
        self._write_record(self._plan_file, replace(self.plan, data=data, config=config))

    def update_target(self, target: TargetInfo) -> None:
        """Make `target` the study's own. The measurements on the previous one stay."""
        self._write_record(self._plan_file, replace(self.plan, target=target))

    @property
    def has_started_training(self) -> bool:
        """Whether any trial has a score or a checkpoint."""
        return self.exists and bool(
            self.read_scores() or any(self.directory.glob("models/*/*.safetensors"))
        )

    def drop_plan_if_unused(self) -> None:
        """Delete the plan and its records if nothing was trained, so that a run can replan."""
        if self.exists and not self.has_started_training:
            records = [path for kind in RECORD_DIRECTORIES for path in self._list_paths(kind)]
            self._remove_records(
                [*records, self._min_recall_file, self._elapsed_file, self._plan_file]
            )

    def clear_retryable_failures(self) -> None:
        """Delete the failures that are transient or whose plugin has changed, to retry the trials.

        A sampled trial that never started training stays failed: it would exceed `--trials`.
        """
        trials = self.read_trials()

        def is_retried(failure: FailureRecord) -> bool:
            trial = trials[failure.trial]
            has_changed = failure.block_digests != get_block_digests(trial.candidate)
            return (failure.transient or has_changed) and bool(failure.began_training or trial.row)

        failures = zip(self._list_paths("failures"), self.read_failures(), strict=True)
        self._remove_records([path for path, failure in failures if is_retried(failure)])

    def read_trials(self) -> list[TrialRecord]:
        """Return all trials, indexed by their number."""
        return self._read_records("candidates", TrialRecord)

    def count_lineage_epochs(self, number: int) -> int:
        """Return the total schedule of the trial `number` and of all its ancestors."""
        trial = self.read_trials()[number]
        inherited = 0 if trial.parent is None else self.count_lineage_epochs(trial.parent)
        return trial.candidate.recipe.epochs + inherited

    def read_scores(self) -> list[ScoreRecord]:
        return self._read_records("scores", ScoreRecord)

    def read_trial_scores(self) -> list[ScoreRecord]:
        """Return the scores of the trials as they were trained, without those of variants."""
        return [score for score in self.read_scores() if score.deployment == AS_TRAINED]

    def find_final_score(self, trial: int, deployment: DeploymentConfig) -> ScoreRecord | None:
        """Return the score of the complete `trial` as `deployment`, or None if there is none."""
        paths = [p for p in self._list_paths("scores") if p.name.startswith(f"{trial:05}-")]
        records = (self._read_record(path, ScoreRecord) for path in paths)
        scores = (score for record in records if record.is_final for score in record.expand_sizes())
        return next((score for score in scores if score.deployment == deployment), None)

    def read_assessments(self) -> list[AssessmentRecord]:
        return self._read_records("assessments", AssessmentRecord)

    def read_baselines(self) -> list[BaselineRecord]:
        """Return the latest baseline of each name."""
        return [*{r.name: r for r in self._read_records("baselines", BaselineRecord)}.values()]

    def add_baseline(self, record: BaselineRecord) -> None:
        self._add_record("baselines", f"{len(self._list_paths('baselines')):05}", record)

    def get_baseline_path(self, digest: str) -> Path:
        return self.directory / "baselines" / f"{digest}.onnx"

    def read_image(self, index: int) -> SampleImage | None:
        """Return the thumbnail of the validation image `index`, if an assessment needed it."""
        path = self.directory / "report" / f"image-{index}.json"
        return read_record(path, SampleImage) if path.exists() else None

    def add_image(self, image: SampleImage) -> None:
        write_record(self.directory / "report" / f"image-{image.index}.json", image)

    def read_failures(self) -> list[FailureRecord]:
        return self._read_records("failures", FailureRecord)

    def read_measurements(self) -> list[MeasurementRecord]:
        """Return all measurements in chronological order."""
        return self._read_records("measurements", MeasurementRecord)

    def get_measurement_key(
        self,
        trial: TrialRecord,
        deployment: DeploymentConfig = AS_TRAINED,
        end_to_end: bool = False,
    ) -> MeasurementKey:
        """Return the key under which the cost of `trial` as `deployment` is stored.

        Trials with the same graph share their fp32 network cost. Quantized and `end_to_end` costs
        depend on the weights, so their keys include the trial number.
        """
        graph, dtype = (
            self.plan.get_graph_spec(trial.candidate, deployment.input_size),
            deployment.precision,
        )
        number = trial.number if end_to_end or dtype != Precision.FP32 else None
        return MeasurementKey(graph, dtype, end_to_end, number)

    def add_trial(
        self,
        candidate: Candidate,
        choices: Choices,
        row: str | None = None,
        seed: int | None = None,
        parent: int | None = None,
    ) -> TrialRecord:
        """Store and return a new trial with the next number.

        Args:
            candidate: The normalized architecture and recipe.
            choices: The hyperparameters as sampled, before normalization.
            row: The name of the ablation row or baseline, if the trial is fixed.
            seed: The training seed. Defaults to the plan's.
            parent: The number of the trial whose weights it starts from.
        """
        number = len(self._list_paths("candidates"))
        seed = self.plan.seed if seed is None else seed
        trial = TrialRecord(number, candidate, dict(choices), seed, row, time.time(), parent)
        self._add_record("candidates", f"{number:05}", trial)
        return trial

    def add_score(self, score: ScoreRecord) -> None:
        name = f"{score.trial:05}-epoch{score.epochs}-{score.deployment.slug}"
        self._add_record("scores", name, score)

    def add_assessment(self, record: AssessmentRecord) -> None:
        name = f"{record.trial:05}-{record.deployment.slug}-{record.split}"
        self._add_record("assessments", name, record)

    def add_failure(self, failure: FailureRecord) -> None:
        self._add_record("failures", f"{failure.trial:05}", failure)

    def add_measurement(self, record: MeasurementRecord) -> None:
        self._add_record("measurements", f"{len(self._list_paths('measurements')):06}", record)

    def write_traceback(self, text: str) -> Path:
        """Store a failed job's traceback in a new file. Safe to call from several threads.

        Returns its path relative to `root`, which stays valid if the study is moved.
        """
        directory = self.directory / "tracebacks"
        directory.mkdir(exist_ok=True)
        indices = itertools.count(len(list(directory.iterdir())))
        while True:
            path = directory / f"{next(indices):05}.txt"
            with suppress(FileExistsError):  # another thread took this index
                path.touch(exist_ok=False)
                path.write_text(text, encoding="utf-8", errors="backslashreplace")
                return path.relative_to(self.root)

    def get_model_path(self, trial: int, deployment: DeploymentConfig = AS_TRAINED) -> Path:
        """Return the training directory of `trial`, or the model file of another `deployment`."""
        directory = self.directory / "models" / f"{trial:05}"
        return directory if deployment == AS_TRAINED else directory / deployment.file_name

    @property
    def elapsed_seconds(self) -> float:
        """The wall-clock time of all runs so far."""
        path = self._elapsed_file
        return read_record(path, _ElapsedTime).seconds if path.exists() else 0.0

    @elapsed_seconds.setter
    def elapsed_seconds(self, seconds: float) -> None:
        write_record(self._elapsed_file, _ElapsedTime(seconds))

    @property
    def limits(self) -> Limits:
        """The stored limits, each as last set by any run."""
        return self._read_mutable(self._limits_file, Limits) or Limits()

    @limits.setter
    def limits(self, limits: Limits) -> None:
        self._write_record(self._limits_file, limits)

    @property
    def min_recall(self) -> dict[str, float]:
        """The stored recall that a recommended model must reach, by class name."""
        record = self._read_mutable(self._min_recall_file, _MinRecall)
        return record.by_class if record else {}

    @min_recall.setter
    def min_recall(self, by_class: dict[str, float]) -> None:
        self._write_record(self._min_recall_file, _MinRecall(by_class))

    @property
    def frame(self) -> FrameSpec | None:
        """The frame that the limits apply to. None until a format 1 study is measured again."""
        return self._read_mutable(self._frame_file, FrameSpec)

    @frame.setter
    def frame(self, frame: FrameSpec) -> None:
        self._write_record(self._frame_file, frame)

    def _read_mutable[T: Struct](self, path: Path, schema: type[T]) -> T | None:
        if self._path_cache is None:  # another process may have changed it
            self._record_cache.pop(path, None)
        exists = path in self._record_cache or path.exists()
        return self._read_record(path, schema) if exists else None

    def _add_record(self, kind: str, name: str, record: Struct) -> None:
        path = self.directory / kind / f"{name}.json"
        cached_paths, is_new = self._list_paths(kind), not path.exists()
        self._write_record(path, record)
        if is_new:
            cached_paths.append(path)

    def _write_record(self, path: Path, record: Struct) -> None:
        write_record(path, record)
        self._record_cache[path] = record

    def _remove_records(self, paths: list[Path]) -> None:
        for path in paths:
            path.unlink(missing_ok=True)
            self._record_cache.pop(path, None)
        if self._path_cache:
            self._path_cache.clear()

    def _list_paths(self, kind: str) -> list[Path]:
        cache = {} if self._path_cache is None else self._path_cache
        if kind not in cache:
            cache[kind] = sorted(self.directory.glob(f"{kind}/[0-9]*.json"), key=str)
        return cache[kind]

    def _read_records[T: Struct](self, kind: str, schema: type[T]) -> list[T]:
        return [self._read_record(path, schema) for path in self._list_paths(kind)]

    def _read_record[T: Struct](self, path: Path, schema: type[T]) -> T:
        record = self._record_cache.get(path)
        if not isinstance(record, schema):
            record = self._record_cache[path] = read_record(path, schema)
        return record

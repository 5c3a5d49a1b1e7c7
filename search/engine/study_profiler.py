"""Measures the energy and latency of a study's models on one target, and stores the records."""

import shutil
import tempfile
import time
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from itertools import batched
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from ...blocks.config import Candidate
from ...blocks.errors import InputError
from ...pipelines.data.dataset import Dataset
from ...pipelines.data.frame_spec import FrameSpec
from ...pipelines.energy import CUDA_GRAPH, Target, UnsupportedModelError
from ...pipelines.export.onnx_model import open_model_file
from ...pipelines.export.variants import ensure_model_file
from ...pipelines.models.deployment import AS_TRAINED, DeploymentConfig
from ...pipelines.models.precision import Precision
from ...pipelines.profiling.measurement import Measurement
from ...pipelines.profiling.profiler import (
    ModelArtifact,
    build_artifact,
    load_artifact,
    measure_artifacts,
)
from ...pipelines.utils.formatting import pluralize
from ..analysis.baselines import get_baseline_candidates
from ..analysis.results import (
    Result,
    get_cost_fields,
    load_results,
    select_effective_front,
    select_measurements,
    select_nondominated,
)
from ..config.constraints import Limits
from ..executors import Executor, JobError
from ..scheduling.trial_state import CostEstimate, VariantEstimate
from ..storage.schema import MeasurementKey, MeasurementRecord, TrialRecord
from ..storage.study_storage import StudyStorage
from .baselines import load_baseline_artifact
from .callbacks import Observer, StudyCallback

CONTENDER_MARGIN = 0.1  # the relative error of a quick measurement
MIN_TIE_RATIO = 1 - 2 * CONTENDER_MARGIN  # of two quick measurements that may be equal
PRECISE_DURATION_FACTOR = 4  # relative to a quick measurement
MEASUREMENT_BATCH_SIZE = 16  # keys that are loaded together to update a study

type Artifacts = dict[MeasurementKey, ModelArtifact]


class StudyProfiler:
    """Measures each model's network, and its cost from a decoded frame to boxes.

    A measurement is pending if it is missing, or disturbed by other load and not yet repeated. A
    disturbed one is repeated once per run.

    Args:
        storage: Receives the measurements.
        target: The device to measure on.
        executor: Exports the models. Its workers pause while a local target measures.
        scratch_directory: A directory for the exported models.
        frame: The frame to measure on. The default is the study's.
        callbacks: A local measurement waits until they are idle.

    Attributes:
        runs_onnx: False for a CUDA graph, which represents only the fp32 network.
        runs_int8: Whether the target is a CPU, whose kernels INT8 is made for.
        precise_seconds: The estimated duration of one precise measurement.
    """

    def __init__(
        self,
        storage: StudyStorage,
        target: Target,
        executor: Executor,
        scratch_directory: Path,
        frame: FrameSpec | None = None,
        callbacks: Sequence[StudyCallback] = (),
    ) -> None:
        self.storage, self.target, self.executor = storage, target, executor
        self._scratch_directory, self._frame, self._callbacks = (
            scratch_directory,
            frame or storage.frame,
            callbacks,
        )
        self.runs_onnx = target.info.provider != CUDA_GRAPH
        self.runs_int8 = target.info.provider == "cpu"
        plan = storage.plan
        self._precisions = [Precision.FP32]  # always measured, as a trial's own result has its cost
        if self.runs_int8 and plan.policy.quantizes and plan.precision != Precision.FP32:
            self._precisions.append(Precision.INT8)
        self.precise_seconds = PRECISE_DURATION_FACTOR * 0.5
        self._measurements = select_measurements(storage, target.info)
        self._repeated: set[MeasurementKey] = set()
        self._errors: dict[MeasurementKey, str] = {}

    def deploy(self, deployment: DeploymentConfig) -> DeploymentConfig:
        """Return `deployment` in this target's runtime. The scheduler's own have none."""
        return replace(deployment, runtime=self.target.runtime)

    def load_results(self) -> list[Result]:
        """Return the study's results, with the costs on this target and frame."""
        return load_results(self.storage, self.target.info, frame=self._frame)

    def get_costs(self, candidate: Candidate) -> dict[Precision, Result]:
        """Return the costs of `candidate` in each measured precision that is worth deploying.

        Unless the study requires INT8, that needs less energy than fp32.
        """
        graph, costs = self.storage.plan.get_graph_spec(candidate), {}
        for precision in self._precisions:
            if fields := self._get_cost_fields(MeasurementKey(graph, precision)):
                fields |= {"config": candidate.config, "dtype": precision}
                costs[precision] = Result(model="", status="measured", **fields)
        fp32, int8 = costs.get(Precision.FP32), costs.get(Precision.INT8)
        if self.runs_int8 and self.storage.plan.precision == Precision.INT8:
            costs.pop(Precision.FP32, None)
        elif int8 and not (fp32 and (int8.energy_mj or 0) < (fp32.energy_mj or 0)):
            del costs[Precision.INT8]
        return costs

    def get_cost_estimate(
        self, candidate: Candidate, epoch_seconds: float, profiling_seconds: float = 0.0
    ) -> CostEstimate | None:
        """Return `get_costs` as the scheduler takes them, or None if there are none."""
        if not (
            costs := {p: self._build_estimate(c) for p, c in self.get_costs(candidate).items()}
        ):
            return None
        best = min(costs.values(), key=lambda cost: (cost.constraint_violation, cost.energy_mj))
        violation = best.constraint_violation
        return CostEstimate(best.energy_mj, epoch_seconds, violation, profiling_seconds, costs)

    def get_variant_estimate(
        self, trial: TrialRecord, deployment: DeploymentConfig
    ) -> VariantEstimate | None:
        """Return the cost and score of the complete `trial` as `deployment`, if both are stored."""
        fields = self._get_cost_fields(self.storage.get_measurement_key(trial, deployment))
        if not (
            fields
            and (score := self.storage.find_final_score(trial.number, self.deploy(deployment)))
        ):
            return None
        return self._build_estimate(Result(model="", map50_95=score.accuracy.map50_95, **fields))

    def list_pending_precisions(self, candidate: Candidate) -> tuple[Precision, ...]:
        """List the precisions in which a measurement of the untrained `candidate` is pending."""
        keys = self._get_keys([candidate], self._precisions)
        return tuple(dict.fromkeys(key.dtype for key in keys if self._is_pending(key)))

    def get_error(self, *network_keys: MeasurementKey) -> str | None:
        """Return the error with which the target rejected any of `network_keys` in this run."""
        return next(filter(None, map(self._errors.get, self._add_frame_keys(network_keys))), None)

    def register_variant(self, trial: TrialRecord, deployment: DeploymentConfig) -> Artifacts:
        """Store the score in a variant's file if it has none yet, and return it as an artifact."""
        storage, key = self.storage, self.storage.get_measurement_key(trial, deployment)
        path = storage.get_model_path(trial.number, deployment := self.deploy(deployment))
        metadata = open_model_file(path)[1]
        if not storage.find_final_score(trial.number, deployment):
            score = storage.find_final_score(trial.number, AS_TRAINED)
            assert score
            changes = {"dtype": deployment.precision, "input_size": deployment.input_size}
            storage.add_score(
                replace(score, accuracy=metadata.accuracy, runtime=deployment.runtime, **changes)
            )
        return {key: load_artifact(path, metadata)._replace(graph=key.graph)}

    def create_artifact_directory(self) -> Path:
        """Create a directory for one artifact, as a job's directory is sent whole to a Ray node."""
        return Path(tempfile.mkdtemp(dir=self._scratch_directory))

    def list_contenders(self) -> list[Result]:
        """List what may be on the network or frame front, given a quick measurement's error."""
        results = self.load_results()
        if self.storage.plan.policy.measures_all_trials:
            return [result for result in results if result.point]
        return _select_contenders(results, CONTENDER_MARGIN)

    def measure_quick(self, artifacts: Sequence[tuple[MeasurementKey, ModelArtifact]]) -> None:
        """Take the pending measurements of `artifacts`, by network key. Delete temporary ones."""
        by_key = dict(artifacts)
        keys = filter(self._is_pending, self._add_frame_keys(by_key))
        if pending := {key: by_key[replace(key, frame=None)] for key in keys}:
            with self._pause_local_work():
                start = time.monotonic()
                self._measure_pending(pending)
                seconds = (time.monotonic() - start) / _count_models(pending)
                self.precise_seconds = PRECISE_DURATION_FACTOR * seconds
                if self.storage.limits.needs_measurement:  # repeat disturbed ones before they apply
                    self._measure_pending(pending)
        self._delete_artifacts(artifact for _, artifact in artifacts)

    def update_trial_costs(self, observer: Observer) -> None:
        """Take the pending measurements of the graph of every trial that has not failed."""
        failed = {failure.trial for failure in self.storage.read_failures()}
        trials = [trial for trial in self.storage.read_trials() if trial.number not in failed]
        keys = self._get_keys(trial.candidate for trial in trials)
        # A pruned trial has no weights to quantize.
        unpruned = [t.candidate for t in trials if self.storage.get_model_path(t.number).exists()]
        keys += self._get_keys(unpruned, self._precisions)
        self._measure_in_batches(dict.fromkeys(keys), observer)

    def repeat_disturbed(self, observer: Observer) -> None:
        """Repeat the disturbed measurements that exclude a complete model from the contenders.

        `measure_precise` repeats those of the contenders.
        """
        keys = self._add_frame_keys(self._get_result_key(r) for r in self.load_results() if r.point)
        while True:
            contending = set(self._list_precise_keys(self.list_contenders()))
            if not (pending := [k for k in keys if k not in contending and self._is_pending(k)]):
                return
            self._measure_in_batches(pending, observer)
            keys = [key for key in keys if key not in pending]

    def measure_precise(self, observer: Observer, force: bool = False) -> None:
        """Measure contenders and baselines in one pass, so that drift affects them equally.

        If that puts another model on the front, the whole pass is repeated with it. Unless `force`
        is set, this does nothing if an earlier run has measured them all precisely.
        """
        keys, artifacts = [], {}
        new_keys = self._list_precise_keys(self.list_contenders())
        if not force and all(map(self._has_final_measurement, new_keys)):
            return
        while new_keys:
            keys += new_keys
            models = pluralize(_count_models(keys), "model")
            observer.say(f"Measuring energy of {models} (precise).")
            artifacts |= self._build_artifacts(new_keys, observer)
            with self._pause_local_work():
                self._measure_and_store_pass(artifacts)
            for error in {self._errors[key] for key in self._errors.keys() & new_keys}:
                observer.say(error)
            late_keys = self._list_precise_keys(self._list_late_contenders(keys))
            new_keys = [key for key in late_keys if key not in keys]

    def measure_end_to_end(
        self, results: Sequence[Result], dataset: Dataset, observer: Observer
    ) -> None:
        """Measure `results` from the validation image files of `dataset` to boxes.

        This includes decoding, resizing and NMS, so it depends on each model's weights.
        """
        storage, images = self.storage, [sample.image for sample in dataset.splits["val"]]
        models = [(r.trial, r.deployment) for r in results if r.trial is not None]
        observer.say(f"Measuring energy of {pluralize(len(models), 'model')} (end-to-end).")
        calls = [(storage.get_model_path(number), deployment) for number, deployment in models]
        jobs = self.executor.map(ensure_model_file, calls)
        try:
            with self._pause_local_work():
                readings = self.target.measure_end_to_end([job.result() for job in jobs], images)
        except (InputError, JobError) as error:  # the device may lack an image decoder
            observer.say(f"End-to-end measurements are not available. {error}")
            return
        for (number, deployment), reading in zip(models, readings, strict=True):
            trial = storage.read_trials()[number]
            network = self._measurements[storage.get_measurement_key(trial, deployment)]
            key = storage.get_measurement_key(trial, deployment, end_to_end=True)
            self._store_measurement(key, replace(network, reading=reading))

    def _add_frame_keys(self, network_keys: Iterable[MeasurementKey]) -> list[MeasurementKey]:
        """Return the distinct `network_keys`, each followed by its frame key if there is one."""
        frames = [None, self._frame] if self._frame and not self.target.frame_warning else [None]
        return [replace(key, frame=f) for key in dict.fromkeys(network_keys) for f in frames]

    def _get_keys(
        self, candidates: Iterable[Candidate], precisions: Sequence[Precision] = (Precision.FP32,)
    ) -> list[MeasurementKey]:
        graphs = map(self.storage.plan.get_graph_spec, candidates)
        return self._add_frame_keys(MeasurementKey(g, p) for g in graphs for p in precisions)

    def _get_result_key(self, result: Result, **changes: Precision) -> MeasurementKey:
        trial = self.storage.read_trials()[result.trial or 0]
        return self.storage.get_measurement_key(trial, replace(result.deployment, **changes))

    def _get_cost_fields(self, network_key: MeasurementKey) -> dict[str, Any]:
        is_measured = all(key in self._measurements for key in self._add_frame_keys([network_key]))
        return get_cost_fields(self._measurements, network_key, self._frame) if is_measured else {}

    def _build_estimate(self, result: Result) -> VariantEstimate:
        limits = self.storage.limits, Limits(params=self.storage.limits.params)
        violations = (each.compute_violation(result) for each in limits)
        return VariantEstimate(result.energy_mj or 0, result.map50_95 or 0, *violations)

    def _list_late_contenders(self, keys: Sequence[MeasurementKey]) -> list[Result]:
        """If the front has a model outside `keys`, list all that those in `keys` do not dominate.

        The others do not exclude each other, as each may be as far off as the first.
        """
        results = [result for result in self.load_results() if result.point]
        measured = [result for result in results if self._get_result_key(result) in keys]
        if all(member in measured for member in _select_contenders(results, 0)):
            return []
        return [r for r in results if r in _select_contenders([*measured, r], CONTENDER_MARGIN)]

    def _list_precise_keys(self, contenders: Sequence[Result]) -> list[MeasurementKey]:
        keys = [*map(self._get_result_key, contenders)]
        # An INT8 variant is listed only if it is the cheaper, so a close call needs both measured.
        for result in contenders:
            pair = [self._get_result_key(result, precision=precision) for precision in Precision]
            fp32, int8 = map(self._measurements.get, pair)
            if fp32 and int8 and int8.reading.energy_mj > MIN_TIE_RATIO * fp32.reading.energy_mj:
                keys += pair
        baselines = self._get_keys(get_baseline_candidates(self.storage.plan).values())
        keys += [record.key for record in self.storage.read_baselines()]
        return list(dict.fromkeys(self._add_frame_keys(keys) + baselines))

    def _is_pending(self, key: MeasurementKey) -> bool:
        known = self._measurements.get(key)
        return known is None or (known.reading.disturbed and key not in self._repeated)

    def _has_final_measurement(self, key: MeasurementKey) -> bool:
        """Return whether `key` has a precise measurement that was not repeated by itself."""
        is_settled = not self._is_pending(key) and key not in self._repeated
        return is_settled and self._measurements[key].is_precise

    def _measure_in_batches(self, keys: Iterable[MeasurementKey], observer: Observer) -> None:
        pending = [key for key in keys if self._is_pending(key)]
        for index, batch in enumerate(batched(pending, MEASUREMENT_BATCH_SIZE)):
            remaining = pluralize(_count_models(pending[index * MEASUREMENT_BATCH_SIZE :]), "model")
            observer.say(f"Measuring {remaining} with missing or disturbed measurements.")
            artifacts = self._build_artifacts(batch, observer)
            with self._pause_local_work():
                self._measure_pending(artifacts)
            self._delete_artifacts(artifacts.values())

    def _build_artifacts(self, keys: Sequence[MeasurementKey], observer: Observer) -> Artifacts:
        """Export each network once, on the workers. Keys whose export fails are left out."""
        networks = dict.fromkeys(replace(key, frame=None) for key in keys)
        untrained, built = [key for key in networks if key.graph and key.trial is None], {}
        calls = [
            (key.graph, self.create_artifact_directory(), key.dtype, self.target.runtime)
            for key in untrained
        ]
        for key, job in zip(untrained, self.executor.map(build_artifact, calls), strict=True):
            if isinstance(error := job.exception(), JobError):
                name = f"{key.graph and key.graph.architecture.backbone} model"
                observer.say(f"A {name} cannot be measured in {key.dtype}: {error}")
            else:
                built[key] = job.result()
        for key in networks:
            if key.baseline:
                built[key] = load_baseline_artifact(self.storage, key.baseline)
            elif key.graph and key.trial is not None:  # the cost depends on the trial's own weights
                size = key.graph.architecture.image_size if key.graph.is_resized else None
                path = self.storage.get_model_path(
                    key.trial, self.deploy(DeploymentConfig(size, key.dtype))
                )
                built[key] = load_artifact(path, open_model_file(path)[1])
        return {key: built[n] for key in keys if (n := replace(key, frame=None)) in built}

    def _delete_artifacts(self, artifacts: Iterable[ModelArtifact]) -> None:
        for artifact in artifacts:
            if artifact.path.is_relative_to(self._scratch_directory):  # a variant's file stays
                name = artifact.path.relative_to(self._scratch_directory).parts[0]
                shutil.rmtree(self._scratch_directory / name, ignore_errors=True)

    def _measure_pending(self, artifacts: Artifacts) -> None:
        """Measure each in its stored mode, as a quick measurement cannot replace a precise one."""
        groups: dict[bool, Artifacts] = {}
        for key, artifact in artifacts.items():
            if self._is_pending(key) and key not in self._errors:
                precise = key in self._measurements and self._measurements[key].is_precise
                groups.setdefault(precise, {})[key] = artifact
        for precise, group in groups.items():
            for key, measurement in self._measure_supported_artifacts(group, precise).items():
                self._store_measurement(key, measurement)

    def _measure_and_store_pass(self, artifacts: Artifacts) -> None:
        """Store a precise pass whole, as readings from different passes are not comparable.

        The exception is a pass under load throughout, of models that were mostly measured without.
        """
        measurements = self._measure_supported_artifacts(artifacts, precise=True)
        previous = [m.reading for key, m in self._measurements.items() if key in measurements]
        is_loaded = all(measurement.reading.disturbed for measurement in measurements.values())
        is_worse = is_loaded and 2 * sum(reading.disturbed for reading in previous) < len(previous)
        for key, measurement in measurements.items():
            self._store_measurement(key, measurement, overwrite=not is_worse)
        if is_worse:
            self._measure_pending(artifacts)

    def _measure_supported_artifacts(
        self, artifacts: Artifacts, precise: bool
    ) -> dict[MeasurementKey, Measurement]:
        preprocessing = self.storage.plan.preprocessing
        framed = [
            a._replace(
                frame=k.frame, preprocessing=a.preprocessing if k.baseline else preprocessing
            )
            for k, a in artifacts.items()
        ]
        try:
            measurements = measure_artifacts(framed, self.target, precise)
        except UnsupportedModelError as error:
            supported = {key: a for key, a in artifacts.items() if a.path != error.path}
            self._errors |= dict.fromkeys(artifacts.keys() - supported.keys(), str(error))
            return self._measure_supported_artifacts(supported, precise)
        return dict(zip(artifacts, measurements, strict=True))

    def _store_measurement(
        self, key: MeasurementKey, measurement: Measurement, overwrite: bool = False
    ) -> None:
        """Only with `overwrite` does a disturbed `measurement` replace an undisturbed one."""
        if previous := self._measurements.get(key):
            if previous.reading.disturbed:
                self._repeated.add(key)
            elif measurement.reading.disturbed and not overwrite:
                return
        self.storage.add_measurement(MeasurementRecord(key, measurement))
        self._measurements[key] = measurement

    def _pause_local_work(self) -> AbstractContextManager[None]:
        if not self.target.is_local:
            return nullcontext()
        for callback in self._callbacks:
            callback.wait_until_idle()
        return self.executor.pause_workers()


def _select_contenders(results: list[Result], energy_margin: float) -> list[Result]:
    members = select_nondominated(results, energy_margin)
    members += select_effective_front(results, energy_margin)
    return list({result.model: result for result in members}.values())


def _count_models(keys: Iterable[MeasurementKey]) -> int:
    return len({replace(key, frame=None) for key in keys})

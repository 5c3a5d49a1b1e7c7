"""Adds the user's own detectors, from `--baseline`, to a study."""

import hashlib
from pathlib import Path

import msgspec
from msgspec.structs import replace

from ...blocks.errors import InputError
from ...pipelines.data.dataset import Dataset
from ...pipelines.energy import CUDA_GRAPH, TargetInfo
from ...pipelines.export.onnx_model import (
    is_own_session,
    open_cpu_session,
    open_model_file,
    resolve_onnx_path,
)
from ...pipelines.inference.detectors import select_options
from ...pipelines.inference.evaluate import score_model
from ...pipelines.inference.third_party import inspect_third_party_model
from ...pipelines.profiling.onnx_complexity import inspect_onnx_complexity
from ...pipelines.profiling.profiler import ModelArtifact, load_artifact
from ...pipelines.utils.filesystem import atomic_write
from ...pipelines.utils.serialization import compute_digest
from ..config.settings import Settings
from ..storage.schema import BaselineRecord
from ..storage.study_storage import StudyStorage
from .assessment import list_scored_splits
from .callbacks import Observer


def add_baselines(
    study: StudyStorage,
    settings: Settings,
    dataset: Dataset | None,
    target: TargetInfo,
    observer: Observer,
) -> None:
    """Copy each of `settings.baselines` into `study`, with its scores on the splits of `dataset`.

    A file replaces an earlier one of the same name.

    Raises:
        InputError: A file is not a detector of these classes, or cannot be scored or measured.
    """
    names = [Path(path).resolve().name for path in settings.baselines]
    for path, name in zip(map(Path, settings.baselines), names, strict=True):
        if names.count(name) > 1:
            raise InputError(f"--baseline names {name} twice. Give each file its own name.")
        if target.provider == CUDA_GRAPH:
            raise InputError("--baseline on a GPU needs --provider cuda or --provider tensorrt.")
        if not dataset:
            raise InputError(
                f"--baseline {path} is scored on the study's dataset, which is missing."
            )
        path = resolve_onnx_path(path)
        options, session = select_options(path, settings.model_options), open_cpu_session(path)
        digest = compute_digest([name, options, hashlib.sha256(path.read_bytes()).hexdigest()])
        if any(record.digest == digest for record in study.read_baselines()):
            continue
        observer.say(f"Scoring the baseline {name}.")
        if is_own_session(session):
            spec, metadata = None, open_model_file(path, session)[1]
            size, complexity = (
                metadata.shape.image_size,
                (metadata.params, metadata.gflops, metadata.dtype),
            )
        else:
            spec = inspect_third_party_model(session, path, options)
            size = max(spec.width, spec.height)
            complexity = inspect_onnx_complexity(path, spec.width, spec.height)
        assessments = {
            split: replace(
                score_model(path, dataset, split, options=options), errors=(), samples=()
            )
            for split in list_scored_splits(dataset)
        }
        for note in assessments["val"].notes:
            observer.say(f"{name}: {note}")
        _copy_model(path, study.get_baseline_path(digest))
        study.add_baseline(BaselineRecord(name, digest, spec, size, *complexity, assessments))


def _copy_model(source: Path, destination: Path) -> None:
    import onnx

    with atomic_write(destination, durable=True) as temporary_path:
        temporary_path.write_bytes(onnx.load(source).SerializeToString())  # with external weights


def load_baseline_artifact(study: StudyStorage, digest: str) -> ModelArtifact:
    """Return the baseline of `study` with `digest`, for measurement in ONNX Runtime."""
    [record] = (record for record in study.read_baselines() if record.digest == digest)
    path = study.get_baseline_path(digest)
    if not record.spec:
        return load_artifact(path, open_model_file(path)[1])
    spec = msgspec.to_builtins(record.spec)
    return ModelArtifact(path, params=record.params, gflops=record.gflops, third_party=spec)

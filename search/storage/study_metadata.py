"""Provenance for the report: the dataset and the machines that a study ran on."""

import platform
import time
from contextlib import suppress
from importlib import metadata

import psutil
from msgspec import Struct, field

from ...pipelines.data.dataset import Dataset
from ...pipelines.data.summary import SplitSize, describe_dataset
from ...pipelines.energy.device.machine import get_machine_name
from ...pipelines.evaluation.results import SampleImage
from ...pipelines.evaluation.sample_images import load_sample_images
from ...pipelines.utils.serialization import read_record, write_record
from .study_storage import StudyStorage

PACKAGES = "lpsearch", "torch", "timm", "onnxruntime", "onnxruntime-gpu", "optuna", "numpy"
SAMPLE_SPLIT = "val"  # the only evaluation split that every dataset has

# In a subdirectory, because the top-level files' mtimes determine which study ran last.
_METADATA_FILE = "report/circumstances.json"


class DatasetSummary(Struct, frozen=True):
    """The dataset at the study's first run."""

    name: str
    format: str
    fingerprint: str
    splits: dict[str, SplitSize]
    notes: tuple[str, ...]
    skipped: int  # the number of invalid items


class HostInfo(Struct, frozen=True):
    """The hardware and the package versions of one run."""

    machine: str
    cores: int | None
    memory_gb: int
    system: str
    workers: str
    versions: dict[str, str]


class StudyMetadata(Struct, frozen=True):
    """The dataset summary, sample images and hosts that the report shows."""

    plan_created_at: float  # identifies the plan, since an unused one may be replaced
    data: DatasetSummary
    sample_images: tuple[SampleImage, ...] = field(name="pictures")
    setups: list[tuple[float, HostInfo]]  # with start times, since a study may resume elsewhere


def read_study_metadata(study: StudyStorage) -> StudyMetadata | None:
    """Return the metadata of `study`, or None if it has none for its current plan."""
    path = study.directory / _METADATA_FILE
    record = read_record(path, StudyMetadata) if path.exists() else None
    return record if record and record.plan_created_at == study.plan.created_at else None


def record_study_metadata(study: StudyStorage, dataset: Dataset, workers: str) -> None:
    """Store a summary of `dataset` on the first run of `study`, and the host whenever it changes.

    `workers` describes the executor, such as `2 at a time on cpu`.
    """
    record = read_study_metadata(study) or StudyMetadata(
        study.plan.created_at,
        _build_summary(dataset),
        load_sample_images(dataset, SAMPLE_SPLIT),
        [],
    )
    host = _inspect_host(workers)
    if not record.setups or record.setups[-1][1] != host:
        record.setups.append((time.time(), host))
        write_record(study.directory / _METADATA_FILE, record)


def _build_summary(dataset: Dataset) -> DatasetSummary:
    # A path may contain surrogates, which JSON cannot encode.
    name, *notes = (t.encode(errors="replace").decode() for t in (dataset.name, *dataset.notes))
    splits = describe_dataset(dataset).splits
    return DatasetSummary(
        name, dataset.format, dataset.fingerprint, splits, tuple(notes), len(dataset.problems)
    )


def _inspect_host(workers: str) -> HostInfo:
    versions = {}
    for package in PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    return HostInfo(
        machine=get_machine_name(),
        cores=psutil.cpu_count(),
        memory_gb=round(psutil.virtual_memory().total / 2**30),
        system=f"{platform.system()} {platform.machine()}",
        workers=workers,
        versions=versions | {"Python": platform.python_version()},
    )

"""The files of a study that become MLflow artifacts."""

from pathlib import Path

from ...pipelines.models.deployment import AS_TRAINED
from ...pipelines.models.metadata import METADATA_FILE, WEIGHTS_FILE
from ...pipelines.runtimes import registry
from ..analysis.results import Result
from ..storage.study_storage import StudyStorage

REPORT_PATTERNS = "report.html", "*.csv", "*.md", "*.tex", "*.png", "*.pdf"


def list_report_files(study: StudyStorage) -> list[Path]:
    """Return the files directly in the directory of `study` that match `REPORT_PATTERNS`."""
    paths = sorted(study.directory.iterdir())
    return [path for path in paths if any(map(path.match, REPORT_PATTERNS)) and path.is_file()]


def list_model_files(study: StudyStorage, result: Result) -> list[Path]:
    """Return the existing model files of `result` in `study`, or none unless it is finished."""
    if result.status != "finished" or result.trial is None:
        return []
    if result.deployment != AS_TRAINED:
        return list_runtime_files(study, result)
    paths = (study.get_model_path(result.trial) / name for name in (WEIGHTS_FILE, METADATA_FILE))
    return [path for path in paths if path.exists()]


def list_runtime_files(study: StudyStorage, result: Result) -> list[Path]:
    """Return the files that a runtime loads for `result`, or none if they have not been built."""
    if result.trial is None:
        return []
    path = study.get_model_path(result.trial) / result.deployment.file_name
    return [file for file in registry.list_model_files(path) if path.exists() and file.exists()]


def link_or_copy(source: Path, destination: Path) -> None:
    """Replace `destination` with a hard link to `source`, or else with a copy."""
    destination.parent.mkdir(parents=True, exist_ok=True)
    destination.unlink(missing_ok=True)
    try:
        destination.hardlink_to(source)
    except OSError:  # exFAT and many network drives have no hard links
        source.copy(destination)

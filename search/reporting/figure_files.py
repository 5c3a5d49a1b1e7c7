"""The files and captions of an ablation's figures, which are numbered as in the paper."""

from pathlib import Path

from ..storage.study_storage import StudyStorage

CAPTIONS = {
    4: "Training time, power and energy, relative to the baseline",
    5: "Inference time, power and energy, relative to the baseline",
    6: "Training curves",
    7: "Sample detections",
}


def get_figure_path(study: StudyStorage, number: int) -> Path:
    return study.directory / f"figure{number}.png"


def list_saved_figures(study: StudyStorage) -> dict[Path, str]:
    """Return the captions of the figures of `study` that exist, by path."""
    captions = {get_figure_path(study, number): caption for number, caption in CAPTIONS.items()}
    return {path: caption for path, caption in captions.items() if path.exists()}

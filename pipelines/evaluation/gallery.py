"""A contact sheet of a model's worst errors."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from ..data.config import DEFAULT_PREPROCESSING, Preprocessing
from ..data.visualization import SheetCell, render_sheet
from .results import Assessment, DetectionError


def draw_error_gallery(
    assessment: Assessment, preprocessing: Preprocessing = DEFAULT_PREPROCESSING
) -> NDArray[np.uint8]:
    """Return an RGB grid (H, W, 3) of the errors in an `assessment` from `score_model`.

    `preprocessing` is the dataset's. There must be at least one error.
    """
    names = [accuracy.name for accuracy in assessment.classes]
    cells = [_build_cell(error, names) for error in assessment.errors]
    return render_sheet(cells, preprocessing)


def _build_cell(error: DetectionError, names: Sequence[str]) -> SheetCell:
    path, label = Path(error.image or ""), error.actual if error.kind == "miss" else error.predicted
    title = "missed" if error.kind == "miss" else "false positive"
    return SheetCell(
        path, f"{title}: {path.name}", [error.xyxy], [label or 0], [error.describe(names)]
    )

"""False positives on frames that are known to hold no object."""

import heapq
import warnings
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from ..data.config import DEFAULT_PREPROCESSING
from ..data.files import UnreadableFileError
from ..data.visualization import SheetCell, render_sheet
from .detectors import open_detector, select_own_classes
from .frames import iter_labeled_images, iter_source_images
from .options import DEFAULT_OPTIONS, ModelOptions
from .predict import Detection, Prediction, format_source_name
from .sources import Sources, list_sources

WORST_COUNT = 12


class FalsePositives(Struct, frozen=True):
    """The result of `count_false_positives`. Its field names are keys of `eval --json`."""

    image_count: int
    images_with_false_positives: int
    false_positives: int
    false_positives_per_image: float
    by_class: dict[str, int]
    worst: list[Prediction]  # the images with the highest scores

    def draw_gallery(self) -> NDArray[np.uint8] | None:
        """Return an RGB grid of the `worst` that are image files, or None if there is none."""
        classes = list(self.by_class)
        cells = [
            SheetCell(
                Path(prediction.image),
                Path(prediction.image).name,
                [box.xyxy for box in prediction.boxes],
                [classes.index(box.label) for box in prediction.boxes],
                [f"{box.label} {box.score:.2f}" for box in prediction.boxes],
            )
            for prediction in self.worst
            if prediction.frame is None
        ]
        return render_sheet(cells, DEFAULT_PREPROCESSING) if cells else None


def count_false_positives(
    model: Path,
    sources: Sources,
    *,
    classes: Sequence[str] | None = None,
    options: ModelOptions = DEFAULT_OPTIONS,
    device: str | None = None,
    on_skip: Callable[[str], None] = warnings.warn,
) -> FalsePositives:
    """Count the detections of `model`, at its own thresholds, on empty images and video frames.

    The arguments are those of `label_images`.

    Raises:
        InputError: A source or a class is unknown, or no file is readable.
    """
    files = list_sources(sources, None).values()
    selection = select_own_classes(open_detector(model, options, device), classes)
    counts, errors, worst, image_count, positive_count = Counter[str](), [], [], 0, 0
    for outcome in iter_labeled_images(selection, iter_source_images(files)):
        if isinstance(outcome, UnreadableFileError):
            errors.append(outcome)
            continue
        rows = zip(*(column.tolist() for column in outcome.detections), strict=True)
        boxes = [Detection(selection.classes[label], score, xyxy) for xyxy, score, label in rows]
        image_count, positive_count = image_count + 1, positive_count + bool(boxes)
        counts.update(box.label for box in boxes)
        if boxes:
            path, frame_index, _ = outcome.source
            worst.append(Prediction(format_source_name(path), boxes, frame_index))
            worst = heapq.nlargest(WORST_COUNT, worst, key=lambda each: each.boxes[0].score)
    if not image_count:
        raise errors[0]
    for error in errors:
        on_skip(str(error))
    total = counts.total()
    return FalsePositives(
        image_count, positive_count, total, total / image_count, dict(counts), worst
    )

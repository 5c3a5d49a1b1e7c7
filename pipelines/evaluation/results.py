"""Evaluation results, which can be read without torch or NumPy. Their field names are stored."""

from collections.abc import Sequence
from typing import Literal

from msgspec import Struct

CURVE_RECALLS = tuple(step / 20 for step in range(21))  # the x-axis of a stored precision curve

Xyxy = tuple[float, float, float, float]  # x1, y1, x2, y2 in source pixels


class Accuracy(Struct, frozen=True):
    """COCO mAP, and precision and recall at IoU 0.5 for scores of at least `min_score`."""

    map50: float
    map50_95: float
    precision: float
    recall: float
    min_score: float


class OperatingPoint(Struct, frozen=True, array_like=True):
    """One class's precision and recall at IoU 0.5, for scores of at least `min_score`."""

    min_score: float
    precision: float
    recall: float


class ClassAccuracy(Struct, frozen=True):
    """The average precision of one class, and its precision and recall at `min_score`."""

    name: str
    boxes: int  # the ground truth count
    ap50_95: float | None  # None without ground truth
    precisions: tuple[float, ...]  # at IoU 0.5 and CURVE_RECALLS; empty without ground truth
    min_score: float | None = None  # None in format version 1, like the fields below
    precision: float | None = None  # None without detections
    recall: float | None = None  # None without ground truth
    operating_points: tuple[OperatingPoint, ...] = ()  # the first to reach each percent of recall


class ConfusionCount(Struct, frozen=True):
    """A cell of the confusion matrix. The labels are class indices, and None is the background."""

    actual: int | None
    predicted: int | None
    count: int


class DetectionError(Struct, frozen=True):
    """A false positive, or a missed object. The labels are as in `ConfusionCount`."""

    kind: Literal["false_positive", "miss"]
    index: int  # of the image in its split
    xyxy: Xyxy
    actual: int | None
    predicted: int | None
    score: float | None = None  # of a false positive
    image: str | None = None  # its path; a study does not store it

    def describe(self, class_names: Sequence[str]) -> str:
        """Return a caption, such as `car 0.91, labeled truck` or `bus, detected as truck`."""
        actual, predicted = (
            None if i is None else class_names[i] for i in (self.actual, self.predicted)
        )
        if self.kind == "miss":
            return f"{actual}, detected as {predicted}" if predicted else str(actual)
        return f"{predicted} {self.score:.2f}" + (f", labeled {actual}" if actual else "")


class SizeAccuracy(Struct, frozen=True):
    """The mean average precision on one of COCO's area ranges."""

    name: str  # small, medium or large
    boxes: int  # the ground truth count
    ap50_95: float | None  # None without ground truth


class EmptyImageErrors(Struct, frozen=True):
    """Counts of false alarms: detections of at least `min_score` on images without ground truth."""

    empty_images: int
    images_with_alarms: int
    alarms: int


class PredictedBox(Struct, frozen=True):
    """One detection. `label` is a class index."""

    label: int
    score: float
    xyxy: Xyxy


class SampleDetections(Struct, frozen=True):
    """The highest-scoring detections of at least `min_score` on one `SampleImage`."""

    index: int  # of the image in its split
    boxes: tuple[PredictedBox, ...]


class Assessment(Struct, frozen=True):
    """The evaluation of one model on one split, with 95% bootstrap intervals over images."""

    accuracy: Accuracy
    map50_interval: tuple[float, float]
    map50_95_interval: tuple[float, float]
    classes: tuple[ClassAccuracy, ...]  # indexed by label
    sizes: tuple[SizeAccuracy, ...]
    precisions: tuple[float, ...]  # the mean of the classes' curves
    false_alarms: EmptyImageErrors
    samples: tuple[SampleDetections, ...]
    image_count: int | None = None
    # Images excluded because the model was trained on them or on near-duplicates. None if unknown.
    excluded_image_count: int | None = None
    confusion: tuple[ConfusionCount, ...] = ()  # the cells above zero
    errors: tuple[DetectionError, ...] = ()  # the worst of each kind
    notes: tuple[str, ...] = ()  # caveats, for another tool's model


class GroundTruthBox(Struct, frozen=True):
    """One annotation. `label` is a class index."""

    label: int
    xyxy: Xyxy
    ignored: bool  # a difficult or crowd box


class SampleImage(Struct, frozen=True):
    """A JPEG thumbnail. `width`, `height` and `boxes` are in pixels of the source image."""

    index: int  # of the image in its split
    name: str
    width: int
    height: int
    jpeg: bytes
    boxes: tuple[GroundTruthBox, ...]

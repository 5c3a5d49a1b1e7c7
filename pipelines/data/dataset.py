"""The format-independent representation of a dataset."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from .config import DEFAULT_PREPROCESSING, DataChoice, Preprocessing

if TYPE_CHECKING:
    from .membership import SplitMembership

THUMBNAIL_SIDE = 32
BOX_FIELDS = "boxes", "labels", "difficult", "crowd"  # the arrays of `Sample` with a row per box


@dataclass(frozen=True, slots=True, eq=False)
class Sample:
    """One image and its objects. Sizes and boxes are in pixels of the upright image."""

    image: Path
    width: int
    height: int
    boxes: NDArray[np.float32]  # (N, 4) as x1, y1, x2, y2; inside the image, with positive area
    labels: NDArray[np.int64]  # (N,) indices into Dataset.classes
    difficult: NDArray[np.bool_]  # (N,) as Pascal VOC defines it
    crowd: NDArray[np.bool_]  # (N,) as COCO defines it
    digest: int = 0  # a 64-bit hash of the pixels
    thumbnail: bytes = field(default=bytes(THUMBNAIL_SIDE**2), repr=False)  # square, grayscale

    def select_boxes(self, mask: NDArray[np.bool_]) -> Sample:
        """Return a copy with only the boxes where `mask` is true."""
        return replace(self, **{name: getattr(self, name)[mask] for name in BOX_FIELDS})


Splits = dict[str, list[Sample]]


def get_scored_classes(samples: Iterable[Sample]) -> set[int]:
    """Return the class ids with a box in `samples` that is neither difficult nor a crowd."""
    return {label for s in samples for label in s.labels[~(s.difficult | s.crowd)].tolist()}


@dataclass(frozen=True, slots=True)
class Problem:
    """The location of a skipped box or image, and the reason for skipping it."""

    file: str
    line: int | None
    message: str

    def __str__(self) -> str:
        return f"{self.file}{f':{self.line}' if self.line else ''}: {self.message}"


@dataclass(frozen=True, eq=False)
class Dataset:
    """A validated dataset.

    Attributes:
        name: A short name, used to name studies.
        format: The annotation format, or several joined by "+".
        classes: The class names, indexed by `Sample.labels`.
        splits: The samples of "train", "val" and "test". Empty splits are omitted.
        problems: The boxes and images that were skipped.
        notes: Messages for the user, such as that a validation split was created.
        fingerprint: A hash of the images, labels and splits. It does not depend on their location.
        preprocessing: The conversion to 8-bit RGB, fitted to the training images.
        source: The arguments that load this dataset again.
        automatic_validation: The digests of the validation images that lpsearch selected.
        model_label_digest: A hash of the model-labelled training images, if it also has labeled
            images. `fingerprint` covers only the latter.
        inherited: The training images of parents and teachers, and the held-out ones that were
            excluded for that reason.
    """

    name: str
    format: str
    classes: tuple[str, ...]
    splits: Splits
    problems: tuple[Problem, ...]
    notes: tuple[str, ...]
    fingerprint: str
    preprocessing: Preprocessing = DEFAULT_PREPROCESSING
    source: DataChoice | None = None
    automatic_validation: frozenset[int] = frozenset()
    model_label_digest: str | None = None
    inherited: SplitMembership | None = None

"""Pseudo-labeling: a teacher labels images for a student (Xie et al., 2020, arXiv:1911.04252)."""

import random
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from ..data.annotations import Box
from ..data.dataset import Sample
from ..data.files import UnreadableFileError
from ..data.model_labels import LINES_FILE, encode_label_line, iter_label_lines
from ..data.split_labels import SplitLabels, stack_labels
from ..evaluation.metrics import match_split
from ..utils.serialization import compute_digest
from .detectors import ClassSelection
from .evaluate import detect_samples
from .frames import SourceImage, iter_labeled_images, iter_source_images

# A box from this fraction of its class's threshold is uncertain, and is not learned as background.
UNCERTAIN_SCORE_FRACTION = 0.5
MAX_THRESHOLD_IMAGES = 300  # enough for a threshold, and a large teacher takes seconds for each
MIN_THRESHOLD_BOXES = 10  # a class with fewer gets the threshold that is best for all classes
FRAME_DIRECTORY = "frames"


def choose_thresholds(
    selection: ClassSelection, validation: Sequence[Sample]
) -> NDArray[np.float64]:
    """Return the score threshold with the best F1 on `validation`, for each class."""
    labeled = sorted(validation, key=lambda sample: (not len(sample.labels), sample.digest))
    samples = labeled[:MAX_THRESHOLD_IMAGES]
    matches = match_split(SplitLabels(stack_labels(samples)), detect_samples(selection, samples))
    thresholds = np.full(len(selection.classes), matches.compute_accuracy().min_score)
    for label, own in matches.classes.items():
        if own.ground_truth_count >= MIN_THRESHOLD_BOXES and own.true_positives[0].any():
            scores, precisions, recalls = own.compute_operating_points()
            f1 = precisions * recalls / (precisions + recalls).clip(min=1e-9)
            thresholds[label] = scores[f1.argmax()]
    return thresholds


def write_model_labels(
    selection: ClassSelection,
    thresholds: NDArray[np.float64],
    files: Sequence[Path],
    directory: Path,
    deadline: float,
    on_progress: Callable[[int], None],
    on_skip: Callable[[str], None],
) -> int:
    """Label `files` in a seeded random order, and append the lines to those in `directory`.

    Args:
        selection: The teacher.
        thresholds: For each class, the score from which a box is an object.
        files: Images and videos, with absolute paths. Images that have a line are skipped.
        directory: The label directory.
        deadline: The `time.monotonic()` at which to stop.
        on_progress: Called with the number of files that have been reached.
        on_skip: Called with the error message of each unreadable file.

    Returns:
        The number of files that were reached.
    """
    (directory / FRAME_DIRECTORY).mkdir(parents=True, exist_ok=True)
    (directory / LINES_FILE).touch()
    lines = (encode_label_line(*line) for line in iter_label_lines(directory))
    byte_count, done = sum(map(len, lines)), {image for image, _ in iter_label_lines(directory)}
    ranks = {file: rank for rank, file in enumerate(random.Random(0).sample(files, len(files)), 1)}
    images = (
        image
        for image in iter_source_images(ranks)
        if isinstance(image, UnreadableFileError) or _get_image_name(image) not in done
    )
    selection.set_thresholds(UNCERTAIN_SCORE_FRACTION * thresholds)
    with (directory / LINES_FILE).open("ab") as output:
        output.truncate(byte_count)  # a kill may have left part of a line
        for outcome in iter_labeled_images(selection, images):
            if isinstance(outcome, UnreadableFileError):
                on_skip(str(outcome))
                continue
            source, (corners, scores, labels), _ = outcome
            if source.pixels is not None:
                source.save_frame(directory / _get_image_name(source))
            rows = zip(
                labels.tolist(),
                corners.astype(float).round(1).tolist(),
                (scores < thresholds[labels]).tolist(),
                strict=True,
            )
            boxes = [
                Box(selection.classes[label], xyxy, crowd=flag)
                for label, xyxy, flag in rows
                if min(xyxy[2] - xyxy[0], xyxy[3] - xyxy[1]) > 1
            ]
            output.write(encode_label_line(_get_image_name(source), boxes))
            output.flush()
            on_progress(ranks[source.path])
            if time.monotonic() > deadline:
                return ranks[source.path]
    return len(files)


def _get_image_name(image: SourceImage) -> str:
    """Return the path of an image, or of a frame's copy relative to the label directory."""
    if image.frame_index is None:
        return str(image.path)
    return f"{FRAME_DIRECTORY}/{compute_digest(bytes(image.path))}_{image.frame_index:07}.jpg"

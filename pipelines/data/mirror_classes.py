"""Detects pairs of classes that horizontal flip augmentation would make indistinguishable.

Two kernel ridge classifiers are cross-validated on the boxes of a class pair. The antisymmetric
one assumes that a flip swaps the classes. The symmetric one assumes that a flip keeps the class, as
training with flips does. The pair is reported if the first is accurate and the second near chance.
"""

import re
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import combinations
from statistics import NormalDist

import cv2
import numpy as np
from numpy.typing import NDArray

from .config import Preprocessing
from .dataset import Dataset, Sample
from .image_metadata import THREAD_COUNT
from .images import read_image

# Features have the shape (box_count, 2, feature_count): each box as it is, then flipped.
Floats = NDArray[np.floating]

TOTAL_BOX_BUDGET = 2000  # divided among the classes, within BOXES_PER_CLASS_RANGE
BOXES_PER_CLASS_RANGE = 24, 96
MIN_BOX_COUNT = 8  # classes with fewer boxes are compared by name only
MAX_PAIR_COUNT = 32  # cross-validated pairs per feature set
MAX_DECODE_SIDE = 640
CROP_SIDE = 48  # a multiple of GRID_SIDE
CROP_MARGIN = 0.1  # per side, as a fraction of the box size
GRID_SIDE = 6
ORIENTATIONS = np.linspace(0, np.pi, 8, endpoint=False, dtype=np.float32)
POSITION_WEIGHT, SHAPE_WEIGHT, COLOR_WEIGHT = 0.15, 0.1, 0.35  # the histograms have unit norm
FOLD_COUNT = 5
RIDGE_PENALTY = 0.1
MIN_R_SQUARED = 0.2  # of the antisymmetric classifier
# Feature columns, and the minimum fraction of that R squared which flips must remove. It is higher
# with position, which also separates classes whose distinct appearance is hard to learn.
FEATURE_SETS = (slice(2, None), 0.7), (slice(None), 0.85)
SIGNIFICANCE_LEVEL = 1e-3  # for all pairs together


def find_mirror_classes(dataset: Dataset) -> tuple[str, str] | None:
    """Return two classes of `dataset` that horizontal flips would confuse, or None.

    Only the training split is used, and the result is deterministic. A pair qualifies if its names
    differ only by "left" and "right", or if its boxes mirror each other in appearance or position.

    Raises:
        UnreadableFileError: A sampled training image cannot be decoded.
    """
    samples = sorted(dataset.splits["train"], key=lambda sample: str(sample.image))
    labels = np.concatenate([np.where(sample.crowd, -1, sample.labels) for sample in samples])
    box_counts = np.bincount(labels[labels >= 0], minlength=len(dataset.classes))
    if pair := _match_names([dataset.classes[label] for label in np.flatnonzero(box_counts)]):
        return pair

    eligible = np.flatnonzero(box_counts >= MIN_BOX_COUNT)
    if len(eligible) < 2:
        return None
    limit = int(np.clip(TOTAL_BOX_BUDGET // len(eligible), *BOXES_PER_CLASS_RANGE))
    indices = [_subsample(np.flatnonzero(labels == label), limit) for label in eligible]
    selected = np.sort(np.concatenate(indices))
    features = _extract_features(samples, selected, dataset.preprocessing)
    class_features = [features[labels[selected] == label] for label in eligible]
    # Bonferroni correction for every pair in both feature sets.
    min_t_statistic = -NormalDist().inv_cdf(SIGNIFICANCE_LEVEL / len(eligible) ** 2)
    for columns, min_lost_fraction in FEATURE_SETS:
        groups = [group[..., columns] for group in class_features]
        for first, second in _rank_pairs(groups)[:MAX_PAIR_COUNT]:
            pair = groups[first], groups[second]
            r_squared, lost_fraction, t_statistic = _measure_flip_loss(*pair)
            is_large = r_squared >= MIN_R_SQUARED and lost_fraction >= min_lost_fraction
            if is_large and t_statistic >= min_t_statistic:
                return dataset.classes[eligible[first]], dataset.classes[eligible[second]]
    return None


def _match_names(names: list[str]) -> tuple[str, str] | None:
    """Return two of `names` that differ only by "left" and "right", case and separators."""
    keys = {re.sub(r"[\W_]", "", name.casefold()): name for name in names}
    for key, name in keys.items():
        if "left" in key and (opposite := keys.get(key.replace("left", "right"))):
            return name, opposite
    return None


def _subsample[T: np.generic](rows: NDArray[T], limit: int) -> NDArray[T]:
    """Return at most `limit` evenly spaced `rows`."""
    return rows[np.linspace(0, len(rows), min(limit, len(rows)), endpoint=False, dtype=int)]


def _extract_features(
    samples: list[Sample], selected: NDArray[np.intp], preprocessing: Preprocessing
) -> Floats:
    """Return features of the boxes at the sorted indices `selected`, counted across `samples`."""
    offsets = np.cumsum([0, *(len(sample.boxes) for sample in samples)])
    sample_indices = np.searchsorted(offsets, selected, side="right") - 1

    def extract_image_features(index: int) -> list[Floats]:
        indices = selected[sample_indices == index] - offsets[index]
        return list(_iter_box_features(samples[index], indices, preprocessing))

    with ThreadPoolExecutor(THREAD_COUNT) as pool:
        return np.concatenate(list(pool.map(extract_image_features, np.unique(sample_indices))))


def _iter_box_features(
    sample: Sample, indices: NDArray[np.intp], preprocessing: Preprocessing
) -> Iterator[Floats]:
    """Yield the features of each of `sample.boxes[indices]`: two of position, then appearance."""
    boxes = sample.boxes[indices].reshape(-1, 2, 2)
    sizes = boxes[:, 1] - boxes[:, 0]
    longer_side = CROP_SIDE * max(sample.width, sample.height) / sizes.min()
    image = read_image(sample.image, int(min(longer_side, MAX_DECODE_SIDE)), preprocessing)
    scale = np.divide(image.shape[1::-1], (sample.width, sample.height))
    mean_x = sample.boxes[:, ::2].mean()
    for (start, end), size in zip(boxes, sizes, strict=True):
        left, top = ((start - CROP_MARGIN * size) * scale).clip(0).astype(int)
        right, bottom = np.ceil((end + CROP_MARGIN * size) * scale).astype(int)
        crop = image[top:bottom, left:right]
        crop = cv2.resize(crop, (CROP_SIDE,) * 2, interpolation=cv2.INTER_AREA) / np.float32(255)
        # The offset from the image's other boxes identifies parts of an object that moves.
        x = (start[0] + end[0]) / 2
        x_offsets = 8 * (x / sample.width - 0.5), 2 * (x - mean_x) / size[0]
        position = POSITION_WEIGHT * np.tanh(x_offsets)
        shape = SHAPE_WEIGHT * np.log([size[0] / size[1], size.prod() ** 0.25])
        histograms, colors = _compute_orientation_histograms(crop), _pool_cells(crop)
        colors = COLOR_WEIGHT * colors / GRID_SIDE
        # A flip reverses the grid's columns and maps each orientation to its negative.
        flipped = histograms[:, ::-1, -np.arange(len(ORIENTATIONS))]
        original = np.concatenate([position, shape, histograms, colors], axis=None)
        mirrored = np.concatenate([-position, shape, flipped, colors[:, ::-1]], axis=None)
        yield np.stack([original, mirrored])


def _pool_cells(crop: Floats) -> Floats:
    """Return the mean of each channel of `crop` in each grid cell."""
    return crop.reshape((GRID_SIDE, CROP_SIDE // GRID_SIDE) * 2 + (-1,)).mean(axis=(1, 3))


def _compute_orientation_histograms(crop: Floats) -> Floats:
    """Return a unit-norm grid of unsigned gradient orientation histograms for the RGB `crop`."""
    dx, dy = cv2.Sobel(crop, -1, 1, 0), cv2.Sobel(crop, -1, 0, 1)
    # The structure tensor combines the channels, so that the object's color has no effect.
    cosine, sine = np.vecdot(dx, dx) - np.vecdot(dy, dy), 2 * np.vecdot(dx, dy)
    weights = np.cos(np.arctan2(sine, cosine)[..., None] - 2 * ORIENTATIONS).clip(0) ** 4
    histograms = _pool_cells(weights * np.hypot(sine, cosine)[..., None] ** 0.5)
    totals = histograms.sum(axis=2, keepdims=True)
    histograms = np.sqrt(histograms / (totals + 0.3 * totals.mean() + 1e-6))  # local contrast
    return histograms / (np.linalg.norm(histograms) + 1e-6)


def _rank_pairs(groups: list[Floats]) -> list[tuple[int, int]]:
    """Return index pairs of `groups`, first those whose means a flip brings closest together."""
    means = np.stack([group.mean(axis=0) for group in groups])
    distances = np.stack([np.linalg.norm(means - mean[0], axis=2) for mean in means]) + 1e-6
    ratios = distances[..., 1] / distances[..., 0]
    return sorted(combinations(range(len(groups)), 2), key=lambda pair: ratios[pair])


def _measure_flip_loss(first: Floats, second: Floats) -> tuple[float, float, float]:
    """Cross-validate classifiers of the features `first` against `second`.

    Returns the antisymmetric classifier's R squared, the fraction of it that the symmetric one
    loses, and the paired t statistic of that loss.
    """
    count = min(len(first), len(second))
    features = np.concatenate([_subsample(first, count), _subsample(second, count)])
    original, views = features[:, 0], features.transpose(1, 2, 0)
    norms = np.vecdot(original, original)
    distances = norms[:, None] + norms - 2 * original @ views
    kernel, flipped_kernel = np.exp(-distances / (distances.mean() + 1e-6))
    errors = _cross_validate((kernel - flipped_kernel) / 2)
    flip_errors = _cross_validate((kernel + flipped_kernel) / 2)
    losses = (flip_errors if flip_errors.mean() < 1 else 1) - errors  # chance has an error of 1
    r_squared, mean_loss = float(1 - errors.mean()), float(losses.mean())
    standard_error = losses.std(ddof=1) / len(losses) ** 0.5
    return r_squared, mean_loss / max(r_squared, 1e-6), mean_loss / (standard_error + 1e-6)


def _cross_validate(kernel: Floats) -> Floats:
    """Return held-out squared errors, with target 1 for the first half of `kernel`, else -1.

    Folds are contiguous in file name order, because adjacent images may be near-duplicate frames.
    """
    count = len(kernel) // 2
    targets, folds = np.repeat([1, -1], count), np.tile(np.arange(count) * FOLD_COUNT // count, 2)
    inverse = np.linalg.inv(kernel + RIDGE_PENALTY * np.eye(len(kernel)))
    residuals = np.linalg.solve(inverse * (folds[:, None] == folds), inverse @ targets)
    return ((targets - residuals).clip(-1, 1) - targets) ** 2

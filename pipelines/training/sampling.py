"""Repeat-factor sampling, which shows rare classes more often (Gupta et al., arXiv 1908.03195)."""

import numpy as np
from numpy.typing import NDArray

from ..data.split_labels import SplitLabels

DEFAULT_REPEAT_THRESHOLD = 0.5  # of `study` and `train`; an ablation samples uniformly
MAX_REPEAT_FACTOR = 5  # so that a few images of a very rare class are not memorized


def compute_repeat_factors(split: SplitLabels, threshold: float) -> NDArray[np.float64]:
    """Return the relative sampling frequency of each image in `split`.

    A class in the fraction f of the images with objects has the factor sqrt(`threshold` / f), or
    at least 1. An image has the largest factor of its classes. Images without objects have the
    mean factor, so their fraction of the samples does not change.
    """
    has_class = np.zeros((len(split), split.labels.max(initial=0) + 1), bool)
    has_class[split.box_images[~split.crowd], split.labels[~split.crowd]] = True
    has_object = has_class.any(1)
    class_factors = np.sqrt(threshold * has_object.sum() / has_class.sum(0).clip(min=1))
    factors = (has_class * class_factors).max(1).clip(1, MAX_REPEAT_FACTOR)
    return np.where(has_object, factors, factors[has_object].mean())


def sample_image_indices(
    factors: NDArray[np.float64], shape: tuple[int, int], rng: np.random.Generator
) -> NDArray[np.int64]:
    """Draw image indices of `shape` (samples, tiles), in proportion to the repeat `factors`.

    The first tiles are drawn without replacement from a list with each image `factors` times.
    """
    if (factors == 1).all():
        indices, repeated = rng.integers(len(factors), size=shape), np.arange(len(factors))
    else:
        indices = rng.choice(len(factors), shape, p=factors / factors.sum())
        counts = (factors + rng.random(len(factors))).astype(int)  # stochastic rounding
        repeated = np.repeat(np.arange(len(factors)), counts)
    indices[:, 0] = np.resize(rng.permutation(repeated), len(indices))
    return indices

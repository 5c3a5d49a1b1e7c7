"""Exclusion of a model's training images from evaluation, to prevent data leakage."""

from itertools import compress

import numpy as np

from .dataset import Dataset, Sample
from .membership import SplitMembership
from .near_duplicates import group_near_duplicates
from .path_names import get_natural_sort_key

ALL_IMAGES_SPLIT = "all"  # the only split of a dataset that defines none


def is_automatic_split(dataset: Dataset, split: str) -> bool:
    """Return whether lpsearch selects the images of `split`, as `dataset` does not define it."""
    return split == ALL_IMAGES_SPLIT or (split == "val" and bool(dataset.automatic_validation))


def select_unseen_samples(
    dataset: Dataset, split: str, membership: SplitMembership
) -> tuple[list[Sample], int]:
    """Select the samples of `split` of `dataset` that are not training images in `membership`.

    In an automatic split, near-duplicates of training images are excluded too, and the model's own
    validation images are included even if the current split assigns them to "train".

    Returns:
        The selected samples, and the number of excluded ones.
    """
    candidates = dataset.splits[split]
    if not is_automatic_split(dataset, split):
        is_excluded = membership.find_training_images(candidates)
        return list(compress(candidates, ~is_excluded)), int(is_excluded.sum())

    samples = candidates if split == ALL_IMAGES_SPLIT else dataset.splits["train"] + candidates
    samples = sorted(samples, key=lambda sample: get_natural_sort_key(sample.image.as_posix()))
    is_excluded = is_training = membership.find_training_images(samples)
    is_validation = membership.contains("val", samples)
    if is_training.any() and not (is_training | is_validation).all():
        groups = group_near_duplicates(samples)
        is_excluded = is_training | (np.isin(groups, groups[is_training]) & ~is_validation)
    candidate_set = set(candidates)
    is_candidate = np.array([sample in candidate_set for sample in samples]) | is_validation
    excluded_count = int((is_candidate & is_excluded).sum())
    return list(compress(samples, is_candidate & ~is_excluded)), excluded_count

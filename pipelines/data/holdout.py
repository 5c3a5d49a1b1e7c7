"""Selection of validation images for a dataset that has no validation split.

Near-duplicates form a group, and a hash of each group's first image determines its split. Adding
images therefore reassigns no other image, unless a split would otherwise lack images or a class.
"""

import hashlib
import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from itertools import product
from typing import NamedTuple

import numpy as np

from .copy_names import MAX_COPY_COUNT, find_derived_names, get_source_name, is_marked_copy
from .dataset import Sample, get_scored_classes
from .near_duplicates import MIN_NEIGHBOR_CORRELATION, group_near_duplicates, stack_thumbnails

VALIDATION_FRACTION = 0.2
MIN_FRACTION, MAX_FRACTION = 0.1, 0.5  # bounds on the actual validation fraction
SEGMENT_COUNT = 10  # per group that is too large to assign to one split
MAX_GAP_LENGTH, MIN_GAP_SHIFT = 12, 0.9  # in frames, and in frame widths


class Holdout(NamedTuple):
    """The result of `select_validation`.

    Attributes:
        validation: The indices of the validation images. Empty if no split is possible.
        gap: The indices of frames that overlap validation frames and belong to neither split.
        is_sequential: Whether a group was too large for one split, so that its end was held out.
    """

    validation: set[int]
    gap: set[int]
    is_sequential: bool


class _Group(NamedTuple):
    priority: float  # from 0 to 1; groups below VALIDATION_FRACTION are held out
    indices: list[int]


def select_validation(samples: Sequence[Sample]) -> Holdout:
    """Hold out about a fifth of `samples`, which are in natural order of their paths."""
    members = defaultdict(list)
    for index, group_id in enumerate(group_near_duplicates(samples).tolist()):
        members[group_id].append(index)
    derived = find_derived_names([sample.image for sample in samples])
    name_counts = Counter(get_source_name(sample.image) for sample in samples)

    def hash_group(indices: list[int]) -> _Group:
        first = min(indices, key=lambda i: i in derived or is_marked_copy(samples[i].image))
        # Without the original, hash the source name, so that new copies do not change the split.
        name = get_source_name(samples[first].image)
        if is_marked_copy(samples[first].image) and name_counts[name] <= MAX_COPY_COUNT:
            name_hash = hashlib.sha256(name.encode(errors="replace")).digest()[:8]
            return _Group(int.from_bytes(name_hash) / 2**64, indices)
        return _Group(samples[first].digest / 2**64, indices)

    groups = [hash_group(indices) for indices in members.values()]
    validation = _select_groups(samples, groups)
    if len(validation) >= MIN_FRACTION * len(samples):
        return Holdout(validation, set(), is_sequential=False)
    segments = [segment for group in groups for segment in _segment_group(samples, group)]
    validation = _select_groups(samples, segments)
    return Holdout(validation, _find_gap(samples, validation), is_sequential=True)


def _segment_group(samples: Sequence[Sample], group: _Group) -> list[_Group]:
    """Split `group` into consecutive segments if it exceeds `MIN_FRACTION` of `samples`.

    The last segments are held out first, so that appending frames moves none into validation.
    """
    if len(group.indices) <= MIN_FRACTION * len(samples):
        return [group]
    segments, first_segments = defaultdict(list), {}
    for rank, index in enumerate(group.indices):
        segment = rank * SEGMENT_COUNT // len(group.indices)
        segments[first_segments.setdefault(samples[index].digest, segment)].append(index)
    return [_Group(1 - (key + 0.5) / SEGMENT_COUNT, indices) for key, indices in segments.items()]


def _select_groups(samples: Sequence[Sample], groups: list[_Group]) -> set[int]:
    """Return the indices of whole `groups`, with every class in both splits if possible."""
    groups = sorted(groups)
    classes = [get_scored_classes(samples[index] for index in group.indices) for group in groups]
    train_counts = Counter(label for labels in classes for label in labels)
    validation: set[int] = set()
    validation_classes: set[int] = set()

    def select_group(group: _Group, group_classes: set[int]) -> None:
        if (
            group.indices[0] not in validation
            and len(validation) + len(group.indices) <= MAX_FRACTION * len(samples)
            and all(train_counts[label] > 1 for label in group_classes)
        ):
            validation.update(group.indices)
            validation_classes.update(group_classes)
            train_counts.subtract(group_classes)

    min_count = math.ceil(MIN_FRACTION * len(samples))
    for group, group_classes in zip(groups, classes, strict=True):
        is_needed = len(validation) < min_count or not group_classes <= validation_classes
        if group.priority < VALIDATION_FRACTION or is_needed:
            select_group(group, group_classes)
    return validation if validation_classes else set()


def _find_gap(samples: Sequence[Sample], validation: set[int]) -> set[int]:
    """Return the frames of a moving camera that overlap an adjacent `validation` frame."""
    from .thumbnail_matching import align_thumbnails

    gap: set[int] = set()
    max_length = min(MAX_GAP_LENGTH, len(samples) // 3)
    for edge, step in product(validation, (-1, 1)):
        frames = [edge]
        while len(frames) <= max_length and (index := frames[-1] + step) not in validation:
            if not 0 <= index < len(samples):
                break
            frames.append(index)
        if len(frames) > 1:
            thumbnails = stack_thumbnails([samples[index] for index in frames])
            correlations, shifts = align_thumbnails(thumbnails[:-1], thumbnails[1:])
            shifts = shifts[np.minimum.accumulate(correlations) >= MIN_NEIGHBOR_CORRELATION]
            if shifts.any():
                gap.update(frames[1 : 1 + np.count_nonzero(shifts.cumsum() < MIN_GAP_SHIFT)])
    return gap

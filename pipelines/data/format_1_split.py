"""The automatic validation split of format version 1, which stored no split membership.

Studies and models in that format recompute their split with this. Its results must never change.
"""

import math
import random
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import product

import numpy as np
from numpy.typing import NDArray

from .dataset import Sample, get_scored_classes
from .image_metadata import FORMAT_1_THUMBNAIL_SIDE as SIDE
from .near_duplicates import Indices, link_equal_keys, merge_groups, stack_thumbnails

Floats = NDArray[np.float32]

SEED = 0  # independent of the training seed, so that every run has the same validation images
VAL_FRACTION = 0.2
MIN_VAL_FRACTION, MAX_VAL_FRACTION = 0.05, 0.6  # bounds on the actual validation fraction
SEGMENT_COUNT = 10
FREQUENCY_COUNT = 10
# The minimum signature correlations of near-duplicates, consecutive frames and almost exact copies.
DUPLICATE_THRESHOLD, NEIGHBOR_THRESHOLD, STRICT_THRESHOLD = 0.75, 0.6, 0.97
MAX_EXHAUSTIVE_COUNT, BUCKET_SIZE, TREE_COUNT = 4096, 512, 4

# What Roboflow and augmentation scripts append to the name of the image that they copy.
COPY_SUFFIX = re.compile(
    r"(_[a-z]{3,4})?\.rf\.[0-9a-f]+$"
    r"|(?<=\d)[ _-]+(aug|copy|[hv]?flip|mirror|rot|crop|zoom|shear|shift|blur|nois|bright).*",
    re.IGNORECASE,
)


def select_format_1_validation(samples: list[Sample]) -> set[int]:
    """Return the indices of the validation images in `samples`, which are in natural order."""
    for groups in _iter_groupings(samples):
        selected = _select_groups(samples, groups)
        if len(selected) >= MIN_VAL_FRACTION * len(samples):
            return selected
    return set()


def _iter_groupings(samples: list[Sample]) -> Iterator[list[int]]:
    """Yield group ids for `samples`, from the coarsest grouping to the finest."""
    yield _group_near_duplicates(samples, DUPLICATE_THRESHOLD)
    yield (groups := _group_near_duplicates(samples, STRICT_THRESHOLD))
    yield _segment_groups(samples, groups)


def _select_groups(samples: list[Sample], groups: list[int]) -> set[int]:
    """Return the indices of whole groups with a fraction of each class, but never all of one."""
    members = defaultdict(list)
    for index, group in enumerate(groups):
        members[group].append(index)
    labels = [sample.labels.tolist() for sample in samples]
    classes = {group: {label for i in members[group] for label in labels[i]} for group in members}
    target, max_count = max(1, round(VAL_FRACTION * len(samples))), MAX_VAL_FRACTION * len(samples)
    order = list(members)
    random.Random(SEED).shuffle(order)
    order.sort(key=lambda group: max(len(members[group]), target))  # oversized ones last
    groups_by_class = defaultdict(list)
    for group in order:
        for label in classes[group]:
            groups_by_class[label].append(group)
    by_rarity = sorted(groups_by_class.items(), key=lambda pair: (len(pair[1]), pair[1]))
    rarest_first = [(label, group) for label, class_groups in by_rarity for group in class_groups]
    scored_classes = {g: get_scored_classes(samples[i] for i in members[g]) for g in members}

    selected: set[int] = set()
    val_counts: Counter[int] = Counter()  # the number of selected groups by class
    scored: set[int] = set()

    def select_group(group: int, limit: float) -> None:
        if (
            members[group][0] not in selected
            and len(selected) + len(members[group]) <= limit
            and all(val_counts[label] + 1 < len(groups_by_class[label]) for label in classes[group])
        ):
            selected.update(members[group])
            val_counts.update(classes[group])
            scored.update(scored_classes[group])

    for label, group in rarest_first:  # one group for each class
        if not val_counts[label]:
            select_group(group, max_count)
    for label, group in rarest_first:  # then each class's fraction
        if val_counts[label] < int(VAL_FRACTION * len(groups_by_class[label])):
            select_group(group, target)
    for group in order:  # then any group, up to the target size
        is_too_small = len(selected) < MIN_VAL_FRACTION * len(samples)
        select_group(group, max_count if is_too_small else target)
    for label, group in rarest_first:  # classes selected only as difficult or crowd boxes
        if label not in scored and label in scored_classes[group]:
            select_group(group, max_count)
    return selected if scored else set()


def _segment_groups(samples: list[Sample], groups: list[int]) -> list[int]:
    """Split each group into consecutive segments. Identical images stay in one group."""
    length = math.ceil(len(samples) / SEGMENT_COUNT)
    seen: Counter[int] = Counter()
    segments = []
    for group in groups:
        segments.append((group, seen[group] // length))
        seen[group] += 1
    links = link_equal_keys(segments) + link_equal_keys(sample.digest for sample in samples)
    return merge_groups(np.arange(len(samples)), links).tolist()


def _build_cosines(span: float, shift: float) -> NDArray[np.floating]:
    """Return cosines (F, side) over `span` of a side, windowed because crops alter the edges."""
    position = ((np.arange(SIDE) + 0.5) / SIDE - 0.5 - shift) / span + 0.5
    weight = np.sqrt(np.sin(np.pi * position.clip(0, 1)))
    cosines = np.cos(np.pi * np.outer(np.arange(1, FREQUENCY_COUNT + 1), position))
    return weight * (cosines - np.average(cosines, axis=1, weights=weight, keepdims=True))


def _build_basis(span: float = 1, x: float = 0, y: float = 0) -> Floats:
    """Return the DCT basis (side, side, F * F) of a crop of size `span`, offset by `x` and `y`.

    Patterns along one axis only are omitted, or all images with a horizon or black bars would
    match. High frequencies are weighted up, as natural images have little energy in them.
    """
    frequency = np.arange(1, FREQUENCY_COUNT + 1)
    weight = np.hypot(frequency, frequency[:, None])
    basis = np.einsum("uy,vx,uv->yxuv", _build_cosines(span, y), _build_cosines(span, x), weight)
    return basis.reshape(SIDE, SIDE, -1).astype(np.float32)


IDENTITY = _build_basis()
SYMMETRIES = [np.rot90(basis, k) for basis in (IDENTITY, IDENTITY[::-1]) for k in range(4)]
CROPS = [
    _build_basis(0.85),
    *(_build_basis(0.9, x, y) for x, y in product((-0.05, 0.05), repeat=2)),
]
PANS = [_build_basis(1, x, y) for x, y in product((-0.07, 0, 0.07), repeat=2)]


def _group_near_duplicates(samples: list[Sample], threshold: float) -> list[int]:
    """Return the connected component of each sample in the graph of near-duplicates."""
    thumbnails = stack_thumbnails(samples)
    sources = ((str(s.image.parent), COPY_SUFFIX.sub("", s.image.stem)) for s in samples)
    links = [*link_equal_keys(sample.digest for sample in samples), *link_equal_keys(sources)]

    following = _compute_signatures(thumbnails[1:], IDENTITY)
    for basis in PANS:
        correlations = np.vecdot(_compute_signatures(thumbnails[:-1], basis), following)
        links += [(i, i + 1) for i in np.flatnonzero(correlations >= NEIGHBOR_THRESHOLD).tolist()]

    for bucket in _iter_buckets(thumbnails):
        # One link per image replaces the bucket's matching pairs, whose number is quadratic.
        pairs = np.argwhere(_match_thumbnails(thumbnails[bucket], threshold))
        groups = merge_groups(np.arange(len(bucket)), pairs)
        links += [(bucket[first], bucket[index]) for first, index in link_equal_keys(groups)]
    return merge_groups(np.arange(len(samples)), links).tolist()


def _compute_signatures(thumbnails: NDArray[np.uint8], basis: Floats) -> Floats:
    spectra = thumbnails.astype(np.float32) @ basis.reshape(SIDE**2, -1)
    # The lower bound keeps the rounding noise of a blank image from being amplified.
    return spectra / np.maximum(np.sqrt(np.vecdot(spectra, spectra)), 500)[:, None]


def _match_thumbnails(thumbnails: NDArray[np.uint8], threshold: float) -> NDArray[np.bool_]:
    """Return a mask (N, N) of the pairs that match under any symmetry or crop of the first."""
    signatures = _compute_signatures(thumbnails, IDENTITY).T
    is_match = np.zeros((len(thumbnails),) * 2, np.bool_)
    for basis in SYMMETRIES + CROPS:
        is_match |= _compute_signatures(thumbnails, basis) @ signatures >= threshold
    return is_match


def _iter_buckets(thumbnails: NDArray[np.uint8]) -> Iterator[Indices]:
    """Yield indices to compare exhaustively: all, or the leaves of random projection trees."""
    indices = np.arange(len(thumbnails))
    if len(thumbnails) <= MAX_EXHAUSTIVE_COUNT:
        yield indices
        return
    signatures = _compute_signatures(thumbnails, IDENTITY)
    coarse = signatures.reshape(-1, FREQUENCY_COUNT, FREQUENCY_COUNT)[:, :6, :6]
    coarse = coarse / np.linalg.norm(coarse, axis=(1, 2), keepdims=True).clip(1e-6)
    # A reflection changes signs and a 90-degree rotation transposes, so these are invariant.
    magnitudes = np.abs(coarse) + np.abs(coarse).transpose(0, 2, 1)
    generator = np.random.default_rng(0)
    for features in (coarse, magnitudes):  # crops preserve the coarse coefficients better
        points = features.reshape(len(thumbnails), -1)
        pending = [indices] * TREE_COUNT
        while pending:
            bucket = pending.pop()
            if len(bucket) <= BUCKET_SIZE:
                yield bucket
            else:
                one, other = points[generator.choice(bucket, 2, replace=False)]
                pending += np.array_split(bucket[np.argsort(points[bucket] @ (one - other))], 2)

"""COCO average precision (AP) of matched detections, with bootstrap confidence intervals."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
from numpy.typing import NDArray

RECALL_THRESHOLDS = np.linspace(0, 1, 101)  # COCO's 101-point interpolation
# A large split has a narrow interval, so that fewer resamples give the same absolute precision.
RESAMPLE_COUNT_RANGE, RESAMPLED_IMAGE_COUNT = (100, 400), 400_000
INTERVAL_PERCENTILES = 2.5, 97.5

type Integers = NDArray[np.intp]


@dataclass(frozen=True, eq=False)
class ClassMatches:
    """The D detections of one class, matched to its G ground truth boxes at T IoU thresholds.

    Detections are sorted by descending score and then by image, as in pycocotools. G does not
    count difficult and crowd boxes.
    """

    image_indices: Integers  # (D,)
    scores: NDArray[np.float64]  # (D,)
    true_positives: NDArray[np.bool_]  # (T, D)
    ignored: NDArray[np.bool_]  # (T, D); neither a true nor a false positive
    areas: NDArray[np.float32]  # (T, D); of the matched box, or of the detection if unmatched
    ground_truth_image_indices: Integers  # (G,)
    ground_truth_areas: NDArray[np.float32]  # (G,)

    @property
    def ground_truth_count(self) -> int:
        return len(self.ground_truth_areas)

    def filter_by_area(self, min_area: float, max_area: float) -> Self:
        """Return a copy that ignores boxes with an area outside [`min_area`, `max_area`)."""
        in_range = (min_area <= self.areas) & (self.areas < max_area)
        kept = (min_area <= self.ground_truth_areas) & (self.ground_truth_areas < max_area)
        return replace(
            self,
            true_positives=self.true_positives & in_range,
            ignored=self.ignored | ~in_range,
            ground_truth_image_indices=self.ground_truth_image_indices[kept],
            ground_truth_areas=self.ground_truth_areas[kept],
        )

    def compute_operating_points(self) -> tuple[NDArray[np.float64], ...]:
        """Return the distinct scores, descending, each with its precision and recall at IoU 0.5."""
        scores, is_true = (x[~self.ignored[0]] for x in (self.scores, self.true_positives[0]))
        ends = np.flatnonzero(np.diff(scores, append=-np.inf))
        true_counts = is_true.cumsum()[ends]
        return scores[ends], true_counts / (ends + 1), true_counts / max(self.ground_truth_count, 1)

    def compute_precision_curves(self, repeats: Integers) -> NDArray[np.float64] | None:
        """Compute the interpolated precision on a resample of the split.

        Args:
            repeats: (images,) The number of times that each image occurs in the resample.

        Returns:
            (T, 101) The precision at `RECALL_THRESHOLDS`, or None if the resample has no ground
            truth of this class.
        """
        if not (ground_truth_count := int(repeats[self.ground_truth_image_indices].sum())):
            return None
        indices, ranks = self._rank_matched_detections(repeats)
        true_counts = self.true_positives.take(indices, 1).cumsum(1)
        detection_counts = ranks + 1 - self.ignored.take(indices, 1).cumsum(1)
        precision = np.zeros((len(true_counts), len(indices) + 1))  # last: unreachable recalls
        np.divide(true_counts, detection_counts.clip(min=1), out=precision[:, :-1])
        envelope = np.maximum.accumulate(precision[:, ::-1], axis=1)[:, ::-1]
        recalls = np.arange(ground_truth_count + 1) / ground_truth_count
        required_counts = np.searchsorted(recalls, RECALL_THRESHOLDS)
        columns = [counts.searchsorted(required_counts) for counts in true_counts]
        return np.take_along_axis(envelope, np.array(columns), 1)

    def _rank_matched_detections(self, repeats: Integers) -> tuple[Integers, Integers]:
        """Return the index of each matched detection in the resample, and its rank among all.

        Most detections are false positives at every IoU threshold. They affect AP only through
        these ranks, so they are never materialized.
        """
        matched, tie_starts, tie_lengths = self._matched_ties
        counts = repeats[self.image_indices]
        preceding_counts = counts.cumsum() - counts
        resampled = np.repeat(np.arange(len(matched)), counts[matched])
        copy_indices = np.arange(len(resampled)) - np.searchsorted(resampled, resampled)
        indices, starts = matched[resampled], tie_starts[resampled]
        ranks = preceding_counts[starts] + copy_indices * tie_lengths[resampled] + indices - starts
        order = np.argsort(ranks, kind="stable")
        return indices[order], ranks[order]

    @cached_property
    def _matched_ties(self) -> tuple[Integers, Integers, Integers]:
        """The index of each matched detection, and the start and length of its run of ties.

        A run holds one image's detections with equal scores, which are common in INT8. Each copy
        of an image repeats the whole run.
        """
        indices = np.flatnonzero((self.true_positives | self.ignored).any(0))
        is_new_score = np.diff(self.scores, prepend=np.inf) != 0
        runs = np.cumsum(is_new_score | (np.diff(self.image_indices, prepend=-1) != 0))
        starts, ends = (np.searchsorted(runs, runs[indices], side) for side in ("left", "right"))
        return indices, starts, ends - starts


def compute_map(classes: Iterable[ClassMatches], repeats: Integers) -> tuple[float, float] | None:
    """Compute mAP50 and mAP50-95 on a resample that holds image `i` `repeats[i]` times.

    The mean skips classes without ground truth in the resample, and is None if no class has any.
    """
    all_curves = (matches.compute_precision_curves(repeats) for matches in classes)
    if not (curves := [curve for curve in all_curves if curve is not None]):
        return None
    map_by_iou = np.mean(curves, axis=(0, 2))
    return float(map_by_iou[0]), float(map_by_iou.mean())


def bootstrap_map_intervals(classes: Collection[ClassMatches], image_count: int) -> NDArray:
    """Estimate 95% confidence intervals by a recentered percentile bootstrap over images.

    The seed is fixed, so all models are compared on the same resamples.

    Returns:
        (2, 2) The lower and upper bound of mAP50 in row 0, and of mAP50-95 in row 1.
    """
    rng = np.random.default_rng(0)
    estimates: list[tuple[float, float]] = []
    resample_count = np.clip(RESAMPLED_IMAGE_COUNT // image_count, *RESAMPLE_COUNT_RANGE)
    while len(estimates) < resample_count:
        repeats = np.bincount(rng.integers(image_count, size=image_count), minlength=image_count)
        if estimate := compute_map(classes, repeats):
            estimates.append(estimate)
    # Resampling biases AP upward, because interpolation keeps the peaks of a noisier curve. With
    # many classes the bias exceeds the interval's width, so center it on the full split's mAP.
    offsets = np.percentile(estimates, INTERVAL_PERCENTILES, axis=0) - np.median(estimates, axis=0)
    return (np.array(compute_map(classes, np.ones(image_count, np.intp))) + offsets).clip(0, 1).T

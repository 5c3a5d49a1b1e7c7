"""Scores for choosing among many variants, with less of the validation split's sampling noise."""

import math
from collections.abc import Mapping, Sequence

from ..storage.study_storage import StudyStorage
from .results import Result


def compute_selection_scores(study: StudyStorage, results: Sequence[Result]) -> list[float]:
    """Return the validation mAP50-95 of each of `results`, with less selection bias.

    The highest of many noisy scores is biased upward. True accuracy is smooth in the input size,
    and quantization does not raise it. So no variant counts for more than its trial's smoothed
    fp32 curve at its size.
    """
    curves = {
        record.trial: {
            score.input_size or record.training.shape.image_size: score.accuracy.map50_95
            for score in record.expand_sizes()
        }
        for record in study.read_trial_scores()
        if record.is_final
    }
    return [
        min(result.map50_95 or 0, smooth_curve(curves[result.trial or 0], result.input_size or 0))
        for result in results
    ]


def smooth_curve(scores: Mapping[int, float], size: int) -> float:
    """Return the score at `size`, averaged with the interpolation between its two neighbors.

    `scores` has the mAP50-95 by input size. The interpolation is linear in log size. An end of the
    curve is returned as it is, and an unknown `size` has no bound.
    """
    below, above = [s for s in scores if s < size], [s for s in scores if s > size]
    if size not in scores or not (below and above):
        return scores.get(size, math.inf)
    low, high = max(below), min(above)
    weight = math.log(size / low) / math.log(high / low)
    return (scores[size] + scores[low] + weight * (scores[high] - scores[low])) / 2

"""Compares a study's models with the user's own detectors, on the classes that both have."""

import statistics
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ...pipelines.evaluation.results import Assessment
from ...pipelines.models.deployment import DeploymentConfig
from ..storage.study_storage import StudyStorage
from .descriptions import describe_ratio
from .results import Result


class BaselineMatch(NamedTuple):
    """The cheapest model that is as accurate as a baseline, if any, and a sentence about it."""

    result: Result | None
    sentence: str


def match_baseline(
    study: StudyStorage,
    baseline: Result,
    front: Sequence[Result],
    scores: Sequence[float],
    assessments: Mapping[tuple[int, DeploymentConfig], Assessment],
) -> BaselineMatch:
    """Find the first of `front` whose validation score reaches that of `baseline`.

    Args:
        study: Has the record of `baseline`.
        baseline: A result for which `is_user_baseline` holds.
        front: In ascending order of `effective_mj`.
        scores: The selection score of each of `front`.
        assessments: Those on the validation split, by trial and deployment.
    """
    [record] = (record for record in study.read_baselines() if record.name == baseline.model)
    shared, scope = record.scored_classes, ""
    scores, reported = list(scores), [result.map50_95 or 0 for result in front]
    if len(shared) < len(study.plan.classes):
        for index, result in enumerate(front):
            assessment = assessments.get((result.trial or 0, result.deployment))
            aps = (
                [c.ap50_95 or 0 for c in assessment.classes if c.name in shared]
                if assessment
                else [0]
            )
            reported[index] = statistics.mean(aps)
            scores[index] += reported[index] - (result.map50_95 or 0)
        scope = f" on {', '.join(shared)}"
    baseline_score = baseline.map50_95 or 0
    index = next((i for i, score in enumerate(scores) if score >= baseline_score), None)
    closest_index = -1 if index is None else index
    result = front[closest_index]
    has_frames = result.frame_mj and baseline.frame_mj
    key = "frame_mj" if has_frames else "energy_mj"
    ratio = getattr(result, key) / getattr(baseline, key)
    extent = "from frame to boxes" if has_frames else "for the network alone"
    extent += "" if result.deployment.is_onnx else " in ONNX Runtime"
    energy = f"{describe_ratio(ratio)} its energy {extent}"
    comparison = f"mAP50-95 {reported[closest_index]:.3f} against {baseline_score:.3f}{scope}"
    test_scores = result.test_map50_95, baseline.test_map50_95
    if not scope and None not in test_scores:
        comparison += " on validation, and {:.3f} against {:.3f} on test".format(*test_scores)
    if index is None:
        return BaselineMatch(
            None,
            f"No model matches {baseline.model}. {result.model} has {comparison}, at {energy}. "
            "A larger --time or --image-size may close the gap.",
        )
    return BaselineMatch(result, f"It matches {baseline.model} at {energy}: {comparison}.")

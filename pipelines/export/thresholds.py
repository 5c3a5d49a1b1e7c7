"""The per-class scores and thresholds of an export."""

from collections.abc import Mapping, Sequence

from msgspec.structs import replace

from ...blocks.errors import InputError
from ..data.image_cache import CachedDataset
from ..evaluation.evaluator import Network, assess_detections, detect_split
from ..evaluation.operating_points import check_min_recall, find_shortfall
from ..evaluation.results import ClassAccuracy
from ..utils.concurrency import map_in_parallel
from .metadata import ExportMetadata


def assess_export(
    network: Network,
    metadata: ExportMetadata,
    data: CachedDataset,
    min_recall: Mapping[str, float] | None,
) -> tuple[ExportMetadata, Sequence[ClassAccuracy]]:
    """Score each class of `network` on the validation split of `data`.

    Returns:
        `metadata` with thresholds that reach `min_recall` if that is set, and the scores at them.

    Raises:
        InputError: A class is unknown, or cannot reach its recall at a useful precision.
    """
    check_min_recall(min_recall or {}, metadata.classes)
    split = data.open_split("val", metadata.shape.image_size)
    detections = detect_split(network, metadata.shape, split, map_in_parallel)
    default = metadata.accuracy.min_score
    if min_recall is None:
        arguments = data.classes, default, metadata.class_min_scores
        return metadata, assess_detections(split, detections, *arguments).classes
    assessment = assess_detections(split, detections, data.classes, default, min_recall=min_recall)
    if shortfall := find_shortfall(assessment, min_recall):
        raise InputError(f"{shortfall} Lower --min-recall, or export a more accurate model.")
    thresholds = {c.name: c.min_score or 0 for c in assessment.classes if c.name in min_recall}
    metadata = replace(metadata, accuracy=assessment.accuracy, class_min_scores=thresholds)
    return metadata, assessment.classes

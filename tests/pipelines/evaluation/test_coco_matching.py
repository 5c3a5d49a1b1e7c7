from pathlib import Path

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from lpsearch.pipelines.data.dataset import Sample
from lpsearch.pipelines.data.split_labels import SplitLabels, stack_labels
from lpsearch.pipelines.evaluation.coco_matching import Detections, match_detections

from ...support.detections import evaluate_with_pycocotools

IMAGE_COUNT, CLASS_COUNT, OBJECT_COUNT, DETECTION_COUNT = 3, 2, 6, 14


def draw_boxes(rng, count):
    """Draw boxes on a coarse grid, so that many overlap and many IoUs are equal."""
    corners = rng.integers(0, 3, (count, 2))
    return np.float32(np.hstack([corners, corners + rng.integers(3, 6, (count, 2))]))


@given(st.integers(0, 10_000))
def test_every_match_equals_pycocotools_with_ties_and_crowds(seed):
    rng = np.random.default_rng(seed)
    samples, detections = [], []
    for _ in range(IMAGE_COUNT):
        count = rng.integers(OBJECT_COUNT + 1)
        labels, crowd = rng.integers(CLASS_COUNT, size=count), rng.random(count) < 0.2
        difficult = np.zeros(count, bool)
        samples.append(Sample(Path(), 8, 8, draw_boxes(rng, count), labels, difficult, crowd))
        scores = np.float32(rng.integers(1, 5, DETECTION_COUNT) / 4)
        labels = rng.integers(CLASS_COUNT, size=DETECTION_COUNT)
        detections.append((draw_boxes(rng, DETECTION_COUNT), scores, labels))
    split = SplitLabels(stack_labels(samples))
    scenes = [(8, 8, [*zip(s.labels, s.boxes, strict=True)]) for s in samples]
    reference = evaluate_with_pycocotools(scenes, detections, CLASS_COUNT, split.crowd)
    expected = np.full((10, IMAGE_COUNT * DETECTION_COUNT), -1)
    for record in filter(None, reference.evalImgs):
        if record["aRng"] == reference.params.areaRng[0]:
            expected[:, np.array(record["dtIds"], int) - 1] = record["dtMatches"] - 1

    columns = map(np.concatenate, zip(*detections, strict=True))
    image_indices = np.repeat(np.arange(IMAGE_COUNT), DETECTION_COUNT)
    actual = match_detections(split, Detections(*columns, image_indices))
    np.testing.assert_array_equal(actual, expected)

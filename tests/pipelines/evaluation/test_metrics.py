import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lpsearch.pipelines.evaluation.metrics import compute_accuracy

from ...support.detections import evaluate_with_pycocotools, make_detections

BOX, OTHER_BOX = (10, 10, 30, 30), (35, 35, 60, 60)


def test_no_detections_score_zero(painted_split):
    accuracy = compute_accuracy(painted_split([(64, 64, [(0, BOX)])]), [make_detections()])
    assert (accuracy.map50, accuracy.map50_95, accuracy.recall) == (0, 0, 0)


def test_score_threshold_defaults_to_best_f1(painted_split):
    split = painted_split([(64, 64, [(0, BOX), (1, OTHER_BOX)]), (64, 64, [])])
    detections = [
        make_detections((0, BOX, 0.9), (1, OTHER_BOX, 0.5)),
        make_detections((2, BOX, 0.25)),
    ]
    at_best_f1 = compute_accuracy(split, detections)
    assert (
        at_best_f1.map50_95,
        at_best_f1.precision,
        at_best_f1.recall,
        at_best_f1.min_score,
    ) == pytest.approx((1, 1, 1, 0.5))
    at_low_threshold = compute_accuracy(split, detections, min_score=0.1)
    assert (at_low_threshold.precision, at_low_threshold.recall) == pytest.approx((2 / 3, 1))


@pytest.mark.parametrize(
    ("flag", "extra_boxes", "map50"),
    [
        ("difficult", [], 1),
        ("difficult", [OTHER_BOX, (36, 36, 60, 60)], 1),  # any number of matches are ignored
        ("difficult", [(40, 40, 48, 48)], 0.5),  # a at_low_threshold IoU is a false positive
        ("crowd", [(40, 40, 48, 48), (50, 50, 58, 58)], 1),
    ],
)
def test_difficult_and_crowd_boxes_are_ignored(painted_split, flag, extra_boxes, map50):
    split = painted_split([(64, 64, [(0, BOX), (0, OTHER_BOX, flag)])])
    accuracy = compute_accuracy(
        split, [make_detections((0, BOX, 0.5), *((0, box, 0.9) for box in extra_boxes))]
    )
    assert (accuracy.map50, accuracy.recall) == pytest.approx((map50, 1))


def test_detection_limit_grows_for_dense_images(painted_split):
    boxes = [(x, y, x + 4, y + 4) for x in range(0, 64, 5) for y in range(0, 60, 5)]
    split = painted_split([(70, 64, [(0, box) for box in boxes])])
    assert compute_accuracy(
        split, [make_detections(*((0, box, 0.9) for box in boxes))]
    ).map50_95 == pytest.approx(1)


@pytest.mark.parametrize(("label", "recall"), [(0, 0), (1, 1)])
def test_only_top_100_detections_per_class_count(painted_split, label, recall):
    detections = make_detections((0, BOX, 0.5), *[(label, OTHER_BOX, 0.9)] * 100)
    assert (
        compute_accuracy(painted_split([(64, 64, [(0, BOX)])]), [detections], 0.1).recall == recall
    )


@given(st.integers(0, 10_000))
def test_map_matches_pycocotools(painted_split, seed):
    rng = np.random.default_rng(seed)
    objects = [(0, BOX), (1, OTHER_BOX), (0, (2, 34, 20, 62))]
    scenes = [(64, 64, objects)] * 3
    detections = [
        make_detections(
            *((label, box + rng.normal(0, 2, 4), rng.random()) for label, box in objects * 2)
        )
        for _ in scenes
    ]
    expected = evaluate_with_pycocotools(scenes, detections, num_classes=2).stats[:2]
    accuracy = compute_accuracy(painted_split(scenes), detections)
    assert [accuracy.map50_95, accuracy.map50] == pytest.approx(expected, abs=1e-6)

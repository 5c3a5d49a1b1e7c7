import numpy as np
import pytest

from lpsearch.pipelines.runtimes.postprocessing import postprocess_detections, suppress_overlaps
from lpsearch.pipelines.runtimes.resizing import PADDING, letterbox_image


@pytest.mark.parametrize(
    ("rows", "columns", "expected_size"),
    [(300, 400, (64, 48)), (400, 300, (36, 48)), (3, 4, (64, 48)), (1, 1000, (64, 1))],
)
def test_letterbox_preserves_aspect_ratio_and_aligns_top_left(rows, columns, expected_size):
    canvas, size = letterbox_image(np.zeros((rows, columns, 3), np.uint8), 64, 48, 64)
    assert size == expected_size
    assert not canvas[: size[1], : size[0]].any()
    assert (canvas == PADDING).sum() == 3 * (48 * 64 - size[0] * size[1])


def run_postprocessing(boxes, scores, min_score=0.25):
    arrays = np.array(boxes, np.float32), np.array(scores, np.float32)
    return [
        part.tolist()
        for part in postprocess_detections(*arrays, (64, 32), (640, 320), min_score, 100)
    ]


def test_nms_suppresses_overlaps_only_within_a_class():
    boxes, scores, labels = run_postprocessing(
        [[0, 0, 10, 10], [1, 0, 11, 10], [40, 20, 70, 40]], [[0.75, 0], [0.5, 0.375], [0.25, 0.125]]
    )
    assert boxes == [[0, 0, 100, 100], [10, 0, 110, 100], [400, 200, 640, 320]]
    assert (scores, labels) == ([0.75, 0.375, 0.25], [0, 1, 0])


@pytest.mark.parametrize("seed", range(20))
def test_nms_of_a_prefix_equals_the_start_of_full_nms(seed):
    rng = np.random.default_rng(seed)
    corners = rng.uniform(0, rng.choice([3, 30, 300]), (300, 2))
    boxes = np.hstack([corners, corners + rng.choice([0, 20, 30], (300, 2))])
    arguments = boxes, np.float32(rng.integers(1, 50, 300) / 50), rng.integers(3, size=300), 0.6
    expected = suppress_overlaps(*arguments)[: (max_boxes := int(rng.integers(1, 60)))]
    assert suppress_overlaps(*arguments, max_boxes).tolist() == expected.tolist()


def test_boxes_in_padding_or_below_threshold_are_dropped():
    assert run_postprocessing([[10, 40, 20, 50]], [[0.9]]) == [[], [], []]
    assert run_postprocessing([[0, 0, 10, 10]], [[0.2]]) == [[], [], []]

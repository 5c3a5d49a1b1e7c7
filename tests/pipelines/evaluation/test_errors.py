import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lpsearch.pipelines.data.split_labels import SplitLabels
from lpsearch.pipelines.evaluation.evaluator import assess_detections
from lpsearch.pipelines.evaluation.operating_points import find_shortfall

NAMES = "deer", "fox"
A, B, C = (0, 0, 40, 40), (50, 50, 70, 70), (80, 0, 90, 10)


def assess(objects, detections, **thresholds):
    """Both are lists by image: of (box, label), and of (box, score, label)."""
    boxes, labels = zip(*(entry for image in objects for entry in image), strict=True)
    flags = np.zeros(len(labels), bool)
    arrays = {
        "boxes": np.array(boxes, np.float32),
        "labels": np.array(labels),
        "difficult": flags,
        "crowd": flags,
    }
    arrays |= {
        "box_starts": np.cumsum([0, *map(len, objects)]),
        "sizes": np.full((len(objects), 2), 100),
    }
    columns = [
        (
            np.array([d[0] for d in image], np.float32).reshape(-1, 4),
            np.array([d[1] for d in image], np.float32),
            np.array([d[2] for d in image], np.intp),
        )
        for image in detections
    ]
    return assess_detections(SplitLabels(arrays), columns, NAMES, **thresholds)


def test_errors_are_classified_and_ranked():
    objects = [[(A, 0), (B, 1)], [(C, 0)], [], [(A, 1)]]
    detections = [[(A, 0.9, 0), (B, 0.7, 0)], [(C, 0.2, 0)], [(A, 0.8, 1)], []]
    assessment = assess(objects, detections, min_score=0.5)
    confusion = {(cell.actual, cell.predicted): cell.count for cell in assessment.confusion}
    assert confusion == {(0, 0): 1, (1, 0): 1, (None, 1): 1, (0, None): 1, (1, None): 1}
    assert [(c.precision, c.recall) for c in assessment.classes] == [(0.5, 0.5), (0, 0)]
    assert [(error.kind, error.index, error.describe(NAMES)) for error in assessment.errors] == [
        ("false_positive", 2, "fox 0.80"),
        ("false_positive", 0, "deer 0.70, labeled fox"),
        ("miss", 3, "fox"),
        ("miss", 0, "fox, detected as deer"),
        ("miss", 1, "deer"),
    ]


def test_min_recall_lowers_only_its_class_as_far_as_needed():
    objects = [[(A, 0), (B, 0), (C, 0)], [(A, 1)]]
    detections = [[(A, 0.9, 0), (B, 0.375, 0), (C, 0.125, 0)], [(A, 0.4, 1), *[(B, 0.2, 0)]]]
    assessment = assess(objects, detections, min_score=0.5, min_recall={"deer": 0.6})
    assert [(c.min_score, c.recall) for c in assessment.classes] == [
        (0.375, pytest.approx(2 / 3)),
        (0.5, 0),
    ]
    assert (
        assess(objects, detections, min_score=0.5, min_recall={"deer": 0.3}).classes[0].min_score
        == 0.5
    )
    assert find_shortfall(assessment, {"deer": 1, "fox": 1}) is None


def test_unreachable_recall_and_useless_precision_are_shortfalls():
    noise = [[(C, 0.9, 0)]] * 4
    assessment = assess([[(A, 0), (B, 0)], *[[]] * 4], [[(A, 0.5, 0)], *noise])
    assert "the highest is 0.50" in find_shortfall(assessment, {"deer": 0.9})
    assert "precision of 0.20" in find_shortfall(assessment, {"deer": 0.5})
    assert "no boxes of fox" in find_shortfall(assessment, {"fox": 0.5})


BOXES, LABELS = st.sampled_from([A, B, C, (2, 2, 42, 42)]), st.integers(0, 1)
IMAGES = st.tuples(
    st.lists(st.tuples(BOXES, LABELS), min_size=1, max_size=3),
    st.lists(st.tuples(BOXES, st.sampled_from([0.25, 0.5, 0.75]), LABELS), max_size=4),
)


@given(st.lists(IMAGES, min_size=1, max_size=3))
def test_confusion_matrix_agrees_with_precision_and_recall(images):
    assessment = assess(*zip(*images, strict=True), min_score=0.5)
    for label, entry in enumerate(assessment.classes):
        row, column = (
            sum(c.count for c in assessment.confusion if getattr(c, axis) == label)
            for axis in ("actual", "predicted")
        )
        true_count = sum(c.count for c in assessment.confusion if c.actual == c.predicted == label)
        assert row == entry.boxes
        assert column == sum(d[1] >= 0.5 and d[2] == label for _, image in images for d in image)
        assert entry.precision == (pytest.approx(true_count / column) if column else None)
        assert entry.recall == (pytest.approx(true_count / row) if row else None)

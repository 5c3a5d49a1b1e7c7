from pathlib import Path

import numpy as np
import pytest

from lpsearch.blocks import InputError
from lpsearch.pipelines.data.dataset import Dataset, Sample
from lpsearch.pipelines.data.frame_spec import FrameSpec, derive_frame_spec, override_frame_size


def create_dataset(sizes, object_count):
    labels, flags = np.zeros(object_count, np.int64), np.zeros(object_count, bool)
    boxes = np.zeros((object_count, 4), np.float32)
    samples = [Sample(Path("a.jpg"), *size, boxes, labels, flags, flags) for size in sizes]
    return Dataset("data", "yolo", ("a",), {"train": samples}, (), (), "")


@pytest.mark.parametrize(
    ("sizes", "expected"),
    [
        ([(320, 240), (4000, 3000), (640, 480)], (640, 480)),
        ([(1920, 1080), (1080, 1920)] * 2, (1920, 1080)),
        ([(1920, 1080)] * 2 + [(1080, 1920)] * 3, (1080, 1920)),
    ],
)
def test_frame_has_the_median_size_in_the_more_frequent_orientation(sizes, expected):
    assert derive_frame_spec(create_dataset(sizes, 7)) == FrameSpec(*expected, 7)


def test_size_override_keeps_the_object_count_and_is_validated():
    assert override_frame_size(FrameSpec(64, 48, 9), (32, 16)) == FrameSpec(32, 16, 9)
    for size in (0, 480), (100_000, 100_000):
        with pytest.raises(InputError, match="--frame-size"):
            override_frame_size(None, size)

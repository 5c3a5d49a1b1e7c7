import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lpsearch.pipelines.data.split_labels import SplitLabels
from lpsearch.pipelines.training.sampling import (
    MAX_REPEAT_FACTOR,
    compute_repeat_factors,
    sample_image_indices,
)


def build_split(labels_by_image, crowd_label=None):
    labels = np.array([label for labels in labels_by_image for label in labels])
    arrays = {
        "sizes": np.ones((len(labels_by_image), 2)),
        "box_starts": np.cumsum([0, *map(len, labels_by_image)]),
        "boxes": np.zeros((len(labels), 4)),
        "labels": labels,
    }
    return SplitLabels(arrays | dict.fromkeys(("difficult", "crowd"), labels == crowd_label))


def test_image_has_the_factor_of_its_rarest_class():
    split = build_split([[0]] * 14 + [[0, 1], [1, 1]])
    assert compute_repeat_factors(split, 0.5).tolist() == [1] * 14 + [2, 2]


def test_threshold_0_a_single_class_and_ignored_boxes_leave_sampling_uniform():
    assert (compute_repeat_factors(build_split([[0]] * 9 + [[1]]), 0) == 1).all()
    assert (compute_repeat_factors(build_split([[]] * 9 + [[0]]), 0.5) == 1).all()
    assert (compute_repeat_factors(build_split([[0]] * 9 + [[0, 1]], 1), 0.5) == 1).all()


@given(st.lists(st.lists(st.integers(0, 20), max_size=3), min_size=1).filter(any))
def test_factors_are_bounded_and_keep_the_fraction_of_background_images(labels_by_image):
    factors = compute_repeat_factors(build_split(labels_by_image), 0.5)
    is_empty = np.array([not labels for labels in labels_by_image])
    assert 1 <= factors.min() <= factors.max() <= MAX_REPEAT_FACTOR
    assert factors[is_empty].sum() / factors.sum() == pytest.approx(is_empty.mean())


@pytest.mark.parametrize("rare_factor", [1.0, 2.5])
def test_every_tile_draws_in_proportion_to_the_factors(rare_factor):
    factors = np.repeat([1, rare_factor], [8_000, 2_000])
    indices = sample_image_indices(factors, (10_000, 4), np.random.default_rng(0))
    expected = factors[8_000:].sum() / factors.sum()
    assert (indices >= 8_000).mean(0) == pytest.approx([expected] * 4, abs=0.015)
    assert np.bincount(indices[:, 0]).max() == np.ceil(rare_factor)

import dataclasses
import shutil

import pytest

from lpsearch.pipelines import load_dataset, score_model
from lpsearch.pipelines.data.membership import compute_membership
from lpsearch.pipelines.data.unseen_images import ALL_IMAGES_SPLIT, select_unseen_samples

from ...fixtures import generate_format_1


@pytest.fixture(scope="module")
def workspace(tmp_path_factory):
    shutil.unpack_archive(generate_format_1.ARCHIVE, directory := tmp_path_factory.mktemp("format"))
    return directory


def test_image_in_both_training_and_validation_splits_is_excluded(workspace):
    dataset = load_dataset(workspace / "shapes")
    leaked, validation, new = samples = dataset.splits["val"][:3]
    splits = {"train": [leaked], "val": [leaked, validation]}
    membership = compute_membership(dataclasses.replace(dataset, splits=splits))
    dataset = dataclasses.replace(dataset, splits={ALL_IMAGES_SPLIT: samples})
    selected, excluded_count = select_unseen_samples(dataset, ALL_IMAGES_SPLIT, membership)
    assert (set(selected), excluded_count) == ({validation, new}, 1)


def test_format_1_export_scores_test_split_despite_automatic_validation_split(workspace):
    dataset = load_dataset(workspace / "shapes")
    splits = dataset.splits | {"test": dataset.splits["val"][:5]}
    dataset = dataclasses.replace(dataset, splits=splits)
    assert score_model(workspace / "exported", dataset, "test").image_count == 5

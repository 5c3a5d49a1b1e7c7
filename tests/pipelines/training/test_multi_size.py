"""Training on batches of several sizes, and from a parent's weights."""

import collections

import pytest
import torch
from msgspec.structs import replace

from lpsearch.blocks.heads import Targets
from lpsearch.pipelines import load_dataset
from lpsearch.pipelines.data.image_cache import cache_images
from lpsearch.pipelines.models.device import ComputeDevice
from lpsearch.pipelines.models.metadata import WEIGHTS_FILE
from lpsearch.pipelines.runtimes.resizing import PADDING
from lpsearch.pipelines.training.data_loader import FULL_SIZE_PROBABILITY, downscale_batch
from lpsearch.pipelines.training.job import run_training_job
from lpsearch.pipelines.training.trainer import Trainer

from ...support.training_jobs import assert_same_weights, build_candidate, build_job

SIZES = {"image_size": 96, "min_image_size": 64}


@pytest.fixture(scope="module")
def data(tiny_data):
    return cache_images(load_dataset(tiny_data), [64, 80, 96])


def test_downscaled_boxes_stay_on_their_objects():
    images = torch.zeros(1, 72, 128, 3, dtype=torch.uint8)
    images[0, 16:48, 32:96] = 255
    targets = Targets(torch.tensor([0]), torch.tensor([0]), torch.tensor([[32.0, 16, 96, 48]]))
    images, targets = downscale_batch(images, targets, 0.5, 16)
    assert images.shape == (1, 48, 64, 3) and (images[0, 36:] == PADDING).all()
    rows, columns = (images[0, :, :, 0] > 127).nonzero().T
    expected = [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]
    assert targets.boxes[0].tolist() == expected


def test_batches_cover_every_size_in_proportion(data):
    trainer = Trainer(build_candidate(**SIZES), 0, data, ComputeDevice("cpu"), fetch_weights=False)
    batches = (batch for epoch in range(4) for batch in trainer.data_loader.iter_batches(0, epoch))
    counts = collections.Counter(images.shape[2] for images, _ in batches)
    assert set(counts) == {64, 80, 96}
    assert counts[96] / counts.total() == pytest.approx(FULL_SIZE_PROBABILITY, abs=0.1)


@pytest.mark.slow
def test_resumed_child_has_the_same_weights_and_scores_as_an_uninterrupted_one(data, tmp_path):
    parent = build_job(data, tmp_path / "parent", **SIZES, epochs=6)
    parent_record = run_training_job(parent)
    changes = {"parent_weights": parent.output_directory / WEIGHTS_FILE, "scores_sizes": True}
    whole, resumed = (replace(build_job(data, tmp_path / n, **SIZES), **changes) for n in "ab")
    run_training_job(replace(resumed, until_epoch=1))
    records = run_training_job(whole), run_training_job(resumed)
    assert_same_weights(whole, resumed)
    assert records[0].size_accuracies == records[1].size_accuracies
    assert list(records[0].size_accuracies) == [64, 80]
    assert records[0].history[0].loss < 0.9 * parent_record.history[0].loss

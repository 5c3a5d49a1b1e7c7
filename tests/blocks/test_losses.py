import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torchvision import ops

from lpsearch.blocks import LOSSES, Overlap
from lpsearch.blocks.losses import WiseIoU, compute_gradient_gain

ALL_MATCHED = torch.ones(32, dtype=torch.bool)


def generate_box_pairs(seed):
    generator = torch.Generator().manual_seed(seed)
    low, size = torch.rand(2, 2, 32, 2, generator=generator, dtype=torch.float64) * 40
    predicted, true = torch.cat([low, low + size + 1], dim=-1)
    return predicted.clone().requires_grad_(), true


@given(st.integers(0, 10_000))
def test_ciou_value_and_gradient_match_torchvision(seed):
    predicted, true = generate_box_pairs(seed)
    actual = LOSSES["ciou"](1)(Overlap(predicted, true), ALL_MATCHED)
    expected = ops.complete_box_iou_loss(predicted, true)
    torch.testing.assert_close(actual, expected, atol=1e-6, rtol=0)
    gradients = (torch.autograd.grad(loss.sum(), predicted) for loss in (actual, expected))
    torch.testing.assert_close(*gradients, atol=1e-6, rtol=0)


@pytest.mark.parametrize("name", LOSSES)
def test_loss_is_zero_for_identical_boxes(name):
    _, true = generate_box_pairs(0)
    assert LOSSES[name](10)(Overlap(true.float(), true.float()), ALL_MATCHED).abs().max() < 1e-4


def test_wise_iou_gradient_gain_matches_published_values():
    gains = compute_gradient_gain(torch.tensor([1.0, 3.0]))
    assert gains.tolist() == pytest.approx([1.2033, 1.0], abs=1e-4)
    beta = torch.linspace(0, 6, 6001, dtype=torch.float64)
    peak, peak_index = compute_gradient_gain(beta).max(0)
    assert (peak.item(), beta[peak_index].item()) == pytest.approx((1.310, 1.558), abs=1e-3)


def test_wise_iou_matches_manual_calculation():
    # The IoU is 1/3, the center distance is 1, and the enclosing box is 3 x 2.
    overlap = Overlap(torch.tensor([[0.0, 0, 2, 2]]), torch.tensor([[1.0, 0, 3, 2]]))
    gain = (2 / 3) / (3 * 1.9 ** (2 / 3 - 3))
    expected = gain * math.exp(1 / 13) * 2 / 3
    assert WiseIoU(10).eval()(overlap, ALL_MATCHED[:1]).item() == pytest.approx(expected)


def test_wise_iou_running_mean_updates_only_in_training_and_is_in_state_dict():
    overlap = Overlap(torch.tensor([[0.0, 0, 2, 2]]), torch.tensor([[1.0, 0, 3, 2]]))
    loss = WiseIoU(steps=30)
    loss.eval()(overlap, ALL_MATCHED[:1])
    assert loss.mean_miss == 1
    for _ in range(10):
        loss.train()(overlap, ALL_MATCHED[:1])
    assert loss.state_dict()["mean_miss"].item() == pytest.approx(2 / 3 + 0.05 / 3)

import copy
import itertools

import pytest
import torch
from torch import nn

from lpsearch.pipelines.training.depthwise import patch_depthwise_backward


def run_forward_backward(layer, x, bf16):
    x = x.clone().requires_grad_()
    with torch.autocast("cpu", torch.bfloat16, bf16):
        output = layer(x)
    output.float().square().sum().backward()
    return output.float(), x.grad, layer.weight.grad


@pytest.mark.parametrize("bf16", [False, True])
@pytest.mark.parametrize(("size", "stride"), [(3, 2), (5, 1), (5, 2), (7, 2), (1, 2), (5, 3)])
def test_patched_gradients_match_torch(size, stride, bf16):
    torch.manual_seed(0)
    for height, width in itertools.product((1, 2, 7), (3, 8)):
        layer = nn.Conv2d(8, 8, size, stride, size // 2, groups=8, bias=False)
        patched = copy.deepcopy(layer)
        patch_depthwise_backward(patched)
        x = torch.randn(3, 8, height, width).contiguous(memory_format=torch.channels_last)

        assert type(patched) is not nn.Conv2d
        pairs = zip(
            run_forward_backward(patched, x, bf16),
            run_forward_backward(layer, x, False),
            strict=True,
        )
        for actual, expected in pairs:
            assert (actual - expected).norm() < (0.02 if bf16 else 1e-5) * expected.norm()


@pytest.mark.parametrize(
    "overrides",
    [{"groups": 4}, {"padding": 0}, {"dilation": 2}, {"bias": True}, {"stride": (1, 2)}],
    ids=str,
)
def test_unsupported_convolutions_are_not_patched(overrides):
    layer = nn.Conv2d(8, 8, 5, **{"padding": 2, "groups": 8, "bias": False} | overrides)
    patch_depthwise_backward(layer)
    assert type(layer) is nn.Conv2d

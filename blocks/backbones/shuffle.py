"""ShuffleNetV2 backbones. Ma et al., arXiv 1807.11164.

The widths and depths reproduce the parameter counts of Qi and He, "Low-power neural network based
on YOLOv5s".
"""

from collections.abc import Iterator

import torch
from torch import Tensor, nn

from ..layers import Conv, scale_channels
from .base import Stage, StagedBackbone


def _interleave_channels(left: Tensor, right: Tensor) -> Tensor:
    """Concatenate and apply the channel shuffle, with a single copy."""
    if torch.onnx.is_in_onnx_export():  # ONNX Runtime uses the channels-first layout
        return torch.stack([left, right], dim=2).flatten(1, 2)
    pairs = torch.stack([left.permute(0, 2, 3, 1), right.permute(0, 2, 3, 1)], dim=-1)
    return pairs.flatten(3).permute(0, 3, 1, 2)


def _build_depthwise(channels: int, stride: int) -> Conv:
    return Conv(channels, channels, 3, stride, groups=channels, activation=None)


def _build_branch(in_channels: int, out_channels: int, stride: int) -> nn.Module:
    return nn.Sequential(
        Conv(in_channels, out_channels, activation=nn.ReLU),
        _build_depthwise(out_channels, stride),
        Conv(out_channels, out_channels, activation=nn.ReLU),
    )


class DownsamplingUnit(nn.Module):
    """ShuffleNetV2's stride-2 unit, from `in_channels` to `out_channels` (figure 3d)."""

    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__()
        depthwise, half = _build_depthwise(in_channels, 2), out_channels // 2
        self.left = nn.Sequential(depthwise, Conv(in_channels, half, activation=nn.ReLU))
        self.right = _build_branch(in_channels, half, 2)

    def forward(self, x: Tensor) -> Tensor:
        return _interleave_channels(self.left(x), self.right(x))


class BasicUnit(nn.Module):
    """ShuffleNetV2's basic unit, which transforms half of its `channels` (figure 3c)."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.half_channels = channels // 2
        self.right = _build_branch(self.half_channels, self.half_channels, 1)

    def forward(self, x: Tensor) -> Tensor:
        left, right = x.split(self.half_channels, dim=1)
        return _interleave_channels(left, self.right(right))


def _build_shuffle_stages(in_channels: int, width: float) -> Iterator[Stage]:
    for base_channels, depth in (128, 1), (256, 2), (512, 1):
        channels = scale_channels(base_channels, width)
        units = (BasicUnit(channels) for _ in range(depth))
        yield nn.Sequential(DownsamplingUnit(in_channels, channels), *units), channels
        in_channels = channels


class ShuffleNet(StagedBackbone):
    """Qi and He's backbone. YOLOv5's stem precedes ShuffleNetV2's, which doubles every stride."""

    strides = (4, 8, 16, 32, 64)

    def build_stages(self, width: float) -> Iterator[Stage]:
        channels = scale_channels(32, width)
        second_stem = Conv(channels, channels, 3, stride=2, activation=nn.ReLU)
        yield nn.Sequential(Conv(3, channels, 6, stride=2), second_stem), channels
        yield nn.MaxPool2d(3, stride=2, padding=1), channels
        yield from _build_shuffle_stages(channels, width)


class OneStemShuffleNet(StagedBackbone):
    """The same stages after ShuffleNetV2's own stem only, at the usual strides of 4 to 32."""

    def build_stages(self, width: float) -> Iterator[Stage]:
        channels = scale_channels(32, width)
        stem = Conv(3, channels, 3, stride=2, activation=nn.ReLU)
        yield nn.Sequential(stem, nn.MaxPool2d(3, stride=2, padding=1)), channels
        yield from _build_shuffle_stages(channels, width)

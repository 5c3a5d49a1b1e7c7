"""Narrow backbones of dense convolutions, the operator with the best hardware utilization."""

from collections.abc import Iterator

from torch import nn

from ..layers import Conv, Residual, scale_channels
from .base import Stage, StagedBackbone

CHANNELS = 16, 32, 64, 96, 128  # at strides 2 to 32


def _conv3x3(in_channels: int, out_channels: int, stride: int = 1) -> Conv:
    return Conv(in_channels, out_channels, 3, stride, activation=nn.ReLU)


def _build_bottleneck(channels: int) -> Residual:
    half = scale_channels(channels, 0.5)
    return Residual(Conv(channels, half, activation=nn.ReLU), _conv3x3(half, channels))


class Plain(StagedBackbone):
    """A shallow backbone with two basic residual blocks. It is the fastest to train."""

    def build_stages(self, width: float) -> Iterator[Stage]:
        c2, c4, c8, c16, c32 = (scale_channels(channels, width) for channels in CHANNELS)
        yield nn.Sequential(_conv3x3(3, c2, 2), _conv3x3(c2, c4, 2)), c4
        yield _conv3x3(c4, c8, 2), c8
        for in_channels, channels in (c8, c16), (c16, c32):
            block = Residual(_conv3x3(channels, channels), _conv3x3(channels, channels))
            yield nn.Sequential(_conv3x3(in_channels, channels, 2), block), channels


class Deep(StagedBackbone):
    """About the FLOPs of `Plain`, in Darknet bottlenecks. Redmon and Farhadi, arXiv 1804.02767."""

    def build_stages(self, width: float) -> Iterator[Stage]:
        c2, c4, c8, c16, c32 = (scale_channels(channels, width) for channels in CHANNELS)
        yield nn.Sequential(_conv3x3(3, c2, 2), _conv3x3(c2, c4, 2)), c4
        for in_channels, channels, depth in (c4, c8, 1), (c8, c16, 3), (c16, c32, 1):
            blocks = (_build_bottleneck(channels) for _ in range(depth))
            yield nn.Sequential(_conv3x3(in_channels, channels, 2), *blocks), channels

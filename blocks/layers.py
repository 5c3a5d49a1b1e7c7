"""Convolutional blocks that backbones, necks and the detector are built from."""

import torch
from torch import Tensor, nn


def scale_channels(channels: int, width: float) -> int:
    """Return `channels * width` rounded to a multiple of 8, which SIMD kernels process fastest."""
    return max(8, round(channels * width / 8) * 8)


class Conv(nn.Sequential):
    """Convolution, batch norm and an optional activation.

    Args:
        in_channels: Number of input channels.
        out_channels: Number of output channels.
        kernel: Size of the square kernel. The padding is `(kernel - 1) // 2`.
        stride: Stride of the convolution.
        groups: Number of groups. `in_channels` makes the convolution depthwise.
        activation: Class of the activation, or None for a linear output.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel: int = 1,
        stride: int = 1,
        groups: int = 1,
        activation: type[nn.SiLU | nn.ReLU] | None = nn.SiLU,
    ) -> None:
        pad = (kernel - 1) // 2
        conv = nn.Conv2d(in_channels, out_channels, kernel, stride, pad, groups=groups, bias=False)
        super().__init__(conv, nn.BatchNorm2d(out_channels))
        if activation:
            self.append(activation(inplace=True))


class Residual(nn.Sequential):
    """A sequence of layers with an identity shortcut. He et al., arXiv 1512.03385."""

    def forward(self, input: Tensor) -> Tensor:
        return input + super().forward(input)


class C3(nn.Module):
    """Cross-stage partial (CSP) block. Wang et al., arXiv 1911.11929.

    Args:
        in_channels: Number of input channels.
        out_channels: Number of output channels. Half of them bypass the bottlenecks.
        depth: Number of bottlenecks.
        residual: Whether each bottleneck has an identity shortcut.
    """

    def __init__(
        self, in_channels: int, out_channels: int, depth: int = 1, residual: bool = False
    ) -> None:
        super().__init__()
        half = out_channels // 2
        bottleneck = Residual if residual else nn.Sequential
        blocks = (bottleneck(Conv(half, half), Conv(half, half, 3)) for _ in range(depth))
        self.through = nn.Sequential(Conv(in_channels, half), *blocks)
        self.around = Conv(in_channels, half)
        self.merge = Conv(2 * half, out_channels)

    def forward(self, x: Tensor) -> Tensor:
        return self.merge(torch.cat([self.through(x), self.around(x)], dim=1))


class DSConv(nn.Sequential):
    """Depthwise separable convolution. Howard et al., arXiv 1704.04861.

    A depthwise 3x3 convolution over `in_channels` with `stride`, then a 1x1 to `out_channels`.
    """

    def __init__(self, in_channels: int, out_channels: int, stride: int = 1) -> None:
        depthwise = Conv(in_channels, in_channels, 3, stride, in_channels, activation=nn.ReLU)
        super().__init__(depthwise, Conv(in_channels, out_channels, activation=nn.ReLU))


class SPPF(nn.Module):
    """Fast spatial pyramid pooling over `channels` channels, after He et al., arXiv 1406.4729.

    Three chained 5x5 max pools equal parallel pools of size 5, 9 and 13, and enlarge the
    receptive field of the backbone's last feature map.
    """

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.reduce = Conv(channels, channels // 2)
        self.pool = nn.MaxPool2d(5, stride=1, padding=2)
        self.merge = Conv(4 * (channels // 2), channels)

    def forward(self, x: Tensor) -> Tensor:
        pyramid = [self.reduce(x)]
        for _ in range(3):
            pyramid.append(self.pool(pyramid[-1]))
        return self.merge(torch.cat(pyramid, dim=1))

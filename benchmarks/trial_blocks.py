"""Experimental blocks, evaluated for the default search space. Also an example of a plugin."""

import math
from functools import partial

import torch
from torch import Tensor, nn

from lpsearch.blocks import ATTENTION, LOSSES, NECKS, BoxLoss, Conv, Overlap, TopDown
from lpsearch.blocks.losses import area


class EfficientChannelAttention(nn.Module):
    """ECA: a 1D convolution over the channel means. Wang et al., arXiv 1910.03151."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        kernel = int((math.log2(channels) + 1) / 2) | 1
        self.conv = nn.Conv1d(1, 1, kernel, padding=kernel // 2, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return x * self.conv(x.mean((2, 3))[:, None]).sigmoid()[:, 0, :, None, None]


class CoordinateAttention(nn.Module):
    """Attention along the rows and the columns of each channel. Hou et al., arXiv 2103.02907."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        hidden_channels = max(8, channels // 32)
        self.shared = Conv(channels, hidden_channels)
        self.rows, self.columns = (nn.Conv2d(hidden_channels, channels, 1) for _ in range(2))

    def forward(self, x: Tensor) -> Tensor:
        means = torch.cat([x.mean(3), x.mean(2)], dim=2)[..., None]
        rows, columns = self.shared(means).split([x.shape[2], x.shape[3]], dim=2)
        return x * self.rows(rows).sigmoid() * self.columns(columns).sigmoid().transpose(2, 3)


class Ghost(nn.Module):
    """Ghost module, with half of its output computed depthwise. Han et al., arXiv 1911.11907."""

    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__()
        half = out_channels // 2
        self.dense = Conv(in_channels, half, 3, activation=nn.ReLU)
        self.cheap = Conv(half, half, 3, groups=half, activation=nn.ReLU)

    def forward(self, x: Tensor) -> Tensor:
        x = self.dense(x)
        return torch.cat([x, self.cheap(x)], dim=1)


class RepVGGBlock(nn.Module):
    """Three branches that can be fused into one 3x3 convolution. Ding et al., arXiv 2101.03697.

    They are not fused here, so only accuracy is evaluated. Fused, it costs the same as `light`.
    """

    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__()
        convs = (Conv(in_channels, out_channels, kernel, activation=None) for kernel in (3, 1))
        self.branches = nn.ModuleList([*convs, nn.BatchNorm2d(in_channels)])

    def forward(self, x: Tensor) -> Tensor:
        return sum(branch(x) for branch in self.branches).relu()


class GeneralizedIoU(BoxLoss):
    """GIoU loss, which penalizes empty enclosing area. Rezatofighi et al., arXiv 1902.09630."""

    def forward(self, overlap: Overlap, matched: Tensor) -> Tensor:
        return 2 - overlap.iou - overlap.union / area(overlap.enclosing)


class DistanceIoU(BoxLoss):
    """DIoU loss: CIoU without the aspect ratio term. Zheng et al., arXiv 1911.08287."""

    def forward(self, overlap: Overlap, matched: Tensor) -> Tensor:
        return 1 - overlap.iou + overlap.distance_squared / overlap.diagonal_squared


ATTENTION.update(eca=EfficientChannelAttention, coordinate=CoordinateAttention)
NECKS.update(ghost=partial(TopDown, mix=Ghost), rep=partial(TopDown, mix=RepVGGBlock))
LOSSES.update(giou=GeneralizedIoU, diou=DistanceIoU)

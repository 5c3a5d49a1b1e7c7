"""The CSPDarknet backbone."""

from collections.abc import Iterator

from torch import nn

from ..layers import C3, Conv, scale_channels
from .base import Stage, StagedBackbone


class CSP(StagedBackbone):
    """The cross-stage partial backbone of YOLOv5s. Wang et al., arXiv 1911.11929."""

    def build_stages(self, width: float) -> Iterator[Stage]:
        in_channels = scale_channels(32, width)
        stem = [Conv(3, in_channels, 6, stride=2)]
        for base_channels, depth in (64, 1), (128, 2), (256, 3), (512, 1):
            channels = scale_channels(base_channels, width)
            down = Conv(in_channels, channels, 3, stride=2)
            yield nn.Sequential(*stem, down, C3(channels, channels, depth, residual=True)), channels
            in_channels, stem = channels, []

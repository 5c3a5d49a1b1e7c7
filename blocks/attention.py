"""Attention blocks for the backbone's last feature map.

Each entry of `ATTENTION` is called with a channel count, and preserves the shape of its input.
"""

from collections.abc import Callable

import torch
from torch import Tensor, nn


def _build_channel_mlp(channels: int) -> nn.Module:
    hidden_channels = max(channels // 16, 4)
    return nn.Sequential(
        nn.Conv2d(channels, hidden_channels, 1, bias=False),
        nn.ReLU(),
        nn.Conv2d(hidden_channels, channels, 1, bias=False),
    )


class SqueezeExcite(nn.Module):
    """Squeeze-and-Excitation (SE) over `channels` channels. Hu et al., arXiv 1709.01507."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.mlp = _build_channel_mlp(channels)

    def forward(self, x: Tensor) -> Tensor:
        return x * self.mlp(x.mean((2, 3), keepdim=True)).sigmoid()


class CBAM(nn.Module):
    """Convolutional Block Attention Module. Woo et al., arXiv 1807.06521.

    Applies channel attention over `channels` channels, then spatial attention.
    """

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.mlp = _build_channel_mlp(channels)
        self.spatial = nn.Conv2d(2, 1, 7, padding=3, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        mean, maximum = x.mean((2, 3), keepdim=True), x.amax((2, 3), keepdim=True)
        x = x * (self.mlp(mean) + self.mlp(maximum)).sigmoid()
        pooled = torch.cat([x.mean(1, keepdim=True), x.amax(1, keepdim=True)], dim=1)
        return x * self.spatial(pooled).sigmoid()


ATTENTION: dict[str, Callable[[int], nn.Module]] = {
    "none": nn.Identity,
    "se": SqueezeExcite,
    "cbam": CBAM,
}

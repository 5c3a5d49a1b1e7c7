"""Necks, which fuse the backbone's feature maps across scales.

Each entry of `NECKS` is called with `(in_channels, width)`.
"""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional

from .layers import C3, Conv, DSConv

Block = Callable[[int, int], nn.Module]  # called with (in_channels, out_channels)


class Neck(nn.Module):
    """Base class of necks. Maps feature maps, fine to coarse, to maps of the same resolutions.

    Attributes:
        channels: Number of output channels at each level.
    """

    channels: list[int]


def _upsample(x: Tensor, like: Tensor) -> Tensor:
    """Double the resolution of `x`, and crop it to that of `like`, which may be odd."""
    x, (height, width) = functional.interpolate(x, scale_factor=2.0), map(int, like.shape[2:])
    return x[..., :height, :width] if height % 2 or width % 2 else x


class PathAggregation(Neck):
    """PANet: a top-down path, then a bottom-up path. Liu et al., arXiv 1803.01534.

    Args:
        in_channels: Number of input channels at each level, from fine to coarse.
        width: The coarsest output has `4 * width` channels, and each finer one half as many.
        mix: Builds the block that follows each fusion of two feature maps.
        down: Builds the stride-2 block of the bottom-up path.
        add: Whether the bottom-up path fuses by addition instead of concatenation.
    """

    def __init__(
        self, in_channels: Sequence[int], width: int, *, mix: Block, down: Block, add: bool
    ) -> None:
        super().__init__()
        self.add = add
        self.channels = [max(8, 4 * width >> depth) for depth in reversed(range(len(in_channels)))]
        fine, coarse = self.channels[:-1], self.channels[1:]
        self.reduce = nn.ModuleList(map(Conv, [*coarse[:-1], in_channels[-1]], fine))
        self.mix_down = nn.ModuleList(mix(in_channels[i] + c, c) for i, c in enumerate(fine))
        self.down = nn.ModuleList(map(down, fine, fine))
        self.mix_up = nn.ModuleList(map(mix, fine if add else [2 * c for c in fine], coarse))

    def forward(self, levels: list[Tensor]) -> list[Tensor]:
        x, reduced = levels[-1], []
        for level in reversed(range(len(levels) - 1)):
            reduced.append(self.reduce[level](x))
            upsampled = _upsample(reduced[-1], like=levels[level])
            x = self.mix_down[level](torch.cat([upsampled, levels[level]], dim=1))
        outputs = [x]
        for down, mix, lateral in zip(self.down, self.mix_up, reversed(reduced), strict=True):
            x = down(outputs[-1])
            outputs.append(mix(x + lateral if self.add else torch.cat([x, lateral], dim=1)))
        return outputs


class TopDown(Neck):
    """Feature Pyramid Network (FPN), which fuses by addition. Lin et al., arXiv 1612.03144.

    Args:
        in_channels: Number of input channels at each level, from fine to coarse.
        width: Number of output channels at every level.
        mix: Builds the output block of each level.
    """

    def __init__(self, in_channels: Sequence[int], width: int, *, mix: Block) -> None:
        super().__init__()
        self.channels = [width] * len(in_channels)
        self.lateral = nn.ModuleList(Conv(c, width, activation=nn.ReLU) for c in in_channels)
        self.mix = nn.ModuleList(mix(width, width) for _ in in_channels)

    def forward(self, levels: list[Tensor]) -> list[Tensor]:
        fused = [lateral(x) for lateral, x in zip(self.lateral, levels, strict=True)]
        for level in reversed(range(len(levels) - 1)):
            fused[level] = fused[level] + _upsample(fused[level + 1], like=fused[level])
        return [mix(x) for mix, x in zip(self.mix, fused, strict=True)]


NECKS: dict[str, Callable[[Sequence[int], int], Neck]] = {
    "c3": partial(PathAggregation, mix=C3, down=partial(Conv, kernel=3, stride=2), add=False),
    "dw": partial(PathAggregation, mix=DSConv, down=partial(DSConv, stride=2), add=True),
    "light": partial(TopDown, mix=partial(Conv, kernel=3, activation=nn.ReLU)),
}

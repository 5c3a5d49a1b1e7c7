"""Base classes of backbones."""

from abc import ABC, abstractmethod
from collections.abc import Iterable

from torch import Tensor, nn

Stage = tuple[nn.Module, int]  # the module and its number of output channels


class Backbone(nn.Module):
    """Maps normalized images (batch, 3, height, width) to feature maps, from fine to coarse.

    Attributes:
        strides: Stride of each feature map, in pixels.
        channels: Number of channels of each feature map.
        pixel_mean: RGB mean, on a scale of 0 to 1, with which the detector normalizes images.
        pixel_std: RGB standard deviation, on the same scale.
    """

    strides: tuple[int, ...] = (4, 8, 16, 32)
    channels: tuple[int, ...]
    pixel_mean: tuple[float, ...] = (0.5, 0.5, 0.5)
    pixel_std: tuple[float, ...] = (0.25, 0.25, 0.25)


class StagedBackbone(Backbone, ABC):
    """A sequence of stages, one for each of `strides`. Subclasses implement `build_stages`.

    Args:
        width: Multiplier of the channel counts.
    """

    def __init__(self, width: float) -> None:
        super().__init__()
        stages, self.channels = zip(*self.build_stages(width), strict=True)
        self.stages = nn.ModuleList(stages)

    @abstractmethod
    def build_stages(self, width: float) -> Iterable[Stage]:
        """Yield `(module, out_channels)` for each stage, with channels scaled by `width`."""

    def forward(self, x: Tensor) -> list[Tensor]:
        return [x := stage(x) for stage in self.stages]

"""The detector network, built from an `Architecture`."""

from collections.abc import Mapping, Sequence
from contextlib import suppress

import torch
from torch import Tensor, nn

from .attention import ATTENTION
from .backbones import BACKBONES, Backbone, TimmBackbone
from .config import Architecture, Candidate
from .errors import InputError
from .heads import HEADS, Grid
from .layers import SPPF
from .necks import NECKS
from .overrides import apply_overrides


class Detector(nn.Module):
    """A one-stage detector: backbone, optional SPPF and attention, neck and head.

    Args:
        architecture: The blocks and their sizes.
        num_classes: Number of object classes.
        fetch_weights: Whether to load the ImageNet weights of a pretrained backbone. Otherwise
            all weights are randomly initialized.

    Raises:
        InputError: If `architecture` is invalid, or the weights cannot be downloaded.
    """

    pixel_scale: Tensor
    pixel_shift: Tensor

    def __init__(
        self, architecture: Architecture, num_classes: int, fetch_weights: bool = False
    ) -> None:
        super().__init__()
        architecture = apply_overrides(Candidate(architecture), {}).architecture
        self.backbone = _build_backbone(architecture, fetch_weights)
        self.strides = _select_strides(architecture, self.backbone)
        channels = self.backbone.channels[-len(self.strides) :]
        self.sppf = SPPF(channels[-1]) if architecture.sppf else nn.Identity()
        self.attention = ATTENTION[architecture.attention](channels[-1])
        self.neck = NECKS[architecture.neck](channels, architecture.neck_width)
        self.head = HEADS[architecture.head](self.neck.channels, self.strides, num_classes)

        mean = torch.tensor(self.backbone.pixel_mean).view(1, 3, 1, 1)
        std = torch.tensor(self.backbone.pixel_std).view(1, 3, 1, 1)
        self.register_buffer("pixel_scale", 1 / (255 * std))
        self.register_buffer("pixel_shift", -mean / std)

    def predict_raw(self, images: Tensor) -> tuple[Tensor, Grid]:
        """Like `forward`, but return the undecoded output of `Head.forward` for `images`."""
        *features, coarsest = self.backbone(self._normalize_images(images))[-len(self.strides) :]
        attended = self.attention(coarsest := self.sppf(coarsest))
        if attended.shape != coarsest.shape:
            raise ValueError(
                f"{type(self.attention).__name__}.forward must return the shape of its input: "
                f"{tuple(coarsest.shape)}, not {tuple(attended.shape)}."
            )
        return self.head(self.neck([*features, attended]))

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """Predict boxes and class scores, without non-maximum suppression.

        Args:
            images: RGB values from 0 to 255, of shape (batch, height, width, 3). The height and
                the width are multiples of `find_size_multiple()`.

        Returns:
            Boxes (batch, N, 4) as (x1, y1, x2, y2) in pixels, and scores (batch, N, num_classes).
        """
        return self.head.decode(*self.predict_raw(images))

    @torch.no_grad()
    def find_size_multiple(self) -> int:
        """Return the step, in pixels, of the input heights and widths that the network accepts.

        It is half the coarsest stride if every block handles a feature map of odd size, as the
        built-in ones do, and at most twice that stride. This puts the detector in evaluation mode.
        """
        for multiple in self.strides[-1] // 2, self.strides[-1]:
            with suppress(RuntimeError, AssertionError, ValueError):
                self.eval()(self.pixel_scale.new_zeros(1, 3 * multiple, 5 * multiple, 3))
                return multiple
        return 2 * self.strides[-1]

    def inherit_weights(
        self,
        parent: Mapping[str, Tensor],
        classes: Sequence[str] = (),
        parent_classes: Sequence[str] = (),
    ) -> list[str]:
        """Load the state dict `parent` of a detector with the same backbone, at any greater depth.

        A later component is loaded only if it has the same tensors as the parent's, and the head
        only together with the neck. The others keep their initialization.

        Args:
            parent: The other detector's state dict.
            classes: This detector's class names, if they may differ from `parent_classes`.
            parent_classes: The other detector's. A class inherits from the one of its name.

        Returns:
            The names of the components that have weights, and did not inherit them.

        Raises:
            ValueError: `parent` lacks a tensor of the backbone.
        """
        new_names = []
        for name, component in self.named_children():
            prefix, shapes = f"{name}.", {k: v.shape for k, v in component.state_dict().items()}
            state = {k.removeprefix(prefix): v for k, v in parent.items() if k.startswith(prefix)}
            if component is self.head and tuple(classes) != tuple(parent_classes):
                labels = match_classes(classes, parent_classes)
                state = self.head.adapt_classes(state, labels, len(parent_classes))
            missing = [key for key in shapes if key not in state or state[key].shape != shapes[key]]
            if name == "backbone" and missing:
                raise ValueError(f"The parent has another backbone: it lacks {missing[0]}.")
            is_identical = not missing and len(state) == len(shapes)
            if name == "backbone" or (is_identical and (name != "head" or "neck" not in new_names)):
                component.load_state_dict({key: state[key] for key in shapes})
            elif shapes:
                new_names.append(name)
        return new_names

    def _normalize_images(self, images: Tensor) -> Tensor:
        planes = images.float().permute(0, 3, 1, 2)
        scale, shift = self.pixel_scale, self.pixel_shift
        if planes.is_cpu and not torch.onnx.is_in_onnx_export():
            # Broadcasting an image row is vectorized, and three interleaved channels are not.
            scale, shift = (torch.empty_like(planes[:1, :, :1]).copy_(x) for x in (scale, shift))
        return planes * scale + shift


def match_classes(classes: Sequence[str], parent_classes: Sequence[str]) -> list[int | None]:
    """Return the index in `parent_classes` of each of `classes`, in any case, or else None."""
    indices = {name.casefold(): index for index, name in enumerate(parent_classes)}
    indices |= {name: index for index, name in enumerate(parent_classes)}
    return [indices.get(name, indices.get(name.casefold())) for name in classes]


def _build_backbone(architecture: Architecture, fetch_weights: bool) -> Backbone:
    if architecture.backbone in BACKBONES:
        return BACKBONES[architecture.backbone](architecture.width)
    backbone = TimmBackbone(architecture.backbone, architecture.pretrained and fetch_weights)
    if architecture.depth < 1:
        backbone.drop_late_blocks(architecture.depth, architecture.image_size)
    return backbone


def _select_strides(architecture: Architecture, backbone: Backbone) -> tuple[int, ...]:
    finest = architecture.finest_stride or 0
    strides = tuple(stride for stride in backbone.strides if stride >= finest)
    if len(strides) < 2 or strides != tuple(finest << level for level in range(len(strides))):
        raise InputError(
            f"{architecture.backbone} has feature maps at strides {list(backbone.strides)}, but "
            f"finest_stride={finest} needs {finest}, {2 * finest} and so on. "
            "Change backbone or finest_stride."
        )
    return strides

"""timm models as backbones. timm is slow to import, so it is imported on first use."""

import logging
import math
import os
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import PLUGIN_HINT, InputError, format_suggestion
from .base import Backbone

# huggingface_hub reads these at import time.
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
os.environ.setdefault("HF_HUB_VERBOSITY", "error")

MIN_SHORTENED_STRIDE = 16  # earlier stages have few blocks, and stay frozen if pretrained
MAX_PROBE_SIZE = 384  # pixels


def check_timm_name(name: str, registered_names: Collection[str]) -> None:
    """Raise `InputError`, which lists `registered_names`, if timm has no model called `name`."""
    import timm

    if not timm.is_model(name):
        suggestion = format_suggestion(name, [*registered_names, *timm.list_models()])
        known = f"{', '.join(registered_names)}, and timm's models"
        raise InputError(f"Unknown backbone {name!r}.{suggestion} Known: {known}. {PLUGIN_HINT}")


def fetch_weights(name: str) -> None:
    """Download the ImageNet weights of the timm model `name` into the Hugging Face cache.

    Raises:
        InputError: If the download fails.
    """
    TimmBackbone(name, pretrained=True)


class TimmBackbone(Backbone):
    """The feature pyramid of a timm model.

    Args:
        name: The model's name in timm.
        pretrained: Whether to load its ImageNet weights, which are downloaded unless cached.

    Raises:
        InputError: If the model does not support `features_only`, or the download fails.
    """

    def __init__(self, name: str, pretrained: bool) -> None:
        import timm

        super().__init__()
        logging.getLogger("timm").setLevel(logging.ERROR)  # it warns of unused classifier weights
        try:
            self.model: Any = timm.create_model(name, pretrained=pretrained, features_only=True)
        except Exception as error:
            if not pretrained:
                raise InputError(f"timm provides no feature maps for {name}: {error}") from error
            raise InputError(
                f"The ImageNet weights of {name} could not be fetched from huggingface.co "
                f"({type(error).__name__}: {str(error).strip().partition('\n')[0]}). "
                "Check the connection, or pass --from-scratch to train without them."
            ) from error
        self.strides = tuple(self.model.feature_info.reduction())
        self.channels = tuple(self.model.feature_info.channels())
        self.pixel_mean = self.model.pretrained_cfg["mean"]
        self.pixel_std = self.model.pretrained_cfg["std"]
        self.channels_last = getattr(self.model, "output_fmt", None) == "NHWC"

    def forward(self, x: Tensor) -> list[Tensor]:
        features = self.model(x)
        return [level.permute(0, 3, 1, 2) for level in features] if self.channels_last else features

    @torch.no_grad()
    def drop_late_blocks(self, depth: float, image_size: int) -> None:
        """Replace the last blocks of each late stage by identities, which keeps state-dict keys.

        A stage is a sequence of blocks of one type, in which all but the first preserve shape.

        Args:
            depth: Fraction of the blocks to keep in each stage from `MIN_SHORTENED_STRIDE` on.
            image_size: A size that the model accepts, as some accept only one.
        """
        size = min(image_size, MAX_PROBE_SIZE)
        droppable: set[nn.Module] = set()

        def record_block(block: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> None:
            height = output.shape[1 if self.channels_last else -2]
            if inputs[0].shape == output.shape and height <= math.ceil(size / MIN_SHORTENED_STRIDE):
                droppable.add(block)

        stages = [
            module
            for module in self.model.modules()
            if isinstance(module, nn.Sequential) and len({*map(type, module)}) == 1
        ]
        hooks = [block.register_forward_hook(record_block) for stage in stages for block in stage]
        self.eval()(torch.zeros(1, 3, size, size))
        self.train()
        for hook in hooks:
            hook.remove()
        for stage in stages:
            for index in range(math.ceil(depth * len(stage)), len(stage)):
                if stage[index] in droppable:
                    stage[index] = nn.Identity()

"""The hyperparameters of a detector and of its training. The defaults describe YOLOv5s."""

from collections.abc import Mapping
from typing import Annotated, Literal

from msgspec import Meta, Struct, structs

Choice = str | int | float | bool | None
Choices = Mapping[str, Choice]

Fraction = Annotated[float, Meta(ge=0, le=1)]


class Architecture(Struct, frozen=True, forbid_unknown_fields=True):
    """The hyperparameters that define the network.

    Attributes:
        backbone: A key of `BACKBONES`, or the name of a timm model.
        pretrained: Whether a timm backbone starts from its ImageNet weights.
        width: Channel multiplier of a backbone in `BACKBONES`.
        sppf: Whether an SPPF block follows the backbone.
        attention: A key of `ATTENTION`.
        neck: A key of `NECKS`.
        neck_width: Base channel count of the neck.
        head: A key of `HEADS`.
        finest_stride: Stride of the finest detection level, in pixels. None selects the
            backbone's last three levels.
        image_size: Length of the input image's longer side, in pixels.
        depth: Fraction of the blocks that each late stage of a timm backbone keeps.
    """

    backbone: str = "csp"
    pretrained: bool = False
    width: Annotated[float, Meta(gt=0, le=4)] = 1.0
    sppf: bool = True
    attention: str = "none"
    neck: str = "c3"
    neck_width: Annotated[int, Meta(ge=8, le=1024, multiple_of=8)] = 128
    head: str = "anchor"
    finest_stride: Literal[4, 8, 16, 32] | None = None
    image_size: Annotated[int, Meta(ge=32, le=8192)] = 640
    depth: Annotated[float, Meta(gt=0, le=1)] = 1.0


class Recipe(Struct, frozen=True, forbid_unknown_fields=True):
    """The training hyperparameters.

    Attributes:
        loss: The box regression loss, a key of `LOSSES`.
        epochs: Length of the full schedule.
        batch_size: Images per optimizer step.
        optimizer: "muon" for Muon on dense convolutions and AdamW on the rest, or "adamw".
        learning_rate: Peak learning rate. None selects the default for `optimizer`.
        weight_decay: Decoupled weight decay. Biases and batch norm parameters are exempt.
        mosaic: Probability that a sample is a mosaic of four images.
        flip: Probability of a horizontal flip.
        zoom: Scale jitter. Images are enlarged or reduced by a factor of up to `1 + zoom`.
        min_image_size: If set, each batch has a size from this one up to `image_size`, so that the
            weights serve the whole range.
        repeat_threshold: A class in less than this fraction of the images is sampled more often.
            0 samples uniformly.
    """

    loss: str = "ciou"
    epochs: Annotated[int, Meta(ge=1)] = 100
    batch_size: Annotated[int, Meta(ge=2)] = 16
    optimizer: Literal["muon", "adamw"] = "muon"
    learning_rate: Annotated[float, Meta(gt=0)] | None = None
    weight_decay: Annotated[float, Meta(ge=0)] = 0.05
    mosaic: Fraction = 0.5
    flip: Fraction = 0.5
    zoom: Fraction = 0.25
    min_image_size: Annotated[int, Meta(ge=32, le=8192)] | None = None
    repeat_threshold: Fraction = 0.0


class Candidate(Struct, frozen=True):
    """One point of the search space: an `architecture` and the `recipe` that trains it."""

    architecture: Architecture = Architecture()
    recipe: Recipe = Recipe()

    @property
    def config(self) -> dict[str, Choice]:
        """All hyperparameters as a flat dictionary, with the keys that `--set` accepts."""
        return structs.asdict(self.architecture) | structs.asdict(self.recipe)

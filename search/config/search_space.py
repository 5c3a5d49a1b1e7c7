"""Search spaces: the values that each hyperparameter may take."""

import math
from collections.abc import Sequence
from typing import cast

from msgspec import Struct

from ...blocks.config import Candidate, Choice, Choices
from ...blocks.presets import PRESETS
from ...pipelines.data.input_shape import list_smaller_sizes

Axes = dict[str, tuple[Choice, ...]]


def get_default_stride(preset: Candidate) -> int:
    """Return the default `finest_stride` of `preset`: the finest of its last three levels."""
    return 16 if preset.architecture.backbone == "shuffle" else 8


def _get_choices(preset: Candidate) -> Choices:
    return preset.config | {"finest_stride": get_default_stride(preset)}


def is_ordered(axis: Sequence[Choice]) -> bool:
    """Return whether `axis` is numeric, so that adjacent values can be assumed similar."""
    return all(type(value) in (int, float) for value in axis)


class SearchSpace(Struct, frozen=True):
    """A grid of hyperparameter values.

    An axis with one value fixes that hyperparameter. One without an axis keeps its default.
    """

    axes: Axes
    starts: tuple[str, ...] = ()  # presets that are tried first and that the planner times
    large_starts: tuple[str, ...] = ()  # join them if the time budget is ample
    rung_count: int = 3
    varies_size: bool = False  # the plan adds smaller training sizes and size variants
    inherits: bool = False  # trials start from the weights of complete ones with their backbone
    varies_epochs: bool = False  # a trial with inherited weights may have another schedule
    parent_choices: dict[str, Choice] | None = None  # of the model in --init; replaces `starts`

    @property
    def size(self) -> int:
        """The number of grid points, including those that normalize to the same candidate."""
        return math.prod(map(len, self.axes.values()))

    @property
    def epochs(self) -> int:
        """The length of the full schedule. Defined once the plan has set it."""
        return cast(int, self.axes["epochs"][0])

    @property
    def image_sizes(self) -> tuple[int, ...]:
        """The image sizes in ascending order. Empty until the user or the plan sets them."""
        return cast(tuple[int, ...], self.axes.get("image_size", ()))

    @property
    def input_sizes(self) -> list[int]:
        """The ascending sizes at which the largest trials are scored. Empty without variants."""
        min_sizes = [cast(int, size) for size in self.axes.get("min_image_size", ()) if size]
        if not (min_sizes and self.image_sizes):
            return []
        return [*list_smaller_sizes(self.image_sizes[-1], min(min_sizes)), self.image_sizes[-1]]

    def get_starting_points(self) -> list[Choices]:
        """Return the initial design: each preset at the sizes that span the energy range."""
        presets = [PRESETS[name] for name in self.starts]
        if True not in self.axes.get("pretrained", ()):
            presets = [preset for preset in presets if not preset.architecture.pretrained]
        sizes = [{"image_size": size} for size in reversed(self.image_sizes)] or [{}]
        sizes = sizes[:1] if self.input_sizes else sizes  # its variants cover the smaller ones
        points = (
            [self._project(self.parent_choices)]
            if self.parent_choices
            else [*map(self._project, map(_get_choices, presets))]
        )
        return [point | size for size in sizes for point in points]

    def get_smallest_point(self) -> Choices:
        """Return the first preset with the smallest widths and size and the coarsest stride."""
        point = self._project(
            self.parent_choices or _get_choices(PRESETS[self.starts[0] if self.starts else "plain"])
        )
        indices = {"width": 0, "neck_width": 0, "image_size": 0, "finest_stride": -1}
        return point | {key: self.axes[key][i] for key, i in indices.items() if key in self.axes}

    def _project(self, config: Choices) -> dict[str, Choice]:
        """Map `config` onto the grid. A value that its axis lacks becomes the axis's last."""
        return {k: config[k] if config[k] in axis else axis[-1] for k, axis in self.axes.items()}


PAPER = SearchSpace(
    {
        "backbone": ("csp", "shuffle"),
        "sppf": (False, True),
        "attention": ("none", "se", "cbam"),
        "neck": ("c3", "dw"),
        "loss": ("ciou", "wiou"),
    },
    starts=("shuffle-dw-wiou", "yolov5s"),
)

WIDE = SearchSpace(
    {
        "backbone": (
            *PAPER.axes["backbone"],
            "shuffle-one-stem",
            "mobilenetv3_small_100",
            "mobilenetv4_conv_small",
            "resnet18",
            "plain",
            "deep",
        ),
        "pretrained": (True,),
        "width": (0.25, 0.5, 0.75, 1.0, 1.5),
        "depth": (0.5, 1.0),
        "sppf": (False, True),
        "attention": PAPER.axes["attention"],
        "neck": (*PAPER.axes["neck"], "light"),
        "neck_width": (16, 32, 48, 64, 96, 128),
        "head": ("anchor", "free"),
        "finest_stride": (4, 8, 16),
        "loss": PAPER.axes["loss"],
    },
    starts=("deep", "mobile"),
    large_starts=("deep-large", "resnet"),
    varies_size=True,
    inherits=True,
)

SPACES = {"wide": WIDE, "paper": PAPER}

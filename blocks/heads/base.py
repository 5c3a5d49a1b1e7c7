"""The base class of detection heads, with their targets and their grid of cells.

Losses use tensor shapes that do not depend on box coordinates, and mask unmatched entries. A
training step therefore never synchronizes with the device, and can be captured as a CUDA graph.
"""

import functools
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from ..losses import BoxLoss

PADDING_LABEL, IGNORED_LABEL = -1, -2


class Targets(NamedTuple):
    """The ground-truth boxes of a batch. Rows with a negative label are not objects.

    They are padding, or have `IGNORED_LABEL`: then they may be objects, and are not background.
    """

    image: Tensor  # (N,) index of the image in the batch
    label: Tensor  # (N,) class index
    boxes: Tensor  # (N, 4) as (x1, y1, x2, y2) in pixels

    @property
    def centres(self) -> Tensor:
        """Box centers (N, 2) as (x, y) in pixels."""
        return (self.boxes[:, :2] + self.boxes[:, 2:]) / 2

    @property
    def sizes(self) -> Tensor:
        """Box sizes (N, 2) as (width, height) in pixels."""
        return self.boxes[:, 2:] - self.boxes[:, :2]


class Assignment(NamedTuple):
    """The predictions that are candidates for each target. The first axis indexes `Targets`."""

    cell: Tensor  # index of the prediction's cell in the `Grid`
    flat_index: Tensor  # index among all predictions of the batch
    matched: Tensor  # whether the prediction is a positive sample for the target
    ignored: Tensor  # whether it would be one, but the target has `IGNORED_LABEL`


class Grid(NamedTuple):
    """The cells of all pyramid levels, flattened level by level in row-major order."""

    strides: Tensor  # (levels,) in pixels
    extents: Tensor  # (levels, 2) as (columns, rows)
    starts: Tensor  # (levels,) index of each level's first cell
    levels: Tensor  # (cells,) level of each cell
    centres: Tensor  # (cells, 2) as (x, y) in pixels
    cell_strides: Tensor  # (cells, 2), repeated because ONNX Runtime broadcasts short axes slowly

    def locate(self, level: Tensor, position: Tensor) -> tuple[Tensor, Tensor]:
        """Convert cell coordinates to flat cell indices.

        Args:
            level: Level indices, broadcastable with `position[..., 0]`.
            position: Integer coordinates (..., 2) as (column, row).

        Returns:
            The indices (...), which are 0 where out of bounds, and the in-bounds mask (...).
        """
        extent = self.extents[level]
        in_bounds = ((position >= 0) & (position < extent)).all(-1)
        index = self.starts[level] + position[..., 1] * extent[..., 0] + position[..., 0]
        return index * in_bounds, in_bounds


@functools.cache
def _build_grid(
    extents: tuple[tuple[int, int], ...], strides: tuple[int, ...], device: torch.device
) -> Grid:
    # Computed in NumPy, so that a traced ONNX graph stores the results as constants.
    counts, level_strides = np.prod(extents, axis=1), np.array(strides, np.float32)
    cells = np.concatenate([np.indices((h, w)).reshape(2, -1).T[:, ::-1] for w, h in extents])
    levels = np.repeat(np.arange(len(strides)), counts)
    cell_strides = level_strides[levels, None].repeat(2, axis=1)
    centers = (cells.astype(np.float32) + 0.5) * cell_strides
    arrays = level_strides, extents, np.cumsum(counts) - counts, levels, centers, cell_strides
    return Grid(*(torch.from_numpy(np.ascontiguousarray(array)).to(device) for array in arrays))


class Head(nn.Module, ABC):
    """Base class of detection heads: one 1x1 convolution per pyramid level.

    Args:
        in_channels: Number of input channels at each level, from fine to coarse.
        strides: Stride of each level, in pixels.
        outputs: Number of predicted values per cell.
    """

    num_anchors = 1  # predictions per cell

    def __init__(self, in_channels: Sequence[int], strides: Sequence[int], outputs: int) -> None:
        super().__init__()
        self.strides = tuple(strides)
        self.convs = nn.ModuleList(nn.Conv2d(channels, outputs, 1) for channels in in_channels)

    def forward(self, levels: list[Tensor]) -> tuple[Tensor, Grid]:
        """Map the feature maps `levels` to raw predictions (batch, cells, outputs) and a grid."""
        maps = [conv(x) for conv, x in zip(self.convs, levels, strict=True)]
        raw = torch.cat([x.flatten(2).transpose(1, 2) for x in maps], dim=1).float()
        extents = tuple((int(x.shape[3]), int(x.shape[2])) for x in maps)
        return raw, _build_grid(extents, self.strides, raw.device)

    @property
    def biases(self) -> list[Tensor]:
        """The bias (outputs,) of each level's convolution, for initialization in place."""
        return [conv.get_parameter("bias").data for conv in self.convs]

    @abstractmethod
    def fit(self, box_sizes: Tensor, boxes_per_image: float, image_area: int) -> None:
        """Initialize priors, such as anchors and biases, from the training split.

        Args:
            box_sizes: Sizes (N, 2) of the ground-truth boxes, as (width, height) in pixels.
            boxes_per_image: Mean number of boxes in an image.
            image_area: Area of the network's input, in pixels.
        """

    @abstractmethod
    def decode(self, raw: Tensor, grid: Grid) -> tuple[Tensor, Tensor]:
        """Decode `raw` and `grid`, the outputs of `forward`.

        Returns:
            Boxes (batch, N, 4) as (x1, y1, x2, y2) in pixels, and scores (batch, N, num_classes).
        """

    def describe_decoding(self) -> dict[str, Any] | None:
        """Return the arguments with which the runtimes' `HeadDecoder` equals `decode`, or None."""
        return None

    def adapt_classes(
        self, parent: Mapping[str, Tensor], parent_labels: Sequence[int | None], parent_count: int
    ) -> dict[str, Tensor]:
        """Return the state dict `parent` of a head like this one, with this head's classes.

        The class scores must be the last outputs of each of a cell's `num_anchors` predictions. A
        tensor with another layout is returned unchanged.

        Args:
            parent: The other head's state dict.
            parent_labels: For each class of this head, its index in the other. A new class has
                None, and keeps its present weights.
            parent_count: The other head's number of classes.
        """
        state = dict(parent)
        for name, own in self.convs.state_dict(prefix="convs.").items():
            rows = own.cpu().unflatten(0, (self.num_anchors, -1)).clone()
            offset = rows.shape[1] - len(parent_labels)
            shape = self.num_anchors * (offset + parent_count), *own.shape[1:]
            if name in state and state[name].shape == shape:
                source = state[name].unflatten(0, (self.num_anchors, -1))
                rows[:, :offset] = source[:, :offset]
                for label, parent_label in enumerate(parent_labels):
                    if parent_label is not None:
                        rows[:, offset + label] = source[:, offset + parent_label]
                state[name] = rows.flatten(0, 1)
        return state

    @abstractmethod
    def loss(self, raw: Tensor, grid: Grid, targets: Targets, box_loss: BoxLoss) -> Tensor:
        """Assign the targets to cells, and return the batch's total loss as a scalar.

        Args:
            raw: Raw predictions (batch, cells, outputs), from `forward`.
            grid: The cells of `raw`.
            targets: The ground-truth boxes, which may include padding.
            box_loss: The box regression loss.
        """


def convert_to_xyxy(centers: Tensor, sizes: Tensor) -> Tensor:
    """Return boxes (..., 4) as (x1, y1, x2, y2) from their `centers` and `sizes` (..., 2)."""
    half_sizes = sizes / 2
    return torch.cat([centers - half_sizes, centers + half_sizes], dim=-1)


def compute_loss_mask(assignment: Assignment, like: Tensor) -> Tensor:
    """Return 0 for each ignored prediction that is not positive, else 1, in the shape of `like`."""
    _, index, matched, ignored = assignment
    is_ignored, is_positive = (
        scatter_max(index, x.to(like.dtype), like) for x in (ignored, matched)
    )
    return 1 - is_ignored * (1 - is_positive)


def scatter_max(index: Tensor, values: Tensor, like: Tensor) -> Tensor:
    """Scatter `values` to the flat `index` of zeros shaped as `like`, keeping each maximum."""
    zeros = like.new_zeros(like.numel())
    return zeros.scatter_reduce_(0, index.flatten(), values.flatten(), "amax").view(like.shape)

"""An anchor-free head with center sampling, after FCOS. Tian et al., arXiv 1904.01355."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from ..losses import BoxLoss, Overlap, area
from .base import (
    IGNORED_LABEL,
    Assignment,
    Grid,
    Head,
    Targets,
    compute_loss_mask,
    convert_to_xyxy,
    scatter_max,
)

BOX_GAIN = 2.0
BASE_SIZE = 5.0  # in cells; a box is assigned to the two levels where its size is nearest to this
PRIOR_PROBABILITY = 0.01  # the initial class score, as in RetinaNet


def _decode_boxes(regression: Tensor, centers: Tensor, strides: Tensor) -> Tensor:
    offset, log_scale = regression.split(2, dim=-1)
    centers = centers + offset * strides
    return convert_to_xyxy(centers, log_scale.clamp(-8, 8).exp() * (BASE_SIZE * strides))


class AnchorFreeHead(Head):
    """Predicts one box per cell, with class scores that also estimate the box's IoU.

    The scores are trained by Quality Focal Loss with beta = 1. Li et al., arXiv 2006.04388.

    Args:
        in_channels: Number of input channels at each level, from fine to coarse.
        strides: Stride of each level, in pixels.
        num_classes: Number of object classes.
    """

    neighbors: Tensor  # (9, 2) offsets of a 3x3 neighborhood, in cells

    def __init__(
        self, in_channels: Sequence[int], strides: Sequence[int], num_classes: int
    ) -> None:
        super().__init__(in_channels, strides, 4 + num_classes)
        self.num_classes = num_classes
        steps = torch.tensor([0, -1, 1])
        self.register_buffer("neighbors", torch.cartesian_prod(steps, steps), persistent=False)

    def fit(self, box_sizes: Tensor, boxes_per_image: float, image_area: int) -> None:
        for bias in self.biases:
            bias[:4] = 0
            bias[4:] = math.log(PRIOR_PROBABILITY / (1 - PRIOR_PROBABILITY))

    def decode(self, raw: Tensor, grid: Grid) -> tuple[Tensor, Tensor]:
        regression, logits = raw.split([4, self.num_classes], dim=-1)
        return _decode_boxes(regression, grid.centres, grid.cell_strides), logits.sigmoid()

    def describe_decoding(self) -> dict[str, Any] | None:
        priors = [[[BASE_SIZE * stride] * 2] for stride in self.strides]
        is_builtin = (
            type(self).decode is AnchorFreeHead.decode and type(self).forward is Head.forward
        )
        return {"kind": "free", "strides": self.strides, "priors": priors} if is_builtin else None

    def _assign_targets(self, raw: Tensor, grid: Grid, targets: Targets) -> Assignment:
        """Assign each box to the cells inside it, among the 3x3 around its center on two levels.

        A cell inside several boxes takes the one with the nearest center. The result's tensors
        have the shape (N, 2, 9).
        """
        centers, sizes = targets.centres[:, None, None], targets.sizes[:, None, None]
        finer = (area(sizes).sqrt() / (BASE_SIZE * self.strides[0])).log2().floor().long()
        level = torch.cat([finer, finer + 1], dim=1).clamp(0, len(self.strides) - 1)
        stride = grid.strides[level][..., None]
        cell, matched = grid.locate(level, (centers / stride).long() + self.neighbors)
        matched[:, 1] &= level[:, 1] > level[:, 0]  # clamping may have made the two levels equal
        offset = (grid.centres[cell] - centers).abs()
        # The cell that contains a box's center counts as inside it, however small the box is.
        inside = (2 * offset <= torch.maximum(sizes, stride)).all(-1)
        ignored = matched & inside & (targets.label == IGNORED_LABEL)[:, None, None]
        matched = matched & inside & (targets.label >= 0)[:, None, None]

        index = targets.image[:, None, None] * raw.shape[1] + cell
        priority = matched / (1 + offset.square().sum(-1))
        max_priority = scatter_max(index, priority, raw[..., 0]).flatten()[index]
        return Assignment(cell, index, matched & (priority == max_priority), ignored)

    def loss(self, raw: Tensor, grid: Grid, targets: Targets, box_loss: BoxLoss) -> Tensor:
        cell, index, matched, _ = assignment = self._assign_targets(raw, grid, targets)
        regression, logits = raw.flatten(0, 1).split([4, self.num_classes], dim=-1)
        assigned = regression.index_select(0, index.flatten()).view(*index.shape, 4)
        boxes = _decode_boxes(assigned, grid.centres[cell], grid.cell_strides[cell])
        overlap = Overlap(boxes, targets.boxes[:, None, None])
        box_losses = box_loss(overlap, matched) * matched

        logit_index = index * self.num_classes + targets.label.clamp(min=0)[:, None, None]
        quality = scatter_max(logit_index, overlap.iou.detach() * matched, logits)
        bce = binary_cross_entropy_with_logits(logits, quality, reduction="none")
        focal_losses = (
            bce * (quality - logits.sigmoid()).abs() * compute_loss_mask(assignment, logits[:, :1])
        )
        return (focal_losses.sum() + BOX_GAIN * box_losses.sum()) / matched.sum().clamp(min=1)

"""The anchor-based head of YOLOv5, which derives from Redmon and Farhadi, arXiv 1804.02767."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits, one_hot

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

ANCHORS_PER_LEVEL = 3
MAX_ANCHOR_RATIO = 4.0  # a box matches an anchor if width and height are within this factor
LEVEL_BALANCE = (4.0, 1.0, 0.4, 0.1, 0.03)  # weights of the objectness loss, from fine to coarse
BOX_GAIN = 0.05
OBJECTNESS_GAIN_PER_PIXEL = 1.0 / 640**2
CLASS_GAIN_PER_CLASS = 0.5 / 80


def fit_anchors(box_sizes: Tensor, num_anchors: int) -> Tensor:
    """Cluster box sizes by k-means in log space, after Redmon and Farhadi, arXiv 1612.08242.

    Args:
        box_sizes: Sizes (N, 2) as (width, height).
        num_anchors: Number of clusters.

    Returns:
        Anchor sizes (num_anchors, 2), in order of increasing area.
    """
    points = box_sizes.log()
    points = points[points.sum(1).argsort(stable=True)]
    means = points[((torch.arange(num_anchors) + 0.5) / num_anchors * len(points)).long()]
    for _ in range(30):
        nearest = torch.cdist(points, means).argmin(1, keepdim=True).expand(-1, 2)
        means = means.scatter_reduce(0, nearest, points, "mean", include_self=False)
    return means[means.sum(1).argsort(stable=True)].exp()


def _decode_boxes(activated: Tensor, centers: Tensor, strides: Tensor, anchors: Tensor) -> Tensor:
    offset, scale = (2 * activated).split(2, dim=-1)
    return convert_to_xyxy(offset * strides + (centers - strides), scale * scale * anchors)


class AnchorHead(Head):
    """Predicts a box, an objectness score and class scores for each of a cell's three anchors.

    Args:
        in_channels: Number of input channels at each level, from fine to coarse.
        strides: Stride of each level, in pixels.
        num_classes: Number of object classes.
    """

    num_anchors = ANCHORS_PER_LEVEL
    anchors: Tensor  # (levels, anchors, 2) as (width, height) in pixels
    balance: Tensor  # (levels,)

    def __init__(
        self, in_channels: Sequence[int], strides: Sequence[int], num_classes: int
    ) -> None:
        super().__init__(in_channels, strides, ANCHORS_PER_LEVEL * (5 + num_classes))
        self.num_classes = num_classes
        default_sizes = torch.tensor([[2.0, 2.0], [3.0, 5.0], [5.0, 3.0]])  # in cells
        self.register_buffer("anchors", torch.tensor(strides)[:, None, None] * default_sizes)
        balance = torch.tensor(LEVEL_BALANCE[: len(strides)])
        self.register_buffer("balance", balance, persistent=False)

    def fit(self, box_sizes: Tensor, boxes_per_image: float, image_area: int) -> None:
        num_anchors = len(self.strides) * ANCHORS_PER_LEVEL
        self.anchors.copy_(fit_anchors(box_sizes, num_anchors).view_as(self.anchors))
        for bias, stride in zip(self.biases, self.strides, strict=True):
            anchors_per_image = ANCHORS_PER_LEVEL * image_area / stride**2
            bias = bias.view(ANCHORS_PER_LEVEL, -1)
            bias[:, 4] = math.log(boxes_per_image / anchors_per_image)
            bias[:, 5:] = -math.log(max(self.num_classes - 1, 1))

    def decode(self, raw: Tensor, grid: Grid) -> tuple[Tensor, Tensor]:
        num_boxes = len(grid.levels) * ANCHORS_PER_LEVEL
        activated = raw.sigmoid().reshape(-1, num_boxes, 5 + self.num_classes)
        regression, objectness, class_scores = activated.split([4, 1, self.num_classes], dim=-1)
        cell = torch.arange(num_boxes, device=raw.device) // ANCHORS_PER_LEVEL
        anchors = self.anchors[grid.levels].flatten(0, 1)
        boxes = _decode_boxes(regression, grid.centres[cell], grid.cell_strides[cell], anchors)
        return boxes, objectness * class_scores if self.num_classes > 1 else objectness

    def describe_decoding(self) -> dict[str, Any] | None:
        fields = {"kind": "anchor", "strides": self.strides, "priors": self.anchors.tolist()}
        is_builtin = type(self).decode is AnchorHead.decode and type(self).forward is Head.forward
        return fields if is_builtin else None

    def _assign_targets(self, raw: Tensor, grid: Grid, targets: Targets) -> Assignment:
        """Assign each box to the anchors of similar size in its center cell and two neighbors.

        The result's tensors broadcast to (N, levels, anchors, 3).
        """
        position = targets.centres[:, None] / grid.strides[:, None]
        center = position.long()
        step = torch.where(position - center < 0.5, -1, 1)  # toward the nearer neighbor
        axes = torch.eye(2, dtype=center.dtype, device=raw.device)
        nearest = torch.stack([center, center + step * axes[0], center + step * axes[1]], dim=2)
        levels = torch.arange(len(self.strides), device=raw.device)
        cell, in_bounds = grid.locate(levels[:, None, None], nearest[:, :, None])
        log_ratio = (targets.sizes[:, None, None] / self.anchors).log().abs().amax(-1)
        suitable = (log_ratio < math.log(MAX_ANCHOR_RATIO))[..., None] & in_bounds
        labels = targets.label.view(-1, 1, 1, 1)
        anchor = torch.arange(ANCHORS_PER_LEVEL, device=raw.device)[:, None]
        index = (targets.image.view(-1, 1, 1, 1) * raw.shape[1] + cell) * ANCHORS_PER_LEVEL + anchor
        return Assignment(
            cell, index, suitable & (labels >= 0), suitable & (labels == IGNORED_LABEL)
        )

    def loss(self, raw: Tensor, grid: Grid, targets: Targets, box_loss: BoxLoss) -> Tensor:
        cell, index, matched, _ = assignment = self._assign_targets(raw, grid, targets)
        rows = raw.reshape(-1, 5 + self.num_classes)
        assigned = rows.index_select(0, index.flatten()).view(*index.shape, 5 + self.num_classes)
        weight = matched / matched.sum((0, 2, 3), keepdim=True).clamp(min=1)  # a mean per level

        priors = grid.centres[cell], grid.cell_strides[cell], self.anchors[:, :, None]
        boxes = _decode_boxes(assigned[..., :4].sigmoid(), *priors)
        overlap = Overlap(boxes, targets.boxes.view(-1, 1, 1, 1, 4))
        total = BOX_GAIN * (box_loss(overlap, matched) * weight).sum()

        objectness = rows[:, 4].view(len(raw), -1, ANCHORS_PER_LEVEL)
        target_iou = scatter_max(index, overlap.iou.detach() * matched, objectness)
        bce = binary_cross_entropy_with_logits(objectness, target_iou, reduction="none")
        bce = bce * compute_loss_mask(assignment, objectness)
        cell_counts = area(grid.extents)
        gain = OBJECTNESS_GAIN_PER_PIXEL * cell_counts[0] * self.strides[0] ** 2
        total = total + gain * (bce.mean((0, 2)) * (self.balance / cell_counts)[grid.levels]).sum()

        if self.num_classes > 1:
            logits = assigned[..., 5:]
            labels = one_hot(targets.label.clamp(min=0), self.num_classes).float()
            labels = labels[:, None, None, None].expand_as(logits)
            bce = binary_cross_entropy_with_logits(logits, labels, reduction="none").mean(-1)
            total = total + CLASS_GAIN_PER_CLASS * self.num_classes * (bce * weight).sum()
        return total

"""IoU-based box regression losses. Each entry of `LOSSES` is called with the total step count."""

import math
from collections.abc import Callable

import torch
from torch import Tensor, nn

EPSILON = 1e-7


class Overlap:
    """The geometry of pairs of boxes, from which IoU-based losses are computed.

    Args:
        predicted: Predicted boxes (..., 4) as (x1, y1, x2, y2).
        true: Ground-truth boxes in the same format, broadcastable with `predicted`.

    Attributes:
        predicted: The argument of that name.
        true: The argument of that name.
        size: Width and height (..., 2) of the predicted box.
        true_size: Width and height (..., 2) of the ground-truth box.
        enclosing: Width and height (..., 2) of the smallest box that encloses both.
        union: Area of the union.
        iou: Intersection over union.
        distance_squared: Squared distance between the centers.
        diagonal_squared: Squared diagonal of the enclosing box.
    """

    def __init__(self, predicted: Tensor, true: Tensor) -> None:
        self.predicted, self.true = predicted, true
        low, high = predicted.chunk(2, dim=-1)
        true_low, true_high = true.chunk(2, dim=-1)
        self.size, self.true_size = high - low, true_high - true_low
        overlap_size = torch.minimum(high, true_high) - torch.maximum(low, true_low)
        self.enclosing = self.size + self.true_size - overlap_size
        intersection = area(overlap_size.clamp(min=0))
        self.union = area(self.size) + area(self.true_size) - intersection + EPSILON
        self.iou = intersection / self.union
        self.distance_squared = (low + high - true_low - true_high).square().sum(-1) / 4
        self.diagonal_squared = self.enclosing.square().sum(-1) + EPSILON


def area(size: Tensor) -> Tensor:
    """Return the areas (...) of boxes whose width and height are `size` (..., 2)."""
    width, height = size.unbind(-1)  # the backward pass of prod() synchronizes with the device
    return width * height


def _check_unreduced(loss: nn.Module, inputs: tuple[Overlap, ...], output: Tensor) -> None:
    """A reduced loss would broadcast in the head, and average over the unmatched pairs too."""
    if inputs and output.shape != (expected := inputs[0].iou.shape):
        raise ValueError(
            f"{type(loss).__name__}.forward must return one loss per pair, in the shape of "
            f"overlap.iou: {tuple(expected)}, not {tuple(output.shape)}."
        )


class BoxLoss(nn.Module):
    """Base class of box regression losses.

    Args:
        steps: Total number of optimizer steps in the training run.
    """

    def __init__(self, steps: int) -> None:
        super().__init__()
        self.register_forward_hook(_check_unreduced)

    def forward(self, overlap: Overlap, matched: Tensor) -> Tensor:
        """Return the unreduced loss of each pair, in the shape of `overlap.iou`.

        Args:
            overlap: The pairs of predicted and ground-truth boxes.
            matched: Boolean mask of the valid pairs. The head discards the other pairs' losses.
        """
        raise NotImplementedError


class CompleteIoU(BoxLoss):
    """CIoU loss, which penalizes center distance and aspect ratio. Zheng et al., arXiv 1911.08287.

    `v` and `alpha` are the paper's aspect ratio term and its trade-off weight.
    """

    def forward(self, overlap: Overlap, matched: Tensor) -> Tensor:
        angle = torch.atan2(*overlap.true_size.unbind(-1)) - torch.atan2(*overlap.size.unbind(-1))
        v = 4 / math.pi**2 * angle.square()
        iou_loss = 1 - overlap.iou
        alpha = (v / (iou_loss + v + EPSILON)).detach()
        return iou_loss + overlap.distance_squared / overlap.diagonal_squared + alpha * v


def compute_gradient_gain(beta: Tensor, alpha: float = 1.9, delta: float = 3.0) -> Tensor:
    """Return Wise-IoU's non-monotonic focusing coefficient, which peaks for average boxes.

    Args:
        beta: The outlier degree: each box's IoU loss divided by the running mean of that loss.
        alpha: Sets the position of the peak, which is at `beta = 1 / ln(alpha)`.
        delta: The outlier degree at which the gain is 1.
    """
    return beta / (delta * torch.exp((beta - delta) * math.log(alpha)))


class WiseIoU(BoxLoss):
    """Wise-IoU v3 loss, with dynamic non-monotonic focusing. Tong et al., arXiv 2301.10051."""

    mean_miss: Tensor  # running mean of the IoU loss; the name is a checkpoint key

    def __init__(self, steps: int) -> None:
        super().__init__(steps)
        # The initial value's weight decays to 5% after a third of the steps, when gains slow down.
        self.momentum = 1 - 0.05 ** (3 / steps)
        self.register_buffer("mean_miss", torch.ones(()))

    def forward(self, overlap: Overlap, matched: Tensor) -> Tensor:
        iou_loss = 1 - overlap.iou
        if self.training:
            batch_mean = (iou_loss.detach() * matched).sum() / matched.sum().clamp(min=1)
            self.mean_miss.lerp_(batch_mean, self.momentum * matched.any().float())
        attention = torch.exp(overlap.distance_squared / overlap.diagonal_squared.detach())
        return compute_gradient_gain(iou_loss.detach() / self.mean_miss) * attention * iou_loss


LOSSES: dict[str, Callable[[int], BoxLoss]] = {"ciou": CompleteIoU, "wiou": WiseIoU}

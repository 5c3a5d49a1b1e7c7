"""The Muon optimizer: momentum, orthogonalized by a Newton-Schulz iteration.

See Jordan et al., "Muon: An optimizer for hidden layers in neural networks", 2024.
`torch.optim.Muon` accepts only 2D parameters, and processes them one at a time in bfloat16, which
most CPUs emulate slowly.
"""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.7750, 2.0315)
NEWTON_SCHULZ_STEPS = 3
MOMENTUM = 0.9
# Without blocking, the largest matrices take longer than the network's passes on small images.
MAX_BLOCK_ROWS = 64


def orthogonalize(matrices: Tensor) -> Tensor:
    """Move the singular values of `matrices` (count, rows, columns) toward 1.

    The shorter axis is split into equal blocks of at most `MAX_BLOCK_ROWS`, which are
    orthogonalized independently.
    """
    _, rows, columns = matrices.shape
    if rows > columns:
        return orthogonalize(matrices.mT).mT
    block_rows = next(size for size in range(min(rows, MAX_BLOCK_ROWS), 0, -1) if rows % size == 0)
    return _run_newton_schulz(matrices.reshape(-1, block_rows, columns)).view(matrices.shape)


def _run_newton_schulz(matrices: Tensor) -> Tensor:
    """Iterate on the small Gram matrices, so that the wide `matrices` are multiplied only twice."""
    gram = matrices @ matrices.mT
    # The Gram matrix's norm bounds the largest singular value more tightly than the matrix's own.
    bound = gram.norm(dim=(1, 2), keepdim=True) + 1e-18
    gram = gram / bound
    product = factor = _evaluate_polynomial(gram)
    for _ in range(NEWTON_SCHULZ_STEPS - 1):
        gram = factor @ gram @ factor
        factor = _evaluate_polynomial(gram)
        product = factor @ product
    return (bound.rsqrt() * product) @ matrices


def _evaluate_polynomial(gram: Tensor) -> Tensor:
    constant, linear, quadratic = NEWTON_SCHULZ_COEFFICIENTS
    value = torch.baddbmm(gram, gram, gram, beta=linear, alpha=quadratic)
    value.diagonal(dim1=1, dim2=2).add_(constant)
    return value


class Muon(torch.optim.Optimizer):
    """Muon for 4D convolution weights, with Nesterov momentum and decoupled weight decay.

    Weights of equal shape are updated as one batch, whose state is stored under the first of them.

    Args:
        param_groups: Parameter groups, each with "params", "lr" and "weight_decay".
    """

    def __init__(self, param_groups: Iterable[dict[str, Any]]) -> None:
        super().__init__(param_groups, {})

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        """Update all weights that have a gradient. `closure` is ignored."""
        for group in self.param_groups:
            weights_by_shape = defaultdict(list)
            for weight in group["params"]:
                if weight.grad is not None:
                    weights_by_shape[weight.shape].append(weight)
            for weights in weights_by_shape.values():
                self._update_weights(weights, group["lr"], group["weight_decay"])

    def _update_weights(self, weights: list[Any], lr: Tensor, weight_decay: float) -> None:
        # The permutation matches the channels-last memory format.
        gradients = torch.stack([weight.grad.permute(0, 2, 3, 1) for weight in weights])
        state = self.state[weights[0]]
        if not state:
            state["momentum"] = torch.zeros_like(gradients)
        state["momentum"].lerp_(gradients, 1 - MOMENTUM)
        matrices = gradients.lerp_(state["momentum"], MOMENTUM).flatten(2)
        shape_scale = max(1.0, matrices.shape[1] / matrices.shape[2]) ** 0.5
        updates = (orthogonalize(matrices) * (lr * shape_scale)).reshape(gradients.shape)
        decay_factor = 1 - lr * weight_decay
        for weight, update in zip(weights, updates.permute(0, 1, 4, 2, 3), strict=True):
            weight.mul_(decay_factor).sub_(update)

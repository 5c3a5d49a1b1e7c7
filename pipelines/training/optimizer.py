"""Parameter groups, their optimizers and the learning rate schedule."""

from collections import defaultdict

import torch
from torch import Tensor, nn

from ...blocks.config import Candidate
from ...blocks.detector import Detector
from .muon import Muon

DEFAULT_LEARNING_RATES = {"muon": 0.02, "adamw": 0.003}
AUXILIARY_LR_MULTIPLIER = 0.3  # for AdamW's parameters when the optimizer is Muon
PRETRAINED_LR_MULTIPLIER = 0.3  # the full learning rate destroys pretrained features
WARM_UP_END = 0.05  # fraction of the schedule
DECAY_START = 0.4  # fraction of the schedule


def get_lr_multiplier(progress: float) -> float:
    """Return the warmup-stable-decay schedule's factor at `progress`, which runs from 0 to 1."""
    return min(progress / WARM_UP_END, 1.0, (1 - progress) / (1 - DECAY_START))


class CombinedOptimizer:
    """Muon for the hidden dense convolutions if the recipe selects it, and AdamW for the rest.

    Args:
        detector: The model. Its frozen parameters are excluded.
        candidate: Supplies the recipe, and whether the backbone is pretrained.
        device: The device of the parameters.
    """

    def __init__(self, detector: Detector, candidate: Candidate, device: torch.device) -> None:
        recipe, use_muon = candidate.recipe, candidate.recipe.optimizer == "muon"
        base_lr = recipe.learning_rate or DEFAULT_LEARNING_RATES[recipe.optimizer]
        muon_weights = _find_hidden_dense_weights(detector) if use_muon else set()
        pretrained = {*detector.backbone.parameters()} if candidate.architecture.pretrained else ()

        partitions = defaultdict(list)
        for weight in detector.parameters():
            if weight.requires_grad:
                key = weight in muon_weights, weight in pretrained, weight.ndim > 1
                partitions[key].append(weight)
        muon_groups, adamw_groups = [], []
        for (is_muon, is_pretrained, has_decay), weights in partitions.items():
            peak_lr = base_lr * (AUXILIARY_LR_MULTIPLIER if use_muon and not is_muon else 1)
            group = {
                "params": weights,
                "peak_lr": peak_lr * (PRETRAINED_LR_MULTIPLIER if is_pretrained else 1),
                "lr": torch.zeros((), device=device),  # a CUDA graph would freeze a Python float
                "weight_decay": recipe.weight_decay if has_decay else 0.0,
            }
            (muon_groups if is_muon else adamw_groups).append(group)

        is_cuda = device.type == "cuda"
        adamw = torch.optim.AdamW(adamw_groups, betas=(0.9, 0.99), fused=True, capturable=is_cuda)
        self._optimizers = [adamw, Muon(muon_groups)] if muon_groups else [adamw]

    def update_learning_rates(self, progress: float) -> None:
        """Set each group's learning rate for `progress`, the completed fraction of the schedule."""
        for optimizer in self._optimizers:
            for group in optimizer.param_groups:
                group["lr"].fill_(group["peak_lr"] * get_lr_multiplier(progress))

    def step(self) -> None:
        """Update the parameters and clear their gradients."""
        for optimizer in self._optimizers:
            optimizer.step()
            optimizer.zero_grad()

    def state_dict(self) -> dict[str, Tensor]:
        """Return the state as flat tensors, keyed by "OPTIMIZER_INDEX.PARAMETER_INDEX.NAME"."""
        return {
            f"{optimizer_index}.{weight_index}.{name}": value
            for optimizer_index, optimizer in enumerate(self._optimizers)
            for weight_index, state in optimizer.state_dict()["state"].items()
            for name, value in state.items()
        }

    def load_state_dict(self, tensors: dict[str, Tensor]) -> None:
        """Restore the `tensors` that `state_dict` returned."""
        for key, value in tensors.items():
            optimizer_index, weight_index, name = key.split(".")
            optimizer = self._optimizers[int(optimizer_index)]
            weights = [weight for group in optimizer.param_groups for weight in group["params"]]
            weight = weights[int(weight_index)]
            # Fused AdamW assumes that a weight's state has the weight's memory format.
            template = weight if value.shape == weight.shape else value
            restored = torch.empty_like(template, device=weight.device).copy_(value)
            optimizer.state[weight][name] = restored


def _find_hidden_dense_weights(detector: Detector) -> set[Tensor]:
    """Return the weights of all ungrouped convolutions except the input layer and the head."""
    layers = set(detector.modules()) - set(detector.head.modules())
    convs = (layer for layer in layers if isinstance(layer, nn.Conv2d))
    return {conv.weight for conv in convs if conv.groups == 1 and conv.in_channels > 3}

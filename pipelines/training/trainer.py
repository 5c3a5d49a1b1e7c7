"""The training loop."""

import itertools
import math
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from ...blocks.backbones import Backbone
from ...blocks.config import Candidate
from ...blocks.detector import Detector
from ...blocks.heads import Targets
from ...blocks.losses import LOSSES
from ..data.image_cache import CachedDataset
from ..data.input_shape import compute_input_shape, list_smaller_sizes
from ..models.cuda_graph import CudaGraphRunner
from ..models.device import ComputeDevice
from .data_loader import DataLoader
from .depthwise import patch_depthwise_backward
from .memory import predict_in_micro_batches
from .optimizer import CombinedOptimizer

DIVERGENCE_MESSAGE = "Training diverged. Try a lower learning_rate in --set"
STATISTICS_BATCH_COUNT = 12
MAX_FROZEN_STRIDE = 8  # deeper features transfer only to images that resemble ImageNet's


class Trainer:
    """Owns the detector, loss, optimizer and data loader of one training run.

    Args:
        candidate: The hyperparameters.
        seed: Seed of the initialization and the augmentation. It reseeds torch's global generator.
        data: The dataset, cached at the candidate's image size.
        compute: The device to train on.
        fetch_weights: Whether to load a pretrained backbone's ImageNet weights. They are not
            needed if a checkpoint is loaded next.
        micro_batch_count: Number of micro-batches per batch. More of them use less memory.
    """

    def __init__(
        self,
        candidate: Candidate,
        seed: int,
        data: CachedDataset,
        compute: ComputeDevice,
        *,
        fetch_weights: bool,
        micro_batch_count: int = 1,
    ) -> None:
        architecture, recipe = candidate.architecture, candidate.recipe
        self.seed, self.compute, self.micro_batch_count = seed, compute, micro_batch_count
        torch.manual_seed(seed)
        self.detector = Detector(architecture, len(data.classes), fetch_weights)
        stride = self.detector.strides[-1]
        self.shape = compute_input_shape(architecture.image_size, data.aspect, stride)
        split = data.open_split("train", architecture.image_size)
        self.smaller_sizes = list_smaller_sizes(architecture.image_size, recipe.min_image_size)
        self.size_multiple = self.detector.find_size_multiple() if self.smaller_sizes else stride
        self.data_loader = DataLoader(
            split, self.shape, stride, recipe, compute, self.size_multiple
        )
        self.total_steps = recipe.epochs * self.data_loader.steps_per_epoch

        box_sizes = torch.from_numpy(self.data_loader.box_sizes).float()
        image_area = self.shape.height * self.shape.width
        self.detector.head.fit(box_sizes, len(box_sizes) / len(split), image_area)
        self._frozen_layers = []
        if architecture.pretrained:
            canvas_size = self.data_loader.canvas_size
            self._frozen_layers = freeze_early_layers(self.detector.backbone, canvas_size)
        compute.move_module(self.detector)
        if compute.bf16 and not compute.is_cuda:
            patch_depthwise_backward(self.detector)
        self.box_loss = LOSSES[recipe.loss](self.total_steps).to(compute.device)
        self.optimizer = CombinedOptimizer(self.detector, candidate, compute.device)
        self._loss_sum = torch.zeros((), device=compute.device)
        # A CUDA graph needs extra memory, and brings no speedup if a batch saturates the GPU.
        use_graph = compute.is_cuda and micro_batch_count == 1
        self._run_step = CudaGraphRunner(self._train_step) if use_graph else self._train_step

    def run_epoch(self, epoch: int) -> Iterator[int]:
        """Train the zero-based `epoch`, and yield the cumulative step count after each step."""
        torch.manual_seed(self.seed + epoch)  # makes dropout reproducible after a resume
        self.detector.train()
        for layer in self._frozen_layers:
            layer.training = False
        self._loss_sum.zero_()
        first_step = epoch * self.data_loader.steps_per_epoch
        batches = self.data_loader.iter_batches(self.seed, epoch)
        for step, (images, targets) in enumerate(batches, first_step):
            self.optimizer.update_learning_rates((step + 0.5) / self.total_steps)
            self._run_step(images, *targets)
            yield step + 1

    @torch.no_grad()
    def update_batch_norm_statistics(self, epoch: int) -> None:
        """Recompute batch norm statistics on the first batches of the zero-based `epoch`.

        Call this between `run_epoch` and evaluation. Running averages lag behind rapidly changing
        weights, which makes early scores noisy. See PreciseBN: Wu and Johnson, arXiv 2105.07576.
        """
        modules = self.detector.modules()
        layers = [m for m in modules if isinstance(m, nn.BatchNorm2d) and m.training]
        for layer in layers:
            layer.reset_running_stats()
        batches = self.data_loader.iter_batches(self.seed, epoch)
        batches = itertools.islice(batches, STATISTICS_BATCH_COUNT)
        chunks = (images.tensor_split(self.micro_batch_count) for images, _ in batches)
        for count, micro_batch in enumerate(itertools.chain.from_iterable(chunks), 1):
            for layer in layers:
                layer.momentum = 1 / count  # a cumulative average
            with self.compute.autocast():
                self.detector.predict_raw(micro_batch)

    def get_epoch_loss(self) -> float:
        """Return the mean loss of the last epoch.

        Raises:
            FloatingPointError: If the loss is not finite.
        """
        loss = self._loss_sum.item() / self.data_loader.steps_per_epoch
        if not math.isfinite(loss):
            raise FloatingPointError(DIVERGENCE_MESSAGE)
        return loss

    def check_weights(self) -> None:
        """Raise `FloatingPointError` if a parameter or buffer is not finite.

        A finite loss does not cover the last update, or the batch norm statistics.
        """
        if not all(tensor.isfinite().all() for tensor in self.detector.state_dict().values()):
            raise FloatingPointError(DIVERGENCE_MESSAGE)

    def _train_step(self, images: Tensor, *targets: Tensor) -> None:
        with self.compute.autocast():
            if self.micro_batch_count == 1:
                raw, grid = self.detector.predict_raw(images)
            else:
                raw, grid = predict_in_micro_batches(self.detector, images, self.micro_batch_count)
        loss = self.detector.head.loss(raw, grid, Targets(*targets), self.box_loss)
        loss.backward()
        self.optimizer.step()
        self._loss_sum += loss.detach()

    def _get_components(self) -> dict[str, nn.Module | CombinedOptimizer]:
        # The keys are the stored prefixes of a checkpoint's tensor names.
        return {"detector/": self.detector, "loss/": self.box_loss, "optimisers/": self.optimizer}

    def state_dict(self) -> dict[str, Tensor]:
        """Return the state of the detector, the loss and the optimizer as flat tensors."""
        return {
            prefix + key: value
            for prefix, component in self._get_components().items()
            for key, value in component.state_dict().items()
        }

    def load_state_dict(self, tensors: dict[str, Tensor]) -> None:
        """Restore the `tensors` that `state_dict` returned."""
        for prefix, component in self._get_components().items():
            state = {k.removeprefix(prefix): v for k, v in tensors.items() if k.startswith(prefix)}
            component.load_state_dict(state)


def freeze_early_layers(backbone: Backbone, image_size: tuple[int, int]) -> list[nn.Module]:
    """Freeze the parameters that produce the feature maps up to `MAX_FROZEN_STRIDE`.

    Args:
        backbone: The backbone, on the CPU. It is left in evaluation mode.
        image_size: Size in pixels of the probe image that identifies those parameters.

    Returns:
        The frozen layers. They must stay in evaluation mode to keep their batch norm statistics.
    """
    levels = zip(backbone.eval()(torch.zeros(1, 3, *image_size)), backbone.strides, strict=True)
    if not (early_features := [x for x, stride in levels if stride <= MAX_FROZEN_STRIDE]):
        return []
    early_features[-1].sum().backward()  # only the parameters upstream of it receive a gradient
    for weight in backbone.parameters():
        weight.requires_grad_(weight.grad is None)
        weight.grad = None
    return [
        layer
        for layer in backbone.modules()
        if any(not weight.requires_grad for weight in layer.parameters(recurse=False))
    ]

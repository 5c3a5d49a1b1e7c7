"""The loader of augmented training batches."""

import math
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ...blocks.config import Recipe
from ...blocks.heads import PADDING_LABEL, Targets
from ..data.image_cache import CachedSplit
from ..data.input_shape import InputShape, list_smaller_sizes
from ..models.device import ComputeDevice
from ..runtimes.resizing import PADDING
from .augmentation import AugmentationParams, CpuAugmenter, GpuAugmenter, sample_augmentation

MIN_CROP_SIZE = 256  # pixels
CROP_TO_BOX_RATIO = 3  # leaves context around a large box
MAX_GPU_MEMORY_FRACTION = 0.25  # of the free memory, for keeping the split on the GPU
PADDING_ROW = 0, PADDING_LABEL, 0, 0, 1, 1  # image index, label, x1, y1, x2, y2
# A few batches give a smaller size most of its possible gain, and more lower the accuracy at the
# full size. The smaller sizes share the remaining probability equally.
FULL_SIZE_PROBABILITY = 0.75
INVERSE_GOLDEN_RATIO = (math.sqrt(5) - 1) / 2


def compute_canvas_size(shape: InputShape, box_sizes: np.ndarray, stride: int) -> tuple[int, int]:
    """Choose the size of training samples: a crop if that halves the pixel count, else `shape`.

    Args:
        shape: The network's input shape at inference.
        box_sizes: Sizes (N, 2) of the ground-truth boxes, as (width, height) in pixels.
        stride: The detector's largest stride, of which the crop size is a multiple.

    Returns:
        The width and the height in pixels.
    """
    large_box_size = np.quantile(box_sizes.max(1), 0.95)
    side = math.ceil(max(MIN_CROP_SIZE, CROP_TO_BOX_RATIO * large_box_size) / stride) * stride
    crop, full = (min(side, shape.width), min(side, shape.height)), (shape.width, shape.height)
    return crop if 2 * math.prod(crop) <= math.prod(full) else full


def downscale_batch(
    images: Tensor, targets: Targets, scale: float, size_multiple: int
) -> tuple[Tensor, Targets]:
    """Resize `images` (batch, height, width, 3) and `targets` by `scale`, and pad as in inference.

    The result's height and width are multiples of `size_multiple`.
    """
    if scale == 1:
        return images, targets
    height, width = (round(scale * length) for length in images.shape[1:3])
    # Only the CPU has an 8-bit kernel.
    planes = (images if images.is_cpu else images.float()).permute(0, 3, 1, 2)
    planes = functional.interpolate(planes, (height, width), mode="bilinear", antialias=True)
    padding = 0, -width % size_multiple, 0, -height % size_multiple
    planes = functional.pad(planes, padding, value=PADDING)
    return planes.permute(0, 2, 3, 1), targets._replace(boxes=targets.boxes * scale)


class DataLoader:
    """Produces augmented batches that depend only on the seed and the epoch index.

    Args:
        split: The training split.
        shape: The network's input shape at inference.
        stride: The detector's largest stride.
        recipe: Supplies the batch size, the number of epochs and the augmentation settings.
        compute: The device on which batches are returned.
        size_multiple: The step of a downscaled batch's height and width. The default is `stride`.
    """

    def __init__(
        self,
        split: CachedSplit,
        shape: InputShape,
        stride: int,
        recipe: Recipe,
        compute: ComputeDevice,
        size_multiple: int | None = None,
    ) -> None:
        self.split, self.recipe, self.compute = split, recipe, compute
        boxes = split.get_scaled_boxes()[~split.crowd]
        self.box_sizes = boxes[:, 2:] - boxes[:, :2]
        self.canvas_size = compute_canvas_size(shape, self.box_sizes, stride)
        self.steps_per_epoch = math.ceil(len(split) / recipe.batch_size)
        self._target_capacity, self._size_multiple = 1, size_multiple or stride
        sizes = list_smaller_sizes(shape.image_size, recipe.min_image_size)
        self._scales = np.array([*sizes, shape.image_size]) / shape.image_size
        probabilities = [(1 - FULL_SIZE_PROBABILITY) / len(sizes) for _ in sizes]
        self._scale_quantiles = np.cumsum(probabilities)  # where each smaller scale ends
        free_gpu_bytes = torch.cuda.mem_get_info(compute.device)[0] if compute.is_cuda else 0
        fits_on_gpu = split.pixels.nbytes < MAX_GPU_MEMORY_FRACTION * free_gpu_bytes
        augmenter_class = GpuAugmenter if fits_on_gpu else CpuAugmenter
        self._augmenter = augmenter_class(split, self.canvas_size, compute.device)

    def iter_batches(self, seed: int, epoch: int) -> Iterator[tuple[Tensor, Targets]]:
        """Iterate over the batches of the zero-based `epoch` of the run with `seed`.

        Yields:
            RGB images (batch, height, width, 3) with values from 0 to 255, and their targets.
        """
        recipe, rng = self.recipe, np.random.default_rng([seed, epoch])
        count, progress = self.steps_per_epoch * recipe.batch_size, (epoch + 0.5) / recipe.epochs
        params = sample_augmentation(self.split, self.canvas_size, count, recipe, progress, rng)
        images = self._augmenter.render_batches(params, recipe.batch_size)
        # A low-discrepancy sequence, so that any few batches represent all of the scales.
        quantiles = (rng.random() + INVERSE_GOLDEN_RATIO * np.arange(self.steps_per_epoch)) % 1
        scales = self._scales[np.searchsorted(self._scale_quantiles, quantiles)].tolist()
        for batch in zip(images, self._iter_targets(params), scales, strict=True):
            scaled_images, targets = downscale_batch(*batch, self._size_multiple)
            yield self.compute.to_memory_format(scaled_images), targets

    def use_mean_scale(self) -> None:
        """Give every batch the mean pixel count, so that a few steps predict an epoch's time."""
        probabilities = np.diff([0, *self._scale_quantiles, 1])
        self._scales[:] = math.sqrt(probabilities @ self._scales**2)

    def _iter_targets(self, params: AugmentationParams) -> Iterator[Targets]:
        batch_index, image_index = np.divmod(params.sample_indices, self.recipe.batch_size)
        counts = np.bincount(batch_index, minlength=self.steps_per_epoch)
        # Each new padded length needs a new CUDA graph capture, so capacity grows geometrically.
        if counts.max() > self._target_capacity:
            self._target_capacity = 2 * int(counts.max())
        rows = np.tile(np.array(PADDING_ROW, np.float32), (len(counts), self._target_capacity, 1))
        rank = np.arange(len(batch_index)) - (counts.cumsum() - counts)[batch_index]
        rows[batch_index, rank] = np.column_stack([image_index, params.labels, params.boxes])
        table = torch.from_numpy(rows).to(self.compute.device)
        columns = table[..., 0].long(), table[..., 1].long(), table[..., 2:]
        for step, count in enumerate(counts.tolist()):
            length = self._target_capacity if self.compute.is_cuda else count
            yield Targets(*(column[step, :length] for column in columns))

"""Data augmentation: mosaic, scale jitter, translation, horizontal flip and color gain.

`sample_augmentation` draws the parameters of a whole epoch and transforms its boxes. An augmenter
then renders the images. Each sample is a canvas of four tiles, and each tile shows one image under
an affine transform (mosaic: Bochkovskiy et al., arXiv 2004.10934). Without mosaic, the first tile
covers the canvas and the others are empty.
"""

from collections.abc import Iterator
from typing import NamedTuple

import cv2
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ...blocks.config import Recipe
from ...blocks.heads import IGNORED_LABEL
from ..data.image_cache import CachedSplit
from ..runtimes.resizing import PADDING
from .sampling import compute_repeat_factors, sample_image_indices

TILE_COUNT = 4
MOSAIC_END = 0.85  # fraction of the schedule; later epochs see whole images, as inference does
MOSAIC_SCALE = 0.75
TRANSLATION_JITTER = 0.1  # as a fraction of the tile's size
ASPECT_JITTER = 0.1
BRIGHTNESS_JITTER = 0.25
COLOR_JITTER = 0.05
OBJECT_CROP_PROBABILITY = 0.75  # the other tiles are uniform crops, which supply background
MIN_VISIBLE_FRACTION = 0.25  # of a box's area, for it to remain a target
GPU_CHUNK_PIXEL_COUNT = 1 << 22

Floats = NDArray[np.float64]
Ints = NDArray[np.int64]


class AugmentationParams(NamedTuple):
    """The transforms and targets of an epoch's samples.

    A point `p` of the image in tile `t` maps to `p * scales[:, t] + offsets[:, t]` on the canvas.
    """

    image_indices: Ints  # (samples, tiles) into the split
    tiles: Ints  # (samples, tiles, 4) as (x1, y1, x2, y2) on the canvas
    scales: Floats  # (samples, tiles, 2), negative where flipped
    offsets: Floats  # (samples, tiles, 2) in pixels
    gains: Floats  # (samples, 3) for red, green and blue
    sample_indices: Ints  # (boxes,) the sample of each box, in ascending order
    labels: Ints  # (boxes,) with IGNORED_LABEL for a crowd or an uncertain box
    boxes: Floats  # (boxes, 4) as (x1, y1, x2, y2) on the canvas


def sample_augmentation(
    split: CachedSplit,
    canvas_size: tuple[int, int],
    sample_count: int,
    recipe: Recipe,
    progress: float,
    rng: np.random.Generator,
) -> AugmentationParams:
    """Draw the augmentation parameters of one epoch.

    Args:
        split: The training images.
        canvas_size: Size of a sample, as (width, height) in pixels.
        sample_count: Number of samples.
        recipe: Supplies `mosaic`, `flip`, `zoom` and `repeat_threshold`.
        progress: Fraction of the schedule that is complete. Mosaic stops at `MOSAIC_END`.
        rng: The random number generator.
    """
    shape = sample_count, TILE_COUNT
    factors = compute_repeat_factors(split, recipe.repeat_threshold)
    image_indices = sample_image_indices(factors, shape, rng)
    is_mosaic = rng.random(sample_count) < (recipe.mosaic if progress < MOSAIC_END else 0)
    tiles = _sample_tiles(canvas_size, is_mosaic, rng)

    zoom = (1 + recipe.zoom) ** rng.uniform(-1, 1, (*shape, 1))
    scales = zoom * (1 + ASPECT_JITTER) ** rng.uniform(-1, 1, (*shape, 2))
    scales[is_mosaic] *= MOSAIC_SCALE
    scales[..., 0] *= np.where(rng.random(shape) < recipe.flip, -1, 1)

    boxes = split.get_scaled_boxes()
    focus = _sample_focus_points(split, boxes, image_indices, rng)
    offsets = _sample_offsets(split.sizes[image_indices] * scales, focus * scales, tiles, rng)
    gains = (1 + BRIGHTNESS_JITTER) ** rng.uniform(-1, 1, (sample_count, 1))
    gains = gains * rng.uniform(1 - COLOR_JITTER, 1 + COLOR_JITTER, (sample_count, 3))

    tile_index, box_index = _index_boxes(split, image_indices.ravel())
    corners = boxes[box_index].reshape(-1, 2, 2) * scales.reshape(-1, 1, 2)[tile_index]
    corners = np.sort(corners + offsets.reshape(-1, 1, 2)[tile_index], axis=1)
    bounds = tiles.reshape(-1, 2, 2)[tile_index]
    clipped = corners.clip(bounds[:, :1], bounds[:, 1:])
    visible_area, area = (np.ptp(points, axis=1).prod(1) for points in (clipped, corners))
    keep = visible_area > MIN_VISIBLE_FRACTION * area
    labels = np.where(split.crowd, IGNORED_LABEL, split.labels)[box_index[keep]]
    sample_indices = tile_index[keep] // TILE_COUNT
    targets = sample_indices, labels, clipped[keep].reshape(-1, 4)
    return AugmentationParams(image_indices, tiles, scales, offsets, gains, *targets)


def _sample_tiles(size: tuple[int, int], is_mosaic: np.ndarray, rng: np.random.Generator) -> Ints:
    centers = np.where(is_mosaic[:, None], rng.uniform(0.3, 0.7, (len(is_mosaic), 2)), 1) * size
    centers = centers.round().astype(np.int64)[:, None]
    quadrants = np.array([[0, 0], [1, 0], [0, 1], [1, 1]], bool)
    return np.concatenate([np.where(quadrants, centers, 0), np.where(quadrants, size, centers)], -1)


def _sample_focus_points(
    split: CachedSplit, boxes: Floats, image_indices: Ints, rng: np.random.Generator
) -> Floats:
    """Draw the point of each image that its tile must contain, which is usually a box's center."""
    focus = rng.random((*image_indices.shape, 2)) * split.sizes[image_indices]
    counts = split.box_counts[image_indices]
    on_object = (counts > 0) & (rng.random(image_indices.shape) < OBJECT_CROP_PROBABILITY)
    selected = boxes[split.box_starts[image_indices[on_object]] + rng.integers(counts[on_object])]
    focus[on_object] = (selected[:, :2] + selected[:, 2:]) / 2
    return focus


def _sample_offsets(sizes: Floats, focus: Floats, tiles: Ints, rng: np.random.Generator) -> Floats:
    """Draw offsets that put each `focus` inside its tile, and leave little of the tile as padding.

    `sizes` and `focus` are already scaled, so they are negative where the image is flipped.
    """
    origin, tile_size = tiles[..., :2], tiles[..., 2:] - tiles[..., :2]
    offsets = origin + tile_size * rng.uniform(0.1, 0.9, tile_size.shape) - focus
    edge_aligned = origin - sizes.clip(max=0), origin + tile_size - sizes.clip(min=0)
    offsets = offsets.clip(np.minimum(*edge_aligned), np.maximum(*edge_aligned))
    return offsets + tile_size * rng.uniform(-TRANSLATION_JITTER, TRANSLATION_JITTER, origin.shape)


def _index_boxes(split: CachedSplit, image_indices: Ints) -> tuple[Ints, Ints]:
    """Return the tile index and the index in `split` of every box of every tile's image."""
    counts = split.box_counts[image_indices]
    tile_index = np.repeat(np.arange(len(image_indices)), counts)
    rank = np.arange(len(tile_index)) - (counts.cumsum() - counts)[tile_index]
    return tile_index, split.box_starts[image_indices[tile_index]] + rank


def _invert_transforms(params: AugmentationParams) -> tuple[np.ndarray, np.ndarray]:
    """Return the scales and offsets that map pixel indices of the canvas to those of the image."""
    scales = 1 / params.scales
    return scales, (0.5 - params.offsets) * scales - 0.5  # pixel i has its center at i + 0.5


class CpuAugmenter:
    """Renders samples with OpenCV, from the memory-mapped image cache.

    Args:
        split: The training images.
        size: Size of the canvas, as (width, height) in pixels.
        device: The device to which batches are copied.
    """

    def __init__(self, split: CachedSplit, size: tuple[int, int], device: torch.device) -> None:
        self.split, self.size, self.device = split, size, device

    def render_batches(self, params: AugmentationParams, batch_size: int) -> Iterator[Tensor]:
        """Yield the samples of `params` as uint8 RGB images (batch_size, height, width, 3)."""
        scales, offsets = _invert_transforms(params)
        offsets = offsets + params.tiles[..., :2] * scales
        matrices = np.concatenate([scales[..., None] * np.eye(2), offsets[..., None]], axis=-1)
        width, height = self.size
        flags, border = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP, (PADDING,) * 3
        for start in range(0, len(matrices), batch_size):
            batch = np.empty((batch_size, height, width, 3), np.uint8)
            for index, canvas in enumerate(batch, start):
                tiles = params.image_indices[index], params.tiles[index].tolist(), matrices[index]
                for image_index, (x1, y1, x2, y2), matrix in zip(*tiles, strict=True):
                    if x2 > x1 and y2 > y1:
                        image = self.split.get_image(image_index)
                        canvas[y1:y2, x1:x2] = cv2.warpAffine(
                            image, matrix, (x2 - x1, y2 - y1), flags=flags, borderValue=border
                        )
                cv2.transform(canvas, np.diag(params.gains[index]), dst=canvas)
            images = torch.from_numpy(batch)
            if self.device.type == "cuda":
                images = images.pin_memory()
            yield images.to(self.device, non_blocking=images.is_pinned())


class GpuAugmenter:
    """Keeps the whole split on `device`, and renders many samples at once by bilinear sampling.

    The arguments are those of `CpuAugmenter`.
    """

    def __init__(self, split: CachedSplit, size: tuple[int, int], device: torch.device) -> None:
        self.split, self.device = split, device
        self.pixels = torch.tensor(split.pixels, device=device)
        axes = (torch.arange(length, device=device) for length in size)
        self.points = torch.stack(torch.meshgrid(*axes, indexing="xy"), dim=-1)

    def render_batches(self, params: AugmentationParams, batch_size: int) -> Iterator[Tensor]:
        """Yield the samples of `params` as float32 RGB images (batch_size, height, width, 3)."""
        arrays = (
            params.tiles[:, 0, 2:],
            self.split.pixel_starts[params.image_indices],
            self.split.sizes[params.image_indices],
            *(array.astype(np.float32) for array in (*_invert_transforms(params), params.gains)),
        )
        batch_pixel_count = batch_size * self.points[..., 0].numel()
        chunk_size = batch_size * max(1, GPU_CHUNK_PIXEL_COUNT // batch_pixel_count)
        tensors = (torch.from_numpy(array.copy()).to(self.device) for array in arrays)
        for chunk in zip(*(tensor.split(chunk_size) for tensor in tensors), strict=True):
            yield from self._render_chunk(chunk).split(batch_size)

    def _render_chunk(self, chunk: tuple[Tensor, ...]) -> Tensor:
        mosaic_centers, pixel_starts, image_sizes, scales, offsets, gains = chunk
        is_right, is_below = (self.points >= mosaic_centers[:, None, None]).unbind(-1)
        tile = torch.arange(len(gains), device=self.device)[:, None, None], is_right + 2 * is_below
        start, (width, height) = pixel_starts[tile], image_sizes[tile].unbind(-1)
        source = self.points * scales[tile] + offsets[tile]
        corner = source.floor()
        x_weight, y_weight = (source - corner).split(1, dim=-1)
        column, row = corner.long().unbind(-1)

        def gather_pixels(x: Tensor, y: Tensor) -> Tensor:
            inside = (x >= 0) & (x < width) & (y >= 0) & (y < height)
            values = self.pixels[(start + y * width + x) * inside]
            return torch.where(inside[..., None], values, PADDING).float()

        top = gather_pixels(column, row).lerp(gather_pixels(column + 1, row), x_weight)
        bottom = gather_pixels(column, row + 1).lerp(gather_pixels(column + 1, row + 1), x_weight)
        return (top.lerp(bottom, y_weight) * gains[:, None, None]).clamp(max=255)

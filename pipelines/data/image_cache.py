"""A disk cache of decoded and resized images, which all workers memory-map.

The OS page cache keeps as much in memory as fits, so a dataset may be larger than memory.
"""

import shutil
from collections.abc import Callable, Collection, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import ClassVar

import msgspec
import numpy as np
import safetensors.numpy
from numpy.typing import NDArray

from ...blocks.errors import InputError
from ..utils.filesystem import atomic_write, get_cache_directory
from ..utils.serialization import FORMAT_VERSION, compute_digest, write_record
from ..utils.system import get_core_count
from .cache_eviction import lock_cache_entry
from .config import DEFAULT_PREPROCESSING, Preprocessing
from .dataset import Dataset, Sample
from .images import read_resized_images
from .input_shape import Aspect
from .membership import MEMBERSHIP_FILE, compute_membership
from .split_labels import SplitLabels, stack_labels, stack_sizes

DECODE_BATCH_SIZE = 128
RESIZE_REVISION = 1  # increment when the pixels of the current preprocessing version change


class CachedDataset(msgspec.Struct, frozen=True):
    """A serializable reference to a dataset in the cache.

    Attributes:
        directory: The cache entry.
        fingerprint: See `Dataset`.
        classes: See `Dataset`.
        aspect: The result of `compute_typical_aspect`.
        preprocessing: The conversion with which the images were decoded.
    """

    directory: str
    fingerprint: str
    classes: tuple[str, ...]
    aspect: Aspect
    preprocessing: Preprocessing = DEFAULT_PREPROCESSING

    @property
    def membership_file(self) -> Path:
        return Path(self.directory, MEMBERSHIP_FILE)

    def open_split(self, name: str, image_size: int) -> CachedSplit:
        """Memory-map the split `name`, which must have been cached at `image_size` pixels."""
        directory = Path(self.directory)
        pixels_file = _get_pixels_path(directory, name, image_size)
        return CachedSplit(_get_labels_path(directory, name), pixels_file, image_size)

    def list_files(self) -> list[Path]:
        """Return the files of every cached split and size. They are immutable."""
        return sorted(Path(self.directory).glob("[!.]*.*"))  # excludes temporary and lock files


class CachedSplit(SplitLabels):
    """The memory-mapped images and the labels of one split, at one size.

    Args:
        labels_file: A safetensors file with the boxes and the source image sizes.
        pixels_file: The concatenated RGB pixels.
        image_size: The longer side of each cached image, in pixels.
    """

    # Called on each read, as the heartbeat of jobs without training steps, such as evaluation.
    read_listeners: ClassVar[list[Callable[[], None]]] = []

    def __init__(self, labels_file: Path, pixels_file: Path, image_size: int) -> None:
        super().__init__(safetensors.numpy.load_file(labels_file))
        self.sizes = _scale_sizes(self.source_sizes, image_size)
        self.pixel_starts = np.concatenate([[0], self.sizes.prod(1).cumsum()])
        # Read-only, because the kernel rejects a copy-on-write mapping larger than memory.
        self.pixels = np.asarray(np.memmap(pixels_file, np.uint8, "r")).reshape(-1, 3)

    def get_image(self, index: int) -> NDArray[np.uint8]:
        """Return a read-only view (H, W, 3) of the RGB image at `index`."""
        for listener in self.read_listeners:
            listener()
        width, height = self.sizes[index]
        start = self.pixel_starts[index]
        return self.pixels[start : start + width * height].reshape(height, width, 3)

    def get_scaled_boxes(self) -> NDArray[np.float64]:
        """Return all boxes (N, 4) in pixels of the cached images."""
        return self.boxes * np.tile(self.sizes / self.source_sizes, 2)[self.box_images]


def cache_images(
    dataset: Dataset, image_sizes: Collection[int], splits: Collection[str] = ("train", "val")
) -> CachedDataset:
    """Decode and store the splits and sizes of `dataset` that are not cached yet.

    Args:
        dataset: The source of the images.
        image_sizes: The lengths of the longer side, in pixels.
        splits: The names of the splits to cache.

    Raises:
        InputError: An image cannot be decoded, or the cache has too little disk space.
    """
    preprocessing = dataset.preprocessing
    revision = [RESIZE_REVISION] if preprocessing.version > 1 else []
    lineage = filter(None, [dataset.model_label_digest, dataset.inherited])
    key = compute_digest([dataset.fingerprint, preprocessing, FORMAT_VERSION, *revision, *lineage])
    directory, aspect = get_cache_directory("pixels") / key, compute_typical_aspect(dataset)
    data = CachedDataset(
        str(directory), dataset.fingerprint, dataset.classes, aspect, preprocessing
    )
    with lock_cache_entry(directory):
        if "train" in splits and not data.membership_file.exists():
            write_record(data.membership_file, compute_membership(dataset))
        for name in splits:
            samples = dataset.splits[name]
            if not _get_labels_path(directory, name).exists():
                _write_labels(samples, _get_labels_path(directory, name))
            files = {size: _get_pixels_path(directory, name, size) for size in image_sizes}
            if missing := {size: file for size, file in files.items() if not file.exists()}:
                _check_disk_space(samples, missing, directory)
                _write_pixels(samples, missing, preprocessing)
    return data


def compute_typical_aspect(dataset: Dataset) -> Aspect:
    """Return the 90th percentile of the relative height and width of `dataset`'s images."""
    samples = dataset.splits.get("train") or next(iter(dataset.splits.values()))
    sizes = stack_sizes(samples)
    width, height = np.quantile(sizes / sizes.max(1, keepdims=True), 0.9, axis=0, method="higher")
    return round(float(height), 4), round(float(width), 4)


def _get_labels_path(directory: Path, split: str) -> Path:
    return directory / f"{split}.safetensors"


def _get_pixels_path(directory: Path, split: str, image_size: int) -> Path:
    return directory / f"{split}-{image_size}.rgb"


def _scale_sizes(sizes: NDArray[np.int64], image_size: int) -> NDArray[np.int64]:
    scaled = sizes * (image_size / sizes.max(-1, keepdims=True))
    return scaled.round().clip(min=1).astype(np.int64)


def _write_labels(samples: Sequence[Sample], path: Path) -> None:
    with atomic_write(path, durable=True) as temporary_path:
        safetensors.numpy.save_file(stack_labels(samples), temporary_path)


def _check_disk_space(
    samples: Sequence[Sample], image_sizes: Iterable[int], directory: Path
) -> None:
    sizes = stack_sizes(samples)
    required = sum(3 * _scale_sizes(sizes, size).prod(1).sum() for size in image_sizes)
    if required > (free := shutil.disk_usage(directory).free):
        raise InputError(
            f"The decoded images need {required / 1e9:.1f} GB in {directory.parent}, which has "
            f"{free / 1e9:.1f} GB free. Empty that directory, set LPSEARCH_CACHE to a larger "
            "disk, or pass a smaller --image-size."
        )


def _write_pixels(
    samples: Sequence[Sample], files: dict[int, Path], preprocessing: Preprocessing
) -> None:
    def decode_sample(sample: Sample) -> list[NDArray[np.uint8]]:
        images, size = read_resized_images(sample.image, files, preprocessing)
        if size != (sample.width, sample.height):
            raise InputError(
                f"{sample.image} is {size[0]}x{size[1]} pixels, but was {sample.width}x"
                f"{sample.height} when the dataset was loaded. Run the command again."
            )
        return images

    with ExitStack() as stack:
        paths = [stack.enter_context(atomic_write(file, durable=True)) for file in files.values()]
        outputs = [stack.enter_context(path.open("wb")) for path in paths]
        pool = stack.enter_context(ThreadPoolExecutor(get_core_count()))
        for start in range(0, len(samples), DECODE_BATCH_SIZE):
            for images in pool.map(decode_sample, samples[start : start + DECODE_BATCH_SIZE]):
                for output, image in zip(outputs, images, strict=True):
                    output.write(image.data)

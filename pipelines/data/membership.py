"""Content hashes of the images in each split, which are stored with every study and model."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from msgspec import Struct, field
from numpy.typing import NDArray

from ..utils.serialization import read_record
from .dataset import Dataset, Sample
from .near_duplicates import BATCH_SIZE, stack_thumbnails

MEMBERSHIP_FILE = "model.splits.json"
INHERITED = "inherited"  # stands for a split: the training images of parents and teachers
MAX_HAMMING_DISTANCE = 18  # of 128 bits, between an image and its resized or recompressed copy
MAX_MATCH_COUNT = 3  # more training images than this match only in a static scene


class SplitMembership(Struct, frozen=True):
    """Hashes of the images of each split, concatenated. They hold no names and no pixels.

    Attributes:
        digests: 8 bytes for each image, which identify its exact pixels.
        perceptual_hashes: 16 bytes for each training image, which survive re-encoding and resizing.
    """

    digests: dict[str, bytes]
    perceptual_hashes: dict[str, bytes] = field(default_factory=dict)

    @property
    def image_counts(self) -> dict[str, int]:
        """The number of images in each split, without held-out ones that are `INHERITED`."""
        digests = {split: np.frombuffer(content, "<u8") for split, content in self.digests.items()}
        inherited = digests.pop(INHERITED, [])
        return {
            split: len(own if split == "train" else own[~np.isin(own, inherited)])
            for split, own in digests.items()
        }

    def contains(self, split: str, samples: Sequence[Sample]) -> NDArray[np.bool_]:
        """Return a mask of the `samples` whose exact pixels were in `split`."""
        return np.isin(stack_digests(samples), np.frombuffer(self.digests.get(split, b""), "<u8"))

    def find_training_images(self, samples: Sequence[Sample]) -> NDArray[np.bool_]:
        """Return a mask of the `samples` that are training images or re-encoded copies of one."""
        is_training = self.contains("train", samples) | self.contains(INHERITED, samples)
        is_known = is_training | self.contains("val", samples) | self.contains("test", samples)
        stored = np.frombuffer(b"".join(self.perceptual_hashes.values()), "<u8").reshape(-1, 2)
        stored = np.unique(stored, axis=0)  # a parent shares images with its child
        unknown = np.flatnonzero(~is_known).tolist() if len(stored) else []
        hashes = _compute_perceptual_hashes([samples[index] for index in unknown])
        for index, query in zip(unknown, hashes, strict=True):
            distances = sum(np.bitwise_count(stored[:, half] ^ query[half]) for half in (0, 1))
            match_count = np.count_nonzero(distances <= MAX_HAMMING_DISTANCE)
            is_training[index] = query.any() and 0 < match_count <= MAX_MATCH_COUNT
        return is_training


def compute_membership(dataset: Dataset) -> SplitMembership:
    """Return the hashes of the splits of `dataset`, which must have a "train" split."""
    splits = dataset.splits
    if dataset.preprocessing.version == 1 and dataset.source:
        # Format 1 hashed differently decoded pixels, so reload the files for current hashes.
        reloaded = dataset.source.load(for_training=False).splits.values()
        by_path = {sample.image: sample for samples in reloaded for sample in samples}
        splits = {
            name: [by_path[sample.image] for sample in samples if sample.image in by_path]
            for name, samples in splits.items()
        }
    digests = {name: stack_digests(samples).tobytes() for name, samples in splits.items()}
    hashes = build_training_membership(splits["train"]).perceptual_hashes
    inherited = dataset.inherited or SplitMembership({})
    # Excluded images stay listed under their split, so that an automatic split is reproduced.
    digests |= {name: digests.get(name, b"") + extra for name, extra in inherited.digests.items()}
    return SplitMembership(digests, hashes | inherited.perceptual_hashes)


def build_training_membership(samples: Sequence[Sample]) -> SplitMembership:
    """Return the membership whose only split is "train", with `samples`."""
    hashes = _compute_perceptual_hashes(samples).tobytes()
    return SplitMembership({"train": stack_digests(samples).tobytes()}, {"train": hashes})


def read_membership(directory: Path) -> SplitMembership | None:
    """Return the membership in a model or study `directory`, or None for format version 1."""
    path = directory / MEMBERSHIP_FILE
    return read_record(path, SplitMembership) if path.exists() else None


def stack_digests(samples: Sequence[Sample]) -> NDArray[np.uint64]:
    """Return the pixel digests of `samples`."""
    return np.array([sample.digest for sample in samples], "<u8")


def _compute_perceptual_hashes(samples: Sequence[Sample]) -> NDArray[np.uint64]:
    """Return 128-bit hashes (N, 2): the signs of each thumbnail's low DCT coefficients (pHash)."""
    from .thumbnail_matching import SIDE, normalize_contrast

    cosines = np.cos(np.pi * np.outer(np.arange(1, 13), np.arange(SIDE) + 0.5) / SIDE)
    hashes = np.zeros((len(samples), 16), np.uint8)
    for start in range(0, len(samples), BATCH_SIZE):
        thumbnails = stack_thumbnails(samples[start : start + BATCH_SIZE])
        images = normalize_contrast(thumbnails, sigma=3, ignore_padding=False)
        spectra = (cosines @ images.reshape(-1, SIDE, SIDE) @ cosines.T).reshape(len(images), -1)
        hashes[start : start + BATCH_SIZE] = np.packbits(spectra[:, :128] > 0.01, axis=1)
    return hashes.view("<u8")

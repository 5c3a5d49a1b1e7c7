"""Merging of several datasets by class name."""

import dataclasses
from collections.abc import Sequence
from itertools import chain, compress
from typing import NamedTuple

import numpy as np

from .dataset import BOX_FIELDS, Sample, Splits
from .membership import SplitMembership
from .path_names import SPLITS, fold_name
from .splits import find_leaks, format_removal_note, remove_shared_images, sort_by_path

MAX_REMOVED_FRACTION = 0.5  # of the training images; above it, the datasets show one static scene


class Part(NamedTuple):
    """One of the datasets to merge. Its labels are ids of the merged classes."""

    splits: Splits
    class_ids: set[int]  # the classes that it labels
    has_automatic_split: bool


def merge_class_names(class_lists: Sequence[Sequence[str]]) -> list[dict[str, str]]:
    """Map the names of each of `class_lists` to their first spelling, ignoring case."""
    spellings: dict[str, str] = {}
    mappings = []
    for names in class_lists:
        exact = set(spellings.values())
        mappings.append({n: n if n in exact else spellings.get(fold_name(n), n) for n in names})
        spellings = {fold_name(name): name for name in mappings[-1].values()} | spellings
    return mappings


def merge_splits(
    parts: Sequence[Part], notes: list[str], membership: SplitMembership | None
) -> Splits:
    """Merge datasets, and remove the held-out images of each from the others' training images.

    Args:
        parts: The datasets, in order of priority for images and classes that they share.
        notes: Receives descriptions of the removed images.
        membership: The splits of an earlier run, whose training images are then kept.
    """
    samples, splits = _merge_samples(parts), {}
    for name in SPLITS:
        if digests := {sample.digest for part in parts for sample in part.splits.get(name, ())}:
            splits[name] = [sample for sample in samples if sample.digest in digests]
    remove_shared_images(splits, notes)
    if "train" in splits and any(part.has_automatic_split for part in parts):
        if membership:
            exempt = compress(samples, membership.contains("train", samples))
        else:  # leaks within one dataset are only reported, as they are without merging
            exempt = chain(*(find_leaks(part.splits) for part in parts if "train" in part.splits))
        allowed = {sample.digest for sample in exempt}
        leaks = {sample for sample in find_leaks(splits) if sample.digest not in allowed}
        kept = [sample for sample in splits["train"] if sample not in leaks]
        removed_count = len(splits["train"]) - len(kept)
        if 0 < removed_count <= MAX_REMOVED_FRACTION * len(splits["train"]):
            splits["train"] = kept
            reason = "near-duplicates of another dataset's held-out images"
            notes.append(format_removal_note(reason, removed_count))
    return splits


def _merge_samples(parts: Sequence[Part]) -> list[Sample]:
    """Return the samples of `parts`, in an order that does not depend on their splits.

    An image that an earlier part also has only adds its boxes of classes which that part lacks.
    """
    merged: list[Sample] = []
    earlier: dict[int, tuple[int, set[int]]] = {}  # by digest: its index, and its classes so far
    for part in parts:
        added = {}
        for sample in sort_by_path(chain(*part.splits.values())):
            if sample.digest in earlier:
                index, class_ids = earlier[sample.digest]
                merged[index] = _add_boxes(merged[index], sample, class_ids)
                earlier[sample.digest] = index, class_ids | part.class_ids
            else:
                added[sample.digest] = len(merged), part.class_ids
                merged.append(sample)
        earlier |= added
    return merged


def _add_boxes(sample: Sample, other: Sample, known_class_ids: set[int]) -> Sample:
    is_new = ~np.isin(other.labels, list(known_class_ids))
    arrays = {
        name: np.concatenate([getattr(sample, name), getattr(other, name)[is_new]])
        for name in BOX_FIELDS
    }
    return dataclasses.replace(sample, **arrays)

"""Assignment of images to splits, without leakage of training images into val or test."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import chain, combinations

import numpy as np

from ...blocks.errors import InputError
from ..utils.formatting import join_truncated, pluralize
from .copy_names import find_marked_families
from .dataset import Sample, Splits, get_scored_classes
from .diagnostics import NO_SPLIT_NOTE
from .format_1_split import select_format_1_validation
from .holdout import select_validation
from .membership import SplitMembership
from .near_duplicates import group_by_pixels
from .path_names import SPLITS, get_natural_sort_key
from .source import Source

MAX_OVERLAP_FRACTION = 0.9  # above it, one split is treated as a repeat of the other


class NotTrainableError(InputError):
    """The dataset is valid for evaluation, but has no train and val splits."""


def collect_splits(samples: Mapping[str | None, list[Sample]], source: Source) -> Splits:
    """Return the splits that the dataset declares, with each image in only one of them.

    Args:
        samples: The samples by declared split. Those under None are "train" if there is none.
        source: Gives the format version, and receives notes on removed images.
    """
    diagnostics = source.diagnostics
    splits = {name: samples[name] for name in SPLITS if name in samples}
    assigned = {sample.image for sample in chain(*splits.values())}
    unassigned = [sample for sample in samples.get(None, ()) if sample.image not in assigned]
    if "train" in splits:
        diagnostics.note_images(NO_SPLIT_NOTE, [sample.image for sample in unassigned])
    elif unassigned:
        splits["train"] = unassigned
    if len(splits) > 1 and "test" in splits and not get_scored_classes(splits["test"]):
        unlabeled = [sample.image for sample in splits.pop("test")]
        diagnostics.note_images("Excluded (the test split has no boxes)", unlabeled)
    remove_shared_images(splits, diagnostics.notes)
    if not source.is_format_1:
        _remove_marked_copies(splits, diagnostics.notes)
    return splits


def remove_shared_images(splits: Splits, notes: list[str]) -> None:
    """Keep each image only in the last of its `splits`, and describe the changes in `notes`.

    If that would nearly empty the earlier split, the later split loses the images instead.
    """
    for earlier, later in combinations(SPLITS, 2):
        if earlier not in splits or later not in splits:
            continue
        kept = _subtract_images(splits[earlier], splits[later])
        shared_count = len(splits[earlier]) - len(kept)
        if shared_count > MAX_OVERLAP_FRACTION * len(splits[earlier]):
            notes.append(f"The dataset's {later} split repeats its {earlier} split.")
            remainder = _subtract_images(splits.pop(later), splits[earlier])
            if later == "val":
                splits[earlier] += remainder
            elif remainder:
                splits[later] = remainder
        elif shared_count:
            notes.append(format_removal_note(f"also in {later}", shared_count, earlier))
            splits[earlier] = kept


def add_validation_split(
    splits: Splits, source: Source, membership: SplitMembership | None
) -> bool:
    """Hold out validation images if `splits` has none, and return whether it did.

    Args:
        splits: Modified in place.
        source: Its format version selects the algorithm. It receives notes on the new split.
        membership: The split of an earlier run on these images, which is then reproduced.
    """
    if "train" not in splits and "val" in splits:
        splits["train"] = splits.pop("val")
    if "val" in splits or not get_scored_classes(splits.get("train", [])):
        return False
    samples, gap, method = sort_by_path(splits["train"]), set(), "as in the earlier run"
    if source.is_format_1:
        validation = select_format_1_validation(samples)
    elif membership:
        is_validation, is_train = (membership.contains(name, samples) for name in ("val", "train"))
        validation = set(np.flatnonzero(is_validation).tolist())
        # An image in neither split was in the earlier gap, or is new and changes the fingerprint.
        if len(others := np.flatnonzero(~is_validation & ~is_train)):
            gap = set(others.tolist()) & select_validation(samples).gap
    else:
        validation, gap, is_sequential = select_validation(samples)
        method = "keeping near-duplicates in the same split"
        if is_sequential:
            method = "the last by file name, because they are too similar to split by group"
    if not validation:
        return False
    notes, size = source.diagnostics.notes, f"{len(validation):,} of the {len(samples):,} images"
    notes.append(f"Created a validation split of {size}, {method}.")
    if gap:
        notes.append(format_removal_note("overlap with val frames", len(gap)))
    splits["train"] = _remove_indices(samples, validation | gap)
    splits["val"] = [samples[index] for index in sorted(validation)]
    return True


def check_trainable(splits: Splits, classes: Sequence[str], notes: list[str]) -> None:
    """Check that train and val of `splits` have boxes, and add their missing `classes` to `notes`.

    Raises:
        NotTrainableError: There is no train or no val split.
        InputError: One of them has no boxes.
    """
    if "train" in splits and not splits["train"]:
        raise NotTrainableError("Every image is a validation image of the earlier run.")
    if "train" not in splits:
        raise NotTrainableError("The dataset has only a test split, which is never trained on.")
    for name in ("train", "val"):
        if name not in splits:
            raise NotTrainableError(
                f"No validation split can be made from {pluralize(len(splits['train']), 'image')}: "
                "it requires two different images with boxes of the same class. Label more images."
            )
        if not (present := get_scored_classes(splits[name])):
            raise InputError(
                f"The {name} split has no boxes of {', '.join(classes[:10])} in its "
                f"{pluralize(len(splits[name]), 'image')}, such as {splits[name][0].image}. "
                "Check that its label files exist and are named like the images."
            )
        if missing := [label for index, label in enumerate(classes) if index not in present]:
            notes.append(f"No {name} boxes of: {join_truncated(missing)}.")


def find_leaks(splits: Splits) -> set[Sample]:
    """Return the samples of `splits` in near-duplicate groups that span train and another split."""
    samples, train = sort_by_path(chain(*splits.values())), set(splits["train"])
    groups = group_by_pixels(samples)
    is_train = np.array([sample in train for sample in samples])
    is_leak = np.isin(groups, np.intersect1d(groups[is_train], groups[~is_train]))
    return {samples[index] for index in np.flatnonzero(is_leak)}


def note_leaks(splits: Splits, notes: list[str]) -> None:
    """Add to `notes` how many held-out images of `splits` have a near-duplicate in train."""
    leaks = find_leaks(splits) if "train" in splits and len(splits) > 1 else set()
    for name, samples in splits.items():
        if name != "train" and (leak_count := len(leaks.intersection(samples))):
            count = f"{leak_count:,} of {pluralize(len(samples), f'{name} image')}"
            notes.append(f"Near-duplicates of training images, which inflate the scores: {count}.")


def sort_by_path(samples: Iterable[Sample]) -> list[Sample]:
    """Return `samples` in natural order of their paths, which keeps video frames consecutive."""
    return sorted(samples, key=lambda sample: get_natural_sort_key(sample.image.as_posix()))


def format_removal_note(reason: str, image_count: int, split: str = "train") -> str:
    """Return the note that `image_count` images were removed from `split` for `reason`."""
    return f"Removed from {split} ({reason}): {pluralize(image_count, 'image')}."


def _remove_marked_copies(splits: Splits, notes: list[str]) -> None:
    """Remove the training images whose names show that another split has a copy of them."""
    train, val, test = (splits.get(name, []) for name in SPLITS)
    families = find_marked_families([sample.image for sample in train + val + test])

    def find_copies(end: int) -> set[int]:
        """Return the indices below `end` that have a copy at or above `end`."""
        return {i for family in families if family[-1] >= end for i in family if i < end}

    if not (copies := find_copies(len(train))):
        return
    if len(copies) < len(train):
        notes.append(format_removal_note("copies of held-out images", len(copies)))
    else:
        notes.append("Every train image has a held-out copy, so train and val are split again.")
        train = train + splits.pop("val", [])
        copies = find_copies(len(train))
    splits["train"] = _remove_indices(train, copies)
    if not splits["train"]:
        del splits["train"]


def _remove_indices(samples: list[Sample], indices: set[int]) -> list[Sample]:
    return [sample for index, sample in enumerate(samples) if index not in indices]


def _subtract_images(samples: list[Sample], others: list[Sample]) -> list[Sample]:
    digests = {sample.digest for sample in others}
    return [sample for sample in samples if sample.digest not in digests]

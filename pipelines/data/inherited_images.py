"""Exclusion from validation of the images that a model's parent or teacher was trained on."""

import dataclasses
from collections.abc import Sequence
from itertools import compress

import numpy as np

from ...blocks.errors import InputError
from ..utils.serialization import compute_digest
from .dataset import Dataset, get_scored_classes
from .membership import INHERITED, SplitMembership, stack_digests
from .splits import format_removal_note
from .unseen_images import select_unseen_samples

HELD_OUT_SPLITS = "val", "test"


def inherit_memberships(dataset: Dataset, ancestors: Sequence[SplitMembership]) -> Dataset:
    """Return `dataset` without the held-out images that any of `ancestors` was trained on.

    Those of an automatic validation split move to the training split, so no label is lost.

    Raises:
        InputError: No labeled validation image is left.
    """
    if not ancestors:
        return dataset
    digests = [a.digests.get(name, b"") for a in ancestors for name in ("train", INHERITED)]
    hashes = [a.perceptual_hashes.get(n, b"") for a in ancestors for n in ("train", INHERITED)]
    for ancestor in ancestors:
        for name in filter(dataset.splits.__contains__, HELD_OUT_SPLITS):
            unseen = set(select_unseen_samples(dataset, name, ancestor)[0])
            copies = [sample for sample in dataset.splits[name] if sample not in unseen]
            digests.append(stack_digests(copies).tobytes())
    unique_digests = np.unique(np.frombuffer(b"".join(digests), "<u8")).tobytes()
    inherited = SplitMembership({INHERITED: unique_digests}, {INHERITED: b"".join(hashes)})
    return exclude_inherited_images(dataset, inherited)


def exclude_inherited_images(dataset: Dataset, membership: SplitMembership) -> Dataset:
    """Like `inherit_memberships`, for the images that `membership` lists as inherited."""
    splits, notes, excluded = dict(dataset.splits), list(dataset.notes), {}
    for name in filter(splits.__contains__, HELD_OUT_SPLITS):
        if (is_inherited := membership.contains(INHERITED, splits[name])).any():
            removed = list(compress(splits[name], is_inherited))
            excluded[name] = stack_digests(removed).tobytes()
            splits[name] = list(compress(splits[name], ~is_inherited))
            reason = "the parent or teacher was trained on them"
            notes.append(format_removal_note(reason, len(removed), name))
            moved = [sample for sample in removed if sample.digest in dataset.automatic_validation]
            if moved and name == "val":
                splits["train"] = splits["train"] + moved
                notes.append(f"Moved to train: {len(moved):,} of those.")
    if not get_scored_classes(splits["val"]):
        raise InputError(
            "No labeled validation image is left, as the model in --init or --teacher was trained "
            "on them. Add images that it has not seen, or pass the dataset's original split."
        )
    fingerprint = dataset.fingerprint
    return dataclasses.replace(
        dataset,
        splits={name: samples for name, samples in splits.items() if samples},
        notes=tuple(notes),
        fingerprint=compute_digest([fingerprint, excluded]) if excluded else fingerprint,
        inherited=SplitMembership(
            excluded | {INHERITED: membership.digests[INHERITED]},
            {INHERITED: membership.perceptual_hashes.get(INHERITED, b"")},
        ),
    )

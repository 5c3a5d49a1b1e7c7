"""Shared reader for formats that have one label file (sidecar) per image."""

from pathlib import Path

from ..annotations import Entry, Labels
from ..diagnostics import NO_SPLIT_NOTE, Diagnostics
from ..files import UnreadableFileError
from ..image_index import describe_mismatch
from ..source import Source
from .background import select_background_images
from .label_matching import Parser, match_label_files
from .split_lists import SplitPaths, read_split_lists


def read_sidecars(
    source: Source,
    detected_files: list[Path],
    parse: Parser,
    splits: SplitPaths | None = None,
    *,
    unlabeled_is_background: bool = False,
) -> list[Entry]:
    """Return an entry for each image of `source`, from its label file.

    Args:
        source: The dataset's files.
        detected_files: The label files whose format was detected.
        parse: Reads one label file.
        splits: The images of each split. By default, list files or directory names define them.
        unlabeled_is_background: Whether an image without a label file can be a background image.
    """
    diagnostics = source.diagnostics
    splits = splits or read_split_lists(source)
    label_files, orphans = match_label_files(source, detected_files, parse)
    members = _list_members(source, splits, label_files)

    # Report a label file without an image, unless it belongs to another dataset in the directory.
    label_directories = {label_files[image].parent for image, _ in members if image in label_files}
    unmatched_files = []
    for file, images in orphans.items():
        is_in_dataset = not splits or not label_directories or file.parent in label_directories
        if is_in_dataset and file.stem not in source.missing_stems:
            if len(images) == 1:
                reason = f"{label_files[images[0]]} labels the same image"
            else:
                reason = describe_mismatch(images)
            diagnostics.skip_image(file, None, reason, source.find_split(file))
            unmatched_files.append(file)
    ambiguous = {image for file in orphans for image in source.images.find_adjacent(file)}
    # An image that an unmatched label file may belong to is neither labeled nor background.
    ambiguous -= label_files.keys()
    unambiguous = [(image, split) for image, split in members if image not in ambiguous]
    background = set()
    if unlabeled_is_background:
        background = select_background_images(source, unambiguous, label_files, unmatched_files)

    entries, unlabeled = [], set()
    for image, split in unambiguous:
        if file := label_files.get(image):
            try:
                labels = _parse_label_file(file, parse, diagnostics)
                entries.append(Entry(image, file, labels, split))
            except UnreadableFileError as error:
                diagnostics.skip_image(file, error.line, error.reason, split)
        elif image in background:
            unlabeled.add(image)
            entries.append(Entry(image, image, Labels([]), split))
        elif unlabeled_is_background:
            continue  # reported by `select_background_images`
        elif splits:
            diagnostics.skip_image(image, None, f"is listed in {split} without a label file", split)
        else:
            unlabeled.add(image)

    action = "Used as background" if unlabeled_is_background else "Excluded"
    diagnostics.note_images(f"{action} (no label file)", unlabeled)
    included = {image for image, _ in members}
    diagnostics.note_images(NO_SPLIT_NOTE, label_files.keys() - included)
    if not splits:
        others = set(source.images.paths) - included - label_files.keys()
        diagnostics.note_images("Excluded (in a directory without labels)", others)
    return entries


def _list_members(
    source: Source, splits: SplitPaths, label_files: dict[Path, Path]
) -> list[tuple[Path, str | None]]:
    """Return the images that belong to the dataset, each with its split."""
    if not splits:
        directories = {image.parent for image in label_files}
        images = (image for image in source.images.paths if image.parent in directories)
        return [(i, source.find_split(i, label_files.get(i, i))) for i in images]
    members = [(image, split) for split, images in splits.items() for image in images]
    unassigned = [] if "train" in splits else [(image, None) for image in label_files]
    return [*members, *unassigned]


def _parse_label_file(file: Path, parse: Parser, diagnostics: Diagnostics) -> Labels:
    """Parse `file`, and raise if all its boxes are invalid: its image is not background."""
    problem_count = len(diagnostics.skipped_boxes)
    labels = parse(file)
    if not labels.boxes and (problems := diagnostics.skipped_boxes[problem_count:]):
        del diagnostics.skipped_boxes[problem_count:]
        first = problems[0]
        raise UnreadableFileError(file, f"no box can be read: {first.message}", first.line)
    return labels

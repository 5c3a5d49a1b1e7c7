"""Classification of YOLO images without a label file as background or unlabeled."""

from collections import Counter, defaultdict
from difflib import SequenceMatcher
from heapq import nlargest
from pathlib import Path

from ..path_names import normalize_name
from ..source import Source

MAX_IMAGES_PER_ORPHAN = 3
MAX_NAME_COMPARISONS = 50_000


def select_background_images(
    source: Source,
    members: list[tuple[Path, str | None]],
    label_files: dict[Path, Path],
    orphans: list[Path],
) -> set[Path]:
    """Return the images without a label file that have no objects, and add notes on the others.

    Args:
        source: The dataset's files.
        members: Each image with its split.
        label_files: The label file of each image that has one.
        orphans: Nonempty label files that match no image.
    """
    if source.is_format_1:
        return {image for image, _ in members if image not in label_files}
    unlabeled_by_split, splits_by_directory = defaultdict(list), defaultdict(set)
    labeled_counts = Counter(split for image, split in members if image in label_files)
    for image, split in members:
        if file := label_files.get(image):
            splits_by_directory[file.parent].add(split)
        else:
            unlabeled_by_split[split].append(image)

    def get_splits(orphan: Path, default: str | None) -> set[str | None]:
        return splits_by_directory.get(orphan.parent, {source.find_split(orphan) or default})

    background, pending, suspected = set(), set(), set()
    for split, images in unlabeled_by_split.items():
        # A train or val split without any label file is kept, to be rejected for having no boxes.
        if split in ("train", "val") and not labeled_counts[split]:
            background.update(images)
        elif len(images) > labeled_counts[split]:
            pending.update(images)
        else:
            background.update(images)
            split_orphans = [file for file in orphans if split in get_splits(file, split)]
            suspected.update(_find_likely_images(split_orphans, images))
    source.diagnostics.note_images(
        "Excluded as unlabeled, because most images of the split have no label file (an empty "
        "label file marks a background image)",
        pending,
    )
    source.diagnostics.note_images("Excluded (an unmatched label file may belong to it)", suspected)
    return background - pending - suspected


def _find_likely_images(orphans: list[Path], images: list[Path]) -> list[Path]:
    """Return the `images` with the most similar names; all of them if comparing costs too much."""
    is_too_slow = len(images) * len(orphans) > MAX_NAME_COMPARISONS
    if is_too_slow or len(images) <= MAX_IMAGES_PER_ORPHAN * len(orphans):
        return images
    likely_images = []
    for orphan in orphans:
        matcher, similarities = SequenceMatcher(b=normalize_name(orphan.stem)), {}
        for image in images:
            matcher.set_seq1(normalize_name(image.stem))
            similarities[image] = matcher.ratio()
        likely_images += nlargest(MAX_IMAGES_PER_ORPHAN, images, key=similarities.__getitem__)
    return likely_images

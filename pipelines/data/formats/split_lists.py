"""Text files that list the images of a split."""

from collections import defaultdict
from pathlib import Path

from ..files import read_lines
from ..image_index import describe_mismatch
from ..path_names import find_directory_split, fold_name, parse_path
from ..source import Source

SplitPaths = dict[str, list[Path]]

OTHER_VOC_TASKS = {"Action", "Layout", "Segmentation"}


def read_split_lists(source: Source) -> SplitPaths:
    """Return the images of each split, from files of `source` like `ImageSets/Main/val.txt`."""
    lists = [
        (file, split)
        for file in source.list_files(".txt")
        if (split := find_directory_split([file.stem]))
        and file.parent.name not in OTHER_VOC_TASKS
        and not source.images.find_adjacent(file)
    ]
    names = {(file.parent, fold_name(file.stem)) for file, _ in lists}
    splits: SplitPaths = defaultdict(list)
    for file, split in lists:
        if fold_name(file.stem) != "trainval" or (file.parent, "train") not in names:
            splits[split] += read_image_list(source, file, split)
    return {split: images for split, images in splits.items() if images}


def read_image_list(source: Source, file: Path, split: str) -> list[Path]:
    """Return the images that `file` lists for `split`, one per line. Report missing ones."""
    images = []
    for line, text in read_lines(file):
        matches = source.images.find_by_name(text, file, split)
        if len(matches) == 1:
            images += matches
        else:
            source.missing_stems |= {parse_path(text).name, parse_path(text).stem}
            reason = f"{text[:200]}: {describe_mismatch(matches)}"
            source.diagnostics.skip_image(file, line, reason, split)
    return images

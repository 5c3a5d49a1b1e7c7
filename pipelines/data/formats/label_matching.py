"""Matching of per-image label files to their images."""

from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

from ..annotations import Labels
from ..files import UnreadableFileError
from ..image_index import apply_preferences
from ..source import Source

Parser = Callable[[Path], Labels]


def match_label_files(
    source: Source, detected_files: list[Path], parse: Parser
) -> tuple[dict[Path, Path], dict[Path, list[Path]]]:
    """Match label files to images, by file name first and by the image name inside them last.

    The name inside a label file has the lowest priority, because renaming files makes it stale.

    Args:
        source: The dataset's files.
        detected_files: The label files whose format was detected.
        parse: Reads one label file.

    Returns:
        The label file of each image, and the candidate images of each unmatched label file.
    """
    label_files: dict[Path, Path] = {}
    candidates: dict[Path, list[Path]] = {}

    def assign(files: Iterable[Path], find_images: Callable[[Path], list[Path]]) -> list[Path]:
        unmatched = []
        for file in files:
            images = find_images(file)
            if len(images) > 1:
                images = apply_preferences(images, lambda image, file=file: image.stem == file.stem)
            if len(images) == 1 and images[0] not in label_files:
                label_files[images[0]] = file
            else:
                unmatched.append(file)
                candidates[file] = images or candidates.get(file, [])
        return unmatched

    def find_elsewhere(file: Path) -> list[Path]:
        # If labels are next to their images, the same name elsewhere is a different image.
        if file.parent in matched_directories:
            return []
        split = source.find_split(file)
        return [
            image
            for image in source.images.find_by_suffix(file.as_posix())
            if image.parent not in matched_directories
            and (not split or source.find_split(image) in (split, None))
        ]

    def find_variant_images(file: Path) -> list[Path]:
        stems = source.images.find_variant_stems(file.stem)
        variants = [file.with_name(stem + file.suffix) for stem in stems]
        images = [image for variant in variants for image in source.images.find_adjacent(variant)]
        images = images or [image for variant in variants for image in find_elsewhere(variant)]
        images = [image for image in dict.fromkeys(images) if image not in label_files]
        return apply_preferences(images, lambda image: image.name == file.stem)

    def find_by_stored_name(file: Path) -> list[Path]:
        problems, name = source.diagnostics.skipped_boxes, ""
        problem_count = len(problems)
        with suppress(UnreadableFileError):
            name = parse(file).image_name
        del problems[problem_count:]  # reported when the file is read for its boxes
        return source.images.find_by_name(name, file, source.find_split(file)) if name else []

    # An empty or corrupt file has no detectable format, so only a matching image identifies it.
    detected = set(detected_files)
    others = [] if source.path in detected else source.list_files(detected_files[0].suffix.lower())
    unmatched = assign(dict.fromkeys([*detected_files, *others]), source.images.find_adjacent)
    if not unmatched:
        return label_files, {}
    matched_directories = {path.parent for pair in label_files.items() for path in pair}
    directories = {file.parent for file in detected_files}
    unmatched = assign((file for file in unmatched if file.parent in directories), find_elsewhere)
    # An image that several files match by a variant of its name is assigned to none of them.
    matches = {file: find_variant_images(file) for file in unmatched}
    match_counts = Counter(images[0] for images in matches.values() if len(images) == 1)
    unmatched = assign(unmatched, lambda file: [i for i in matches[file] if match_counts[i] < 2])
    unmatched = assign((file for file in unmatched if file in detected), find_by_stored_name)
    return label_files, {file: candidates[file] for file in unmatched}

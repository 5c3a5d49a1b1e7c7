"""Writes a model's detections as a dataset for people to review."""

import re
import shutil
import tempfile
import warnings
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from ...blocks.errors import InputError, get_registered
from ..data.files import UnreadableFileError
from ..data.images import IMAGE_SUFFIXES, read_image
from ..data.review_file import REVIEW_FILE, REVIEW_HEADINGS, is_label_output
from ..utils.filesystem import replace_with_retry
from ..utils.formatting import format_csv
from .detectors import open_detector, select_own_classes, set_min_score
from .frames import SourceImage, iter_labeled_images, iter_source_images
from .label_writers import LABEL_WRITERS
from .options import DEFAULT_OPTIONS, ModelOptions
from .sources import Sources, list_sources
from .teacher import UNCERTAIN_SCORE_FRACTION

CONVERTED_SUFFIXES = {".heic", ".heif", ".hif", ".jp2", ".j2k", ".avif", ".mpo", ".jpe", ".jfif"}
RESERVED_STEMS = ("classes",)  # YOLO tools read labels/classes.txt as the class names
MAX_STEM_LENGTH = 150  # in bytes


class Labeling(Struct, frozen=True):
    """The result of `label_images`. Its field names are the keys of `lpsearch label --json`."""

    directory: str
    image_count: int
    box_counts: dict[str, int]  # model-labelled boxes, by class name
    review_file: str


def label_images(
    model: Path,
    sources: Sources,
    output_directory: Path,
    *,
    format: str = "yolo",
    classes: Sequence[str] | None = None,
    min_score: float | None = None,
    options: ModelOptions = DEFAULT_OPTIONS,
    device: str | None = None,
    on_progress: Callable[[int, int], None] = lambda done_count, total_count: None,
    on_skip: Callable[[str], None] = warnings.warn,
) -> Labeling:
    """Copy images into a model-labelled dataset, and list the most uncertain ones first.

    Args:
        model: A model from lpsearch, another tool's ONNX file, or `hf:NAME`.
        sources: Images, videos and directories. A video gives one frame a second.
        output_directory: Must be new or empty. It appears only when all labels are written.
        format: "yolo" or "coco".
        classes: The classes to label, in order. The default is all of the model's.
        min_score: The score threshold. Defaults to the model's own.
        options: What the model leaves open.
        device: The PyTorch device of a Hugging Face model.
        on_progress: Called with the processed and the total number of files.
        on_skip: Called at the end with the error message of each unreadable file.

    Raises:
        InputError: An argument is invalid, or no file is readable.
    """
    writer_class = get_registered("--format", format, LABEL_WRITERS)
    if output_directory.exists() and (
        output_directory.is_file() or any(output_directory.iterdir())
    ):
        raise InputError(
            f"--out {output_directory} is not empty, and may hold reviewed labels. Choose another."
        )
    names = _list_new_sources(sources)
    set_min_score(detector := open_detector(model, options, device), min_score)
    selection = select_own_classes(detector, classes)
    thresholds = selection.own_thresholds
    selection.set_thresholds(UNCERTAIN_SCORE_FRACTION * thresholds)

    rows, errors, used_stems, done_files = [], [], set[str](RESERVED_STEMS), set[Path]()
    box_counts = Counter(dict.fromkeys(selection.classes, 0))
    (parent := output_directory.resolve().parent).mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=parent, prefix=".lpsearch-") as scratch_directory:
        (directory := Path(scratch_directory, "dataset")).mkdir()
        writer = writer_class(directory, selection.classes)
        writer.image_directory.mkdir(parents=True)
        for outcome in iter_labeled_images(selection, iter_source_images(names)):
            if isinstance(outcome, UnreadableFileError):
                errors.append(outcome)
                continue
            source, (boxes, scores, labels), size = outcome
            stem = _choose_stem(source, Path(names[source.path]).parent, used_stems)
            name, kept = (
                _copy_image(source, writer.image_directory, stem),
                scores >= thresholds[labels],
            )
            writer.add_image(name, size, (boxes[kept], scores[kept], labels[kept]))
            box_counts.update(selection.classes[label] for label in labels[kept].tolist())
            priority = round(_compute_uncertainty(scores, thresholds[labels]), 3)
            rows.append((name, priority, int(kept.sum()), str(source.path)))
            done_files.add(source.path)
            on_progress(len(done_files) + len(errors), len(names))
        writer.close()
        if not rows:
            raise errors[0]
        rows.sort(key=lambda row: -row[1])
        review = format_csv(REVIEW_HEADINGS, rows)
        (directory / REVIEW_FILE).write_text(review, "utf-8", errors="replace")
        output_directory.mkdir(exist_ok=True)
        for path in list(directory.iterdir()):
            replace_with_retry(path, output_directory / path.name)
    for error in errors:
        on_skip(str(error))
    review_file = str(output_directory / REVIEW_FILE)
    return Labeling(str(output_directory), len(rows), dict(box_counts), review_file)


def _list_new_sources(sources: Sources) -> dict[Path, str]:
    """Return each file's relative name. An earlier output inside `sources` has only copies."""
    names = {file: name for name, file in list_sources(sources, None).items()}
    outputs = {*filter(is_label_output, {parent for file in names for parent in file.parents})}
    return {file: name for file, name in names.items() if outputs.isdisjoint(file.parents)} or names


def _compute_uncertainty(scores: NDArray[np.float32], thresholds: NDArray[np.float64]) -> float:
    """Return the number of boxes, each weighted by how close its score is to its threshold."""
    margins = np.where(
        scores < thresholds, (1 - UNCERTAIN_SCORE_FRACTION) * thresholds, 1 - thresholds
    )
    return float(((1 - abs(scores - thresholds) / margins.clip(min=1e-6)).clip(min=0) ** 2).sum())


def _choose_stem(source: SourceImage, subdirectory: Path, used_stems: set[str]) -> str:
    """Return a new stem that URLs and labeling tools keep as it is, and add it to `used_stems`."""
    base = re.sub(r"[^\w.-]+", "_", str(subdirectory / source.path.stem)).lstrip(".")
    base = base.encode()[-MAX_STEM_LENGTH:].decode(errors="ignore") or "image"
    base += "" if source.frame_index is None else f"_frame{source.frame_index:06}"
    stem, number = base, 1
    while stem.casefold() in used_stems:
        stem = f"{base}-{(number := number + 1)}"
    used_stems.add(stem.casefold())
    return stem


def _copy_image(source: SourceImage, directory: Path, stem: str) -> str:
    """Copy `source` into `directory`, as a JPEG if labeling tools lack its format."""
    suffix = source.path.suffix.lower()
    if source.pixels is None and suffix in IMAGE_SUFFIXES - CONVERTED_SUFFIXES:
        return Path(shutil.copyfile(source.path, directory / f"{stem}{suffix}")).name
    if source.pixels is None:
        source = source._replace(pixels=read_image(source.path))
    source.save_frame(directory / f"{stem}.jpg")
    return f"{stem}.jpg"

"""Detection and drawing, parallel over images: intra-op threads barely help a small network."""

import os
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, nullcontext
from itertools import groupby
from pathlib import Path

import numpy as np
from msgspec import Struct
from PIL import Image

from ..data.config import Preprocessing
from ..data.files import UnreadableFileError, read_bytes
from ..data.images import decode_image
from ..data.limits import MAX_IMAGE_BYTES
from ..data.visualization import draw_boxes_in_place
from ..runtimes.decoding import choose_jpeg_reduction, read_jpeg_header
from ..runtimes.detector import Box, ImageDetector, OnnxDetector
from ..utils.concurrency import map_in_parallel
from ..utils.formatting import format_csv
from ..utils.output_directory import OutputWriter, open_output_directory
from .detectors import detect_image_file, open_detector, set_min_score
from .options import DEFAULT_OPTIONS, ModelOptions
from .sources import Sources, list_sources
from .video import Frame, count_frames, is_video, open_video_writer, read_frames


class Detection(Struct, frozen=True):
    """One detected object. `label` is its class name."""

    label: str
    score: float
    xyxy: list[float]  # in source pixels, after EXIF rotation


class Prediction(Struct, frozen=True, omit_defaults=True):
    """The detections in one image or video frame, by descending score."""

    image: str  # the source's path
    boxes: list[Detection]
    frame: int | None = None  # the zero-based index in a video


def predict(
    model: Path | ImageDetector,
    sources: Sources,
    output_directory: Path | None = None,
    min_score: float | None = None,
    on_progress: Callable[[int, int], None] = lambda done_count, total_count: None,
    on_skip: Callable[[str], None] = warnings.warn,
    *,
    options: ModelOptions = DEFAULT_OPTIONS,
    device: str | None = None,
) -> list[Prediction]:
    """Detect objects in images and videos.

    Args:
        model: A model from lpsearch, another tool's ONNX file, or `hf:NAME`; or the result of
            `open_detector`.
        sources: Images, videos, and directories, which are searched recursively.
        output_directory: The destination of annotated copies. None writes nothing.
        min_score: The score threshold, from 0 to 1. Defaults to the model's own.
        on_progress: Called with the processed and the total number of images and frames.
        on_skip: Called at the end with the error message of each unreadable file.
        options: What the model leaves open.
        device: The PyTorch device of a Hugging Face model. Every other model runs on the CPU.

    Returns:
        One prediction for each image and video frame, in source order.

    Raises:
        InputError: `min_score` is out of range, a source is missing, no file is readable, or a
            file that lpsearch did not write would be overwritten.
    """
    files = list_sources(sources, output_directory)
    total_count = sum(count_frames(file) if is_video(file) else 1 for file in files.values())
    jobs = [(file, output_directory and output_directory / name) for name, file in files.items()]
    detector = model if isinstance(model, ImageDetector) else open_detector(model, options, device)
    set_min_score(detector, min_score)
    predictions: list[Prediction] = []
    errors: list[UnreadableFileError] = []
    output = open_output_directory(output_directory, files) if output_directory else nullcontext()
    with output as writer:
        for outcome in _Predictor(detector, writer).process_files(jobs):
            if isinstance(outcome, Prediction):
                predictions.append(outcome)
            else:
                errors.append(outcome)
            if predictions:
                done_count = len(predictions) + len(errors)
                on_progress(done_count, max(done_count, total_count))
    if errors and not predictions:
        raise errors[0]
    for error in errors:
        on_skip(str(error))
    return predictions


def format_counts(predictions: Iterable[Prediction], classes: Sequence[str]) -> str:
    """Return CSV with a row for each of `predictions`, and its count of each of `classes`."""
    counts = ((p, Counter(box.label for box in p.boxes)) for p in predictions)
    rows = ([p.image, p.frame, *(count[name] for name in classes)] for p, count in counts)
    return format_csv(["image", "frame", *classes], rows)


type Job = tuple[Path, Path | None]  # a source, and the path of its annotated copy
type Outcome = Prediction | UnreadableFileError


class _Predictor:
    def __init__(self, detector: ImageDetector, writer: OutputWriter | None) -> None:
        self.detector, self.writer = detector, writer
        self.class_indices = {name: index for index, name in enumerate(detector.classes)}

    def process_files(self, jobs: Iterable[Job]) -> Iterator[Outcome]:
        for are_videos, group in groupby(jobs, lambda job: is_video(job[0])):
            if are_videos:
                for job in group:
                    yield from self._process_video(*job)
            else:
                yield from map_in_parallel(lambda job: self._process_image(*job), group)

    def _process_image(self, source: Path, output_path: Path | None) -> Outcome:
        try:
            boxes, image = self._detect_image(source, needs_image=bool(output_path))
        except UnreadableFileError as error:
            return error
        if image and output_path and self.writer:
            self._draw_boxes(image, boxes)
            image.info.clear()  # the source's color profile and orientation no longer apply
            image_format = "PNG" if output_path.suffix.lower() == ".png" else "JPEG"
            with self.writer.write_file(output_path) as temporary_path:
                image.save(temporary_path, image_format, quality=95, compress_level=1)
        return _build_prediction(source, boxes)

    def _detect_image(self, path: Path, needs_image: bool) -> tuple[list[Box], Image.Image | None]:
        """Return the boxes in the file `path`, and its full-size image if `needs_image` is set."""
        detector = self.detector
        if not needs_image:
            return detector.build_boxes(detect_image_file(detector, path)[0]), None
        content = read_bytes(path, MAX_IMAGE_BYTES)
        image = decode_image(path, None, Preprocessing(**detector.preprocessing), content).image
        header = read_jpeg_header(content)
        if (
            isinstance(detector, OnnxDetector)
            and detector.preprocessing["version"] > 1
            and header
            and choose_jpeg_reduction(header[0], detector.shape["image_size"]) > 1
        ):
            # Decode again at the reduced size, so that drawing does not change the boxes.
            return self._detect_image(path, needs_image=False)[0], image
        return detector.detect(np.asarray(image)), image

    def _process_video(self, source: Path, output_path: Path | None) -> Iterator[Outcome]:
        def process_frame(frame: Frame) -> tuple[list[Box], Frame]:
            boxes = self.detector.detect(frame)
            if output_path and boxes:
                self._draw_boxes(image := Image.fromarray(frame), boxes)
                frame = np.asarray(image)
            return boxes, frame

        try:
            with ExitStack() as stack:
                write_frame = None
                if output_path and self.writer:
                    temporary_path = stack.enter_context(self.writer.write_file(output_path))
                    write_frame = stack.enter_context(open_video_writer(temporary_path, source))
                results = map_in_parallel(
                    process_frame, (frame for _, frame in read_frames(source))
                )
                for frame_index, (boxes, frame) in enumerate(results):
                    if write_frame:
                        write_frame(frame)
                    yield _build_prediction(source, boxes, frame_index)
        except UnreadableFileError as error:
            yield error

    def _draw_boxes(self, image: Image.Image, boxes: list[Box]) -> None:
        boxes = boxes[::-1]  # the highest score is drawn last, on top
        labels = [self.class_indices[box.label] for box in boxes]
        captions = [f"{box.label} {box.score:.2f}" for box in boxes]
        draw_boxes_in_place(image, [box.xyxy for box in boxes], labels, captions)


def _build_prediction(source: Path, boxes: list[Box], frame_index: int | None = None) -> Prediction:
    return Prediction(format_source_name(source), [Detection(*box) for box in boxes], frame_index)


def format_source_name(source: Path) -> str:
    """Return `source` as valid Unicode, which JSON requires."""
    return os.fsencode(source).decode(errors="replace")

"""Streams the images of unlabeled sources: image files, and frames at intervals from videos."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from ..data.files import UnreadableFileError
from ..evaluation.metrics import ImageDetections
from ..utils.concurrency import map_in_parallel
from .detectors import ClassSelection, detect_image_file
from .video import Frame, is_video, read_frames

FRAME_INTERVAL_SECONDS = 1.0  # consecutive frames add almost nothing to a dataset
JPEG_QUALITY = 95


class SourceImage(NamedTuple):
    """An image file, or with `frame_index` and `pixels` one frame of a video file."""

    path: Path
    frame_index: int | None = None
    pixels: Frame | None = None

    def save_frame(self, path: Path) -> None:
        """Write `pixels` to `path` as a JPEG."""
        Image.fromarray(np.asarray(self.pixels)).save(path, "JPEG", quality=JPEG_QUALITY)


class LabeledImage(NamedTuple):
    source: SourceImage
    detections: ImageDetections
    size: tuple[int, int]  # upright width and height


def iter_source_images(files: Iterable[Path]) -> Iterator[SourceImage | UnreadableFileError]:
    """Yield each image of `files`, and a frame every `FRAME_INTERVAL_SECONDS` of each video."""
    for file in files:
        if not is_video(file):
            yield SourceImage(file)
            continue
        try:
            for index, pixels in read_frames(file, FRAME_INTERVAL_SECONDS):
                yield SourceImage(file, index, pixels)
        except UnreadableFileError as error:
            yield error


def iter_labeled_images(
    selection: ClassSelection, images: Iterable[SourceImage | UnreadableFileError]
) -> Iterator[LabeledImage | UnreadableFileError]:
    """Run the detector of `selection` on `images`, in order and in bounded memory."""

    def label_image(image: SourceImage | UnreadableFileError) -> LabeledImage | UnreadableFileError:
        if isinstance(image, UnreadableFileError):
            return image
        try:
            if image.pixels is None:
                detections, size = detect_image_file(selection.detector, image.path)
            else:
                size = image.pixels.shape[1], image.pixels.shape[0]
                detections = selection.detector.compute_detections(image.pixels, size)
        except UnreadableFileError as error:
            return error
        return LabeledImage(image, selection.convert_detections(detections), size)

    return map_in_parallel(label_image, images)

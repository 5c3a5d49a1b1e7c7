"""Frame-by-frame video decoding and encoding with OpenCV."""

import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from ...blocks.errors import InputError
from ..data.files import UnreadableFileError
from ..runtimes.detector import VIDEO_SUFFIXES
from ..utils.filesystem import replace_with_retry

DEFAULT_FPS, MAX_FPS = 25.0, 1000  # some containers report their time base as the rate

type Frame = NDArray[np.uint8]  # RGB (height, width, 3), with the video's rotation applied


def is_video(file: Path) -> bool:
    """Return whether `file` has a video suffix."""
    return file.suffix.lower() in VIDEO_SUFFIXES


@contextmanager
def _open_capture(file: Path) -> Iterator[Any]:
    # Silence FFmpeg and OpenCV, so that a corrupt file produces only our one error message.
    os.environ.setdefault("OPENCV_FFMPEG_LOGLEVEL", "0")
    cv2.utils.logging.setLogLevel(cv2.utils.logging.LOG_LEVEL_ERROR)
    capture = cv2.VideoCapture(str(file.absolute()), cv2.CAP_FFMPEG)  # never parsed as a URL
    capture.set(cv2.CAP_PROP_ORIENTATION_AUTO, 1)
    try:
        yield capture
    finally:
        capture.release()


def count_frames(file: Path) -> int:
    """Return the frame count in the header of `file`, which may be inaccurate, or at least 1."""
    with _open_capture(file) as capture:
        return max(1, int(capture.get(cv2.CAP_PROP_FRAME_COUNT)))


def read_frames(file: Path, interval_seconds: float = 0) -> Iterator[tuple[int, Frame]]:
    """Yield the index and the pixels of the frames of `file` that are `interval_seconds` apart.

    Raises:
        UnreadableFileError: It has no frame.
    """
    with _open_capture(file) as capture:
        fps, index = capture.get(cv2.CAP_PROP_FPS), 0
        step = max(round(interval_seconds * (fps if 0 < fps < MAX_FPS else DEFAULT_FPS)), 1)
        while capture.grab():
            if index % step == 0 and (frame := capture.retrieve()[1]) is not None:
                yield index, np.asarray(cv2.cvtColor(frame, cv2.COLOR_BGR2RGB), np.uint8)
            index += 1
    if not index:
        raise UnreadableFileError(file, "is not a readable video")


@contextmanager
def open_video_writer(path: Path, source_video: Path) -> Iterator[Callable[[Frame], None]]:
    """Write an MP4 file atomically.

    Args:
        path: The file to write. It appears when the context exits without an exception.
        source_video: The video whose frame rate is used.

    Yields:
        A function that appends a frame. It raises `InputError` if OpenCV cannot encode the frame.
    """
    with _open_capture(source_video) as capture:
        fps = capture.get(cv2.CAP_PROP_FPS) or DEFAULT_FPS
    path.parent.mkdir(parents=True, exist_ok=True)
    # OpenCV infers the container from the suffix, so the temporary file must end in .mp4.
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".") as directory:
        temporary_path, writer = Path(directory, "video.mp4").absolute(), cv2.VideoWriter()

        def write_frame(frame: Frame) -> None:
            codec, size = cv2.VideoWriter.fourcc(*"mp4v"), (frame.shape[1], frame.shape[0])
            if not (writer.isOpened() or writer.open(str(temporary_path), codec, fps, size)):
                raise InputError(
                    f"OpenCV cannot encode a copy of {source_video}. Use --json without --out."
                )
            writer.write(cv2.cvtColor(frame, cv2.COLOR_RGB2BGR))

        try:
            yield write_frame
        finally:
            writer.release()
        replace_with_retry(temporary_path, path)

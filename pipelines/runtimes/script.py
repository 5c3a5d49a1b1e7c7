"""Detects objects with a model that lpsearch exported. The same code evaluated the model.

python detect.py photo.jpg clip.mp4 0 ...

An argument is an image, a video, or the index of a camera. Each image or frame gives one line of
JSON. In Python, `load_detector().detect(rgb_or_gray_array)` returns the boxes. Convert a frame
from OpenCV first, with `cv2.cvtColor(frame, cv2.COLOR_BGR2RGB)`.
"""

from __future__ import annotations

import json
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any, Iterator

import cv2

from .detector import VIDEO_SUFFIXES, OnnxDetector
from .onnx_runtime import MODEL_FILE, open_session  # an export has its own runtime's


def load_detector(min_score: float | None = None, threads: int = 1) -> OnnxDetector:
    """Load the model beside this file on `threads` CPU threads. `min_score` replaces its own."""
    path = Path(__file__).with_name(MODEL_FILE)
    return OnnxDetector(open_session(str(path), "cpu", 0, threads), min_score)


def iter_results(detector: OnnxDetector, source: str) -> Iterator[dict[str, Any]]:
    """Yield the result of each frame of `source`. Raise `ValueError` if it has none."""
    is_camera = source.isdecimal() and not Path(source).exists()
    if not is_camera and Path(source).suffix.lower() not in VIDEO_SUFFIXES:
        yield {"image": source, "boxes": [box._asdict() for box in detector.detect_file(source)]}
        return
    capture, index = cv2.VideoCapture(int(source) if is_camera else source), 0
    capture.set(cv2.CAP_PROP_ORIENTATION_AUTO, 1)
    try:
        while (frame := capture.read()[1]) is not None:
            boxes = detector.detect(frame if frame.ndim == 2 else _convert_bgr_to_rgb(frame))
            yield {"image": source, "boxes": [box._asdict() for box in boxes], "frame": index}
            index += 1
    finally:
        capture.release()
    if not index:
        raise ValueError(f"{'Camera ' if is_camera else ''}{source} has no readable frame")


def _convert_bgr_to_rgb(frame: Any) -> Any:
    return cv2.cvtColor(frame, cv2.COLOR_BGR2RGB)


def main(sources: list[str]) -> None:
    """Print the results of `sources` as JSON lines, until they end or Ctrl-C is pressed."""
    detector = load_detector()
    try:
        with suppress(KeyboardInterrupt):
            for source in sources:
                for result in iter_results(detector, source):
                    print(json.dumps(result), flush=True)
    except (OSError, ValueError) as error:
        sys.exit(f"Error: {error}")


if __name__ == "__main__":
    if not sys.argv[1:] or sys.argv[1] in ("-h", "--help"):
        sys.exit(__doc__)
    main(sys.argv[1:])

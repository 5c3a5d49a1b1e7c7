"""Opens any MODEL as an `ImageDetector`, and runs one on files."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from msgspec.structs import asdict
from numpy.typing import NDArray

from ...blocks.errors import InputError, build_unknown_name_error
from ..data.config import Preprocessing
from ..data.images import FORMAT_1_DECODE_FACTOR, decode_image, read_resized_images
from ..data.path_names import fold_name
from ..evaluation.metrics import ImageDetections
from ..export.onnx_model import (
    is_own_session,
    is_trained_directory,
    open_cpu_session,
    open_model_file,
    resolve_model_file,
)
from ..runtimes.detector import ImageDetector, OnnxDetector
from ..runtimes.postprocessing import NMS_IOU, suppress_overlaps
from ..runtimes.third_party import ThirdPartyDetector
from .options import DEFAULT_OPTIONS, HUB_PREFIX, ModelOptions
from .third_party import inspect_third_party_model


def is_hub_model(model: Path | str) -> bool:
    """Return whether `model` names a Hugging Face detector."""
    return str(model).startswith(HUB_PREFIX)


def is_third_party(model: Path) -> bool:
    """Return whether lpsearch did not write `model`."""
    if is_hub_model(model) or is_trained_directory(model):
        return is_hub_model(model)
    return not is_own_session(open_cpu_session(resolve_model_file(model)))


def select_options(model: Path, options: ModelOptions) -> ModelOptions:
    """Return those of a run's `options` that apply to `model`, as the run may name several."""
    if is_hub_model(model):
        return ModelOptions(class_map=options.class_map, input_size=options.input_size)
    return options if is_third_party(model) else ModelOptions(class_map=options.class_map)


def open_detector(
    model: Path, options: ModelOptions = DEFAULT_OPTIONS, device: str | None = None
) -> ImageDetector:
    """Load `model`, with its own score thresholds and with `options.class_map` applied.

    Args:
        model: A model from lpsearch, another tool's ONNX file, or `hf:NAME`.
        options: What the model leaves open.
        device: The PyTorch device of a Hugging Face model. Every other model runs on the CPU.

    Raises:
        InputError: The model cannot be loaded, or `options` does not fit it.
    """
    if is_hub_model(model):
        from .hugging_face import HubDetector

        reject_options(model, options, "layout", "class_names")
        name = Path(model).as_posix().removeprefix(HUB_PREFIX)
        detector = HubDetector(name, options.input_size, device)
    elif is_own_session(session := open_cpu_session(path := resolve_model_file(model))):
        reject_options(model, options, "layout", "class_names", "input_size")
        detector = OnnxDetector(open_model_file(path, session)[0])
    else:
        spec = inspect_third_party_model(session, path, options)
        detector = ThirdPartyDetector(session, **asdict(spec))
    detector.classes = rename_classes(detector.classes, options.class_map)
    return detector


def rename_classes(classes: Sequence[str], class_map: Mapping[str, str]) -> list[str]:
    """Apply `class_map` to `classes`, or raise `InputError` if it renames an unknown class."""
    for name in (name for name in class_map if name not in classes):
        raise build_unknown_name_error("class in --class-map", name, [*filter(None, classes)])
    return [class_map.get(name, name) for name in classes]


def reject_options(model: Path, options: ModelOptions, *fields: str) -> None:
    """Raise `InputError` if `options` sets any of `fields`, which do not apply to `model`."""
    for field in (field for field in fields if getattr(options, field)):
        raise InputError(f"--{field.replace('_', '-')} does not apply to {model}, which states it.")


def set_min_score(detector: ImageDetector, min_score: float | None) -> None:
    """Replace the thresholds of `detector`, unless `min_score` is None."""
    if min_score is not None:
        if not 0 <= min_score <= 1:
            raise InputError(f"--min-score is {min_score}, but must be from 0 to 1.")
        detector.min_score = min_score


class ClassSelection:
    """Runs a detector for the classes of a dataset, which are matched by name in any case.

    Args:
        detector: Its thresholds are replaced by `set_thresholds`.
        classes: The dataset's class names.

    Attributes:
        shared: Those of `classes` that the detector has.
        own_thresholds: The detector's own threshold for each of `classes`, or infinity.
    """

    def __init__(self, detector: ImageDetector, classes: Sequence[str]) -> None:
        self.detector, self.classes = detector, tuple(classes)
        indices: Mapping[str, int] = {fold_name(name): i for i, name in enumerate(classes)}
        indices = {**indices, **{name: index for index, name in enumerate(classes)}}
        labels = [indices.get(name, indices.get(fold_name(name), -1)) for name in detector.classes]
        self._labels = np.array(labels, np.intp)
        self.shared = tuple(name for index, name in enumerate(classes) if index in labels)
        own = np.broadcast_to(detector.min_score, len(labels))
        self.own_thresholds = np.array(
            [
                own[self._labels == index].min() if index in labels else np.inf
                for index in range(len(classes))
            ]
        )
        self._has_merged_classes = len(self.shared) < np.count_nonzero(self._labels >= 0)

    def set_thresholds(self, thresholds: float | NDArray[np.float64]) -> None:
        """Detect the shared classes from `thresholds`: one, or one for each of `classes`."""
        by_label = np.append(np.broadcast_to(thresholds, len(self.classes)), np.inf)
        self.detector.min_score = by_label[self._labels].astype(np.float32)

    def convert_detections(self, detections: ImageDetections) -> ImageDetections:
        """Return the detector's `detections` with indices into `classes`."""
        boxes, scores, labels = *detections[:2], self._labels[detections[2]]
        kept = np.flatnonzero((boxes[:, 2:] > boxes[:, :2]).all(1))
        if self._has_merged_classes:
            kept = suppress_overlaps(boxes, scores, labels, NMS_IOU)
        return boxes[kept], scores[kept], labels[kept]


def detect_image_file(
    detector: ImageDetector, path: Path
) -> tuple[ImageDetections, tuple[int, int]]:
    """Return the detections in the image `path`, and its upright width and height.

    Raises:
        UnreadableFileError: The file cannot be decoded.
    """
    preprocessing = Preprocessing(**detector.preprocessing)
    image_size = detector.shape["image_size"] if isinstance(detector, OnnxDetector) else None
    if image_size and preprocessing.version > 1:
        [pixels], size = read_resized_images(path, [image_size], preprocessing)
    else:
        decoded = decode_image(
            path, image_size and FORMAT_1_DECODE_FACTOR * image_size, preprocessing
        )
        pixels, size = np.asarray(decoded.image), (decoded.width, decoded.height)
    return detector.compute_detections(pixels, size), size


def select_own_classes(
    detector: ImageDetector,
    classes: Sequence[str] | None,
    kind: str = "class",
    hint: str = "--class-map renames them.",
) -> ClassSelection:
    """Select `classes` of `detector`, or all of them.

    Raises:
        InputError: It lacks one. `kind` and `hint` are passed to `build_unknown_name_error`.
    """
    own_classes = [*dict.fromkeys(filter(None, detector.classes))]
    selection = ClassSelection(detector, [*dict.fromkeys(classes or own_classes)])
    for name in (name for name in selection.classes if name not in selection.shared):
        raise build_unknown_name_error(kind, name, own_classes, hint)
    return selection

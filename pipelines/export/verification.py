"""Numerical verification of an ONNX model against PyTorch, on real images."""

from contextlib import suppress
from pathlib import Path

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from ...blocks.errors import InputError
from ..data.config import DataChoice
from ..data.files import UnreadableFileError
from ..data.images import find_images, read_image
from ..data.input_shape import InputShape
from ..evaluation.evaluator import Network, letterbox_batch
from ..models.metadata import METADATA_FILE, TrainingRecord
from ..models.precision import Precision
from ..utils.serialization import read_record
from .metadata import ExportMetadata

IMAGE_COUNT = 8
TOP_BOX_COUNT = 20  # per image; the loss does not constrain the boxes of background cells
BOX_TOLERANCE_PX, SCORE_TOLERANCE = 0.25, 0.002
# By the largest loss to which each applies: of mAP50-95, or half of that of recall.
VERDICTS = {
    0.01: "INT8 is safe to deploy",
    0.03: "INT8 is usable, at a small loss",
    1.0: "INT8 loses much accuracy, so prefer fp32 unless you need the saving",
}


class VerificationResult(Struct, frozen=True):
    """The largest absolute differences from PyTorch. Its field names are JSON keys."""

    images: int  # the number of images compared
    box_error_px: float  # in pixels of the network's input
    score_error: float

    @property
    def is_within_tolerance(self) -> bool:
        return self.box_error_px < BOX_TOLERANCE_PX and self.score_error < SCORE_TOLERANCE


def verify_export(
    network: Network, shape: InputShape, directory: Path, data: DataChoice | None
) -> VerificationResult:
    """Compare an exported network with PyTorch on full images and on wide and tall crops.

    Args:
        network: The exported network.
        shape: Its input shape.
        directory: The trained directory with the reference weights.
        data: A dataset or a directory of unlabeled images. None selects the training data.

    Raises:
        InputError: No image can be read.
    """
    from ..models.device import ComputeDevice
    from ..models.serialization import load_model
    from ..models.torch_network import wrap_torch_network

    detector, training = load_model(directory)
    try:
        if not (data := data or (training.data and training.data.relocate_model_labels(directory))):
            raise InputError(f"{directory} does not record the path of its dataset.")
        images = _load_random_images(data, training)
    except InputError as error:
        remedy = "An export is verified on real images. Pass --data with any directory of images."
        raise InputError(f"{error}\n{remedy}") from error
    reference = wrap_torch_network(detector, ComputeDevice("cpu"))
    box_errors, score_errors = [], []
    for image in images:
        height, width = image.shape[:2]
        for crop in image, image[height // 2 :], image[:, width // 2 :]:
            batch, _ = letterbox_batch([crop], shape)
            (boxes, scores), (expected_boxes, expected_scores) = network(batch), reference(batch)
            top_indices = expected_scores[0].max(1).argsort()[-TOP_BOX_COUNT:]
            box_errors.append(np.abs(boxes - expected_boxes)[0, top_indices].max())
            score_errors.append(np.abs(scores - expected_scores).max())
    return VerificationResult(len(images), float(np.max(box_errors)), float(np.max(score_errors)))


def judge_quantization(metadata: ExportMetadata, directory: Path | None) -> str | None:
    """Return whether an INT8 model may replace its fp32 source, by their validation scores.

    The result is None for an fp32 model, and if neither `metadata` nor the trained `directory` has
    the source's scores.
    """
    fp32, int8 = metadata.fp32_accuracy, metadata.accuracy
    if not fp32 and directory:  # format version 1
        fp32 = read_record(directory / METADATA_FILE, TrainingRecord).accuracy
    if metadata.dtype == Precision.FP32 or not fp32:
        return None
    # Recall varies more than mAP does, as each model has its own threshold.
    loss = max(fp32.map50_95 - int8.map50_95, (fp32.recall - int8.recall) / 2)
    verdict = next(text for limit, text in VERDICTS.items() if loss <= limit)
    return (
        f"{verdict}: on validation it has mAP50-95 {int8.map50_95:.3f} and recall "
        f"{int8.recall:.2f}, where fp32 has {fp32.map50_95:.3f} and {fp32.recall:.2f}."
    )


def _load_random_images(data: DataChoice, training: TrainingRecord) -> list[NDArray[np.uint8]]:
    paths = [Path(path).expanduser() for path in ([data.images] if data.images else data.paths)]
    files = [file for path in paths if path.is_dir() for file in find_images(path)]
    if not files:
        splits = data.load(for_training=False).splits.values()
        files = [sample.image for samples in splits for sample in samples]
    images, image_size = [], training.shape.image_size
    for index in np.random.default_rng(0).permutation(len(files)):
        with suppress(UnreadableFileError):
            images.append(read_image(files[index], image_size, training.preprocessing))
        if len(images) == IMAGE_COUNT:
            break
    if not images:
        raise InputError(f"{', '.join(data.paths)} contains no readable image.")
    return images

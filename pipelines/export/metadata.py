"""The metadata embedded in an ONNX file. Exports are shared, so it holds no paths or pixels."""

from collections.abc import Mapping
from pathlib import Path

import msgspec

from ...blocks.config import Candidate
from ..data.config import FORMAT_1_PREPROCESSING, Preprocessing
from ..data.frame_spec import FrameSpec
from ..data.input_shape import InputShape
from ..evaluation.results import Accuracy
from ..models.deployment import DeploymentConfig
from ..models.precision import Precision
from ..runtimes.registry import Runtime
from ..utils.serialization import decode_record, encode_record


class ExportMetadata(msgspec.Struct, frozen=True):
    """Describes an exported model. Its field names are keys of the ONNX `metadata_props`."""

    classes: tuple[str, ...]
    shape: InputShape
    dtype: Precision
    candidate: Candidate
    seed: int
    params: int
    gflops: float
    accuracy: Accuracy  # on the validation split, at `dtype`
    preprocessing: Preprocessing = FORMAT_1_PREPROCESSING
    frame: FrameSpec | None = None
    runtime: Runtime = Runtime.ONNX_RUNTIME
    class_min_scores: dict[str, float] = {}  # thresholds that replace `accuracy.min_score`
    fp32_accuracy: Accuracy | None = None  # of the model that this one was quantized from
    is_agreement: bool = False  # the validation images were model-labelled

    @property
    def deployment(self) -> DeploymentConfig:
        """How it differs from its trained model, whose size `candidate` has."""
        trained_size = self.candidate.architecture.image_size
        return DeploymentConfig(self.shape.image_size, self.dtype, self.runtime).normalize(
            trained_size
        )


def encode_metadata(metadata: ExportMetadata) -> dict[str, str]:
    """Encode `metadata` as ONNX properties. Each value is JSON, so any language can parse it."""
    fields = msgspec.json.decode(encode_record(metadata))
    fields |= {"min_score": metadata.accuracy.min_score, "config": metadata.candidate.config}
    return {key: msgspec.json.encode(value).decode() for key, value in fields.items()}


def decode_metadata(properties: Mapping[str, str], path: Path) -> ExportMetadata:
    """Decode the `properties` of the ONNX file at `path`, ignoring unknown keys.

    Raises:
        InputError: They are corrupt, or have a newer format version.
    """
    keys = properties.keys() & {"format_version", *ExportMetadata.__struct_fields__}
    record = msgspec.json.encode({key: msgspec.Raw(properties[key]) for key in keys})
    return decode_record(record, ExportMetadata, path)

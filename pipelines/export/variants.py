"""The files of a trained model's variants. They are stored in its directory."""

import tempfile
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec.structs import replace

from ...blocks.errors import InputError
from ..data.config import DataChoice
from ..data.membership import read_membership
from ..models.deployment import AS_TRAINED, DeploymentConfig
from ..models.metadata import METADATA_FILE, TrainingRecord
from ..models.precision import Precision
from ..runtimes.registry import Runtime, list_model_files
from ..utils.filesystem import atomic_write
from ..utils.serialization import read_record
from .metadata import encode_metadata
from .onnx_model import open_model_file, resolve_model_file, wrap_onnx_session

if TYPE_CHECKING:
    from ..data.image_cache import CachedDataset

MAX_CONVERSION_ERROR = 0.005  # in mAP50-95, of an fp32 model in another runtime


def ensure_variant(
    directory: Path,
    deployment: DeploymentConfig,
    data: CachedDataset | None = None,
    moved_data: DataChoice | None = None,
) -> Path:
    """Return the path of a variant, after building and scoring it if it does not exist.

    Args:
        directory: A trained directory. It is itself the result for `AS_TRAINED`.
        deployment: The normalized input size, precision and runtime.
        data: The model's dataset, cached at its trained size and, for validation, at the variant's.
            The default is `load_training_data`. An fp32 ONNX file at a size that training scored
            needs none.
        moved_data: As in `load_training_data`.

    Raises:
        InputError: The dataset is needed, but it is missing or has changed, or the runtime cannot
            run the model.
    """
    if deployment == AS_TRAINED:
        return directory
    if (path := directory / deployment.file_name).exists():
        return path

    from .onnx_exporter import write_trained_onnx
    from .quantization import quantize_model

    training, size = read_record(directory / METADATA_FILE, TrainingRecord), deployment.input_size
    is_plain_onnx = deployment == DeploymentConfig(size)
    if not (is_plain_onnx and size in training.size_accuracies):
        data = data or load_training_data(directory, deployment, moved_data)
    if is_plain_onnx or not data:
        write_trained_onnx(directory, path, size, data)
        return path
    with tempfile.TemporaryDirectory() as scratch_directory:
        write_trained_onnx(directory, source := Path(scratch_directory, "fp32.onnx"), size, data)
        if deployment.runtime == Runtime.ONNX_RUNTIME:
            quantize_model(source, data, path)
        else:
            for file in reversed(list_model_files(_convert_and_score(source, deployment, data))):
                with atomic_write(path.with_name(file.name), durable=True) as temporary_path:
                    file.copy(temporary_path)  # `path` is the last, as it marks completion
    return path


def _convert_and_score(source: Path, deployment: DeploymentConfig, data: CachedDataset) -> Path:
    """Convert the fp32 ONNX file `source` in its directory, and score it in its own runtime."""
    from ..evaluation.evaluator import evaluate_network
    from .converters.conversion import ConversionError, convert_model, write_properties
    from .quantization.quantizer import select_calibration_images

    session, metadata = open_model_file(source)
    is_int8, expected = deployment.precision == Precision.INT8, metadata.accuracy
    images = select_calibration_images(data, metadata) if is_int8 else None
    properties = session.get_modelmeta().custom_metadata_map
    path = convert_model(source, source.parent, images, deployment.runtime, properties)
    network, shape = wrap_onnx_session(open_model_file(path)[0]), metadata.shape
    accuracy = evaluate_network(network, shape, data.open_split("val", shape.image_size))
    if not is_int8 and abs(accuracy.map50_95 - expected.map50_95) > MAX_CONVERSION_ERROR:
        raise ConversionError(
            f"In {deployment.runtime}, this model scores mAP50-95 {accuracy.map50_95:.3f} instead "
            f"of {expected.map50_95:.3f}, so its conversion is faulty."
        )
    changes = {"dtype": deployment.precision, "runtime": deployment.runtime, "accuracy": accuracy}
    metadata = replace(metadata, fp32_accuracy=expected if is_int8 else None, **changes)
    write_properties(path.parent, properties | encode_metadata(metadata))
    return path


def ensure_model_file(directory: Path, deployment: DeploymentConfig) -> Path:
    """Like `ensure_variant`, but the model as it was trained is an ONNX file."""
    return resolve_model_file(ensure_variant(directory, deployment))


def store_model_file(directory: Path, deployment: DeploymentConfig) -> None:
    """Like `ensure_model_file`, but even the model as trained gets its file in `directory`."""
    source = ensure_model_file(directory, deployment)
    if not (path := directory / deployment.file_name).exists():
        with atomic_write(path, durable=True) as temporary_path:
            source.copy(temporary_path)


def load_training_data(
    directory: Path, deployment: DeploymentConfig, moved_data: DataChoice | None = None
) -> CachedDataset:
    """Cache the dataset of the trained `directory`, as `ensure_variant` needs it for `deployment`.

    `moved_data` is tried if the dataset is no longer at its recorded location.

    Raises:
        InputError: The dataset is missing or has changed.
    """
    from ..data.image_cache import cache_images

    training = read_record(directory / METADATA_FILE, TrainingRecord)
    recorded = training.data.relocate_model_labels(directory) if training.data else moved_data
    # Model-labelled images are loaded only if the labeled ones are not enough.
    sources = [replace(recorded, model_labels=None), recorded] if recorded else []
    sources += [replace(source, path=moved_data.path) for source in sources] if moved_data else []
    problem = "The model does not record its path."
    for source in dict.fromkeys(sources):
        try:
            dataset = source.reload(training.preprocessing, read_membership(directory))
        except InputError as error:
            problem = str(error)
            continue
        if dataset.fingerprint == training.data_fingerprint:
            if deployment.precision != Precision.FP32:
                cache_images(dataset, [training.shape.image_size], ["train"])
            size = deployment.input_size or training.shape.image_size
            return cache_images(dataset, [size], ["val"])
        problem = f"The images or labels of {', '.join(source.paths)} have changed."
    raise InputError(
        f"{directory}{deployment.suffix} must be scored on the dataset that the model was trained "
        f"on. {problem}"
    )

"""Path resolution, loading and saving of lpsearch's model files. Only tracing imports torch.

A model's path is one of:

- a trained directory, with the PyTorch weights and `model.json`;
- an export directory, with `model.onnx` or another runtime's files;
- a model file, such as a variant inside a trained directory.
"""

import hashlib
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from ...blocks.errors import InputError
from ..data.membership import SplitMembership
from ..models.metadata import METADATA_FILE, WEIGHTS_FILE, TrainingRecord
from ..runtimes.adapters import PRODUCER_NAME, PROPERTIES_FILE
from ..runtimes.registry import RUNTIMES, Runtime, get_file_runtime, import_runtime
from ..runtimes.session import InferenceSession
from ..utils.filesystem import atomic_write, get_cache_directory
from ..utils.serialization import decode_record, encode_record, read_record
from .metadata import ExportMetadata, decode_metadata, encode_metadata

if TYPE_CHECKING:
    from onnx import ModelProto

    from ..evaluation.evaluator import Network

ONNX_FILE = "model.onnx"
MEMBERSHIP_KEY = "splits"
# The cache key covers both packages, as the opset and the metadata's types are spread over them.
SOURCE_PACKAGES = [Path(__file__).parents[2] / name for name in ("blocks", "pipelines")]


class ThirdPartyModelError(InputError):
    """The file is a valid ONNX model, but lpsearch did not export it."""


def is_trained_directory(model: Path) -> bool:
    """Return whether `model` is a directory with PyTorch weights and their training record."""
    return (model / METADATA_FILE).is_file() and (model / WEIGHTS_FILE).is_file()


def find_source_directory(path: Path, metadata: ExportMetadata) -> Path | None:
    """Return the trained directory of `metadata` if the model file `path` is a variant in it."""
    directory = path.parent if metadata.runtime == Runtime.ONNX_RUNTIME else path.parent.parent
    if not is_trained_directory(directory):
        return None
    training = read_record(directory / METADATA_FILE, TrainingRecord)
    fields = "candidate", "seed", "classes"
    is_source = all(getattr(training, field) == getattr(metadata, field) for field in fields)
    return directory if is_source else None


def resolve_model_file(model: Path) -> Path:
    """Return the file that a runtime opens for `model`. A trained directory is traced and cached.

    Raises:
        InputError: `model` is not a file, a trained directory or the directory of one export.
    """
    if is_trained_directory(model):
        path = get_cache_directory("onnx") / f"{_compute_cache_key(model)}.onnx"
        if not path.exists():
            from .onnx_exporter import write_trained_onnx

            write_trained_onnx(model, path)
        return path
    paths = [model / spec.model_file for spec in RUNTIMES.values()] if model.is_dir() else [model]
    if not (paths := [path for path in paths if path.is_file()]):
        raise InputError(
            f"{model} is neither an ONNX file nor a directory that `train` or `export` wrote."
        )
    # Another tool's conversion of model.onnx may lie beside it, without lpsearch's metadata.
    if len(paths) > 1 and (model / PROPERTIES_FILE).exists():
        raise InputError(f"{model} has several models. Pass {' or '.join(map(str, paths))}.")
    return paths[0]


def resolve_onnx_path(model: Path) -> Path:
    """Like `resolve_model_file`, but raise `InputError` if `model` is for another runtime."""
    if (runtime := get_file_runtime(path := resolve_model_file(model))) != Runtime.ONNX_RUNTIME:
        raise InputError(f"{model} is a model for {runtime}, but an ONNX file is required.")
    return path


def _compute_cache_key(directory: Path) -> str:
    source_files = [file for package in SOURCE_PACKAGES for file in package.rglob("*.py")]
    key = hashlib.sha256()
    for file in directory / METADATA_FILE, directory / WEIGHTS_FILE, *sorted(source_files):
        key.update(file.read_bytes())
    return key.hexdigest()[:32]


def open_cpu_session(path: Path) -> InferenceSession:
    """Open any model file, in a thread-safe session that runs each call on one CPU thread.

    Raises:
        InputError: Its runtime is not installed, or cannot load it.
    """
    module = import_runtime(runtime := get_file_runtime(path))
    try:
        return module.open_session(str(path), "cpu", 0, 1)
    except Exception as error:  # the runtimes' exceptions have no common base class
        raise InputError(f"{RUNTIMES[runtime].title} cannot load {path}: {error}") from error


def is_own_session(session: InferenceSession) -> bool:
    """Return whether lpsearch wrote the model of `session`."""
    return session.get_modelmeta().producer_name == PRODUCER_NAME


def open_model_file(
    path: Path, session: InferenceSession | None = None
) -> tuple[InferenceSession, ExportMetadata]:
    """Return the `session` of a file that lpsearch wrote, opened if necessary, and its metadata.

    Raises:
        InputError: The file is corrupt, or has a newer format version.
        ThirdPartyModelError: The file is not from lpsearch.
    """
    session = session or open_cpu_session(path)
    if not is_own_session(session):
        raise ThirdPartyModelError(
            f"{path} is another tool's ONNX file, which is accepted only by eval, "
            "predict, label, measure, --teacher and --baseline."
        )
    return session, decode_metadata(session.get_modelmeta().custom_metadata_map, path)


def wrap_onnx_session(session: InferenceSession) -> Network:
    """Adapt `session`, whose batch size is fixed at 1, to batches of any size."""

    def run_batch(images: NDArray[np.uint8]) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
        outputs = (session.run(None, {"images": image[None]}) for image in images)
        boxes, scores = map(np.concatenate, zip(*outputs, strict=True))
        return boxes, scores

    return run_batch


def load_onnx_network(path: Path) -> tuple[Network, ExportMetadata]:
    """Load the ONNX file at `path` as a `Network`. It raises what `open_model_file` raises."""
    session, metadata = open_model_file(path)
    return wrap_onnx_session(session), metadata


def read_onnx_membership(session: InferenceSession, path: Path) -> SplitMembership | None:
    """Read the split membership of `session`, opened from `path`. Format version 1 has none."""
    content = session.get_modelmeta().custom_metadata_map.get(MEMBERSHIP_KEY)
    return decode_record(content, SplitMembership, path) if content else None


def read_onnx_properties(model: ModelProto) -> dict[str, str]:
    """Return the metadata of `model`."""
    return {entry.key: entry.value for entry in model.metadata_props}


def save_onnx_model(
    model: ModelProto, metadata: ExportMetadata, membership: SplitMembership | None, path: Path
) -> None:
    """Embed `metadata` and `membership` in `model`, and write it to `path` atomically."""
    properties = read_onnx_properties(model) | encode_metadata(metadata)
    if membership:  # omit the perceptual hashes, which leak some of each image's content
        properties[MEMBERSHIP_KEY] = encode_record(SplitMembership(membership.digests)).decode()
    model.producer_name, model.producer_version = PRODUCER_NAME, ""
    del model.metadata_props[:]
    for key, value in properties.items():
        model.metadata_props.add(key=key, value=value)
    with atomic_write(path, durable=True) as temporary_path:
        temporary_path.write_bytes(model.SerializeToString())

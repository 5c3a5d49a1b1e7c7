"""Saving and loading tensors and trained models, in the safetensors format."""

from collections.abc import Mapping
from pathlib import Path

import safetensors
import safetensors.torch
from torch import Tensor

from ...blocks.detector import Detector
from ...blocks.plugins import check_block_digests
from ..utils.filesystem import atomic_write
from ..utils.serialization import (
    FORMAT_VERSION,
    build_corrupt_file_error,
    check_format_version,
    read_record,
    write_record,
)
from .metadata import METADATA_FILE, WEIGHTS_FILE, TrainingRecord


def write_tensors(path: Path, tensors: Mapping[str, Tensor], **metadata: str) -> None:
    """Write `tensors`, `metadata` and the format version to `path`, atomically and with fsync."""
    contiguous = {name: tensor.contiguous() for name, tensor in tensors.items()}
    header = {"format_version": str(FORMAT_VERSION), **metadata}
    with atomic_write(path, durable=True) as temporary_path:
        # safetensors' save_file would create a file that only its owner can read.
        temporary_path.write_bytes(safetensors.torch.save(contiguous, header))


def read_tensor_metadata(path: Path) -> dict[str, str]:
    """Return the metadata that `write_tensors` stored in `path`.

    Raises:
        InputError: If the file is corrupt, or has a newer format version.
    """
    try:
        with safetensors.safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
        version = int(metadata["format_version"])
    except (safetensors.SafetensorError, KeyError, ValueError) as error:
        raise build_corrupt_file_error(path, error) from error
    check_format_version(version, path)
    return metadata


def read_tensors(path: Path) -> dict[str, Tensor]:
    """Load the tensors in `path` onto the CPU. Raises the same errors as `read_tensor_metadata`."""
    read_tensor_metadata(path)
    return safetensors.torch.load_file(path)


def save_model(directory: Path, detector: Detector, record: TrainingRecord) -> None:
    """Write the weights of `detector` and its training `record` to `directory`."""
    write_tensors(directory / WEIGHTS_FILE, detector.state_dict())
    write_record(directory / METADATA_FILE, record)  # last, because it marks the model as complete


def load_model(directory: Path) -> tuple[Detector, TrainingRecord]:
    """Load the model that `save_model` wrote to `directory`.

    Returns:
        The detector, on the CPU and in evaluation mode, and its training record.

    Raises:
        InputError: If a file is corrupt or has a newer format version, or a block of the
            network is unknown or has changed.
    """
    record = read_record(directory / METADATA_FILE, TrainingRecord)
    network_digests = {k: v for k, v in record.block_digests.items() if not k.startswith("loss=")}
    check_block_digests(network_digests, directory)
    detector = Detector(record.candidate.architecture, len(record.classes))
    detector.load_state_dict(read_tensors(directory / WEIGHTS_FILE))
    return detector.eval(), record

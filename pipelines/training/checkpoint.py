"""Checkpoints: the state needed to resume a training run exactly, in one safetensors file."""

from pathlib import Path

import torch
from msgspec import Struct, field

from ..models.metadata import METADATA_FILE, TrainingRecord
from ..models.serialization import read_tensor_metadata, write_tensors
from ..utils.rate_limiter import RateLimiter
from ..utils.serialization import decode_record, encode_record, read_record
from .trainer import Trainer

CHECKPOINT_FILE = "checkpoint.safetensors"
MAX_SAVE_TIME_FRACTION = 0.1
MAX_UNSAVED_SECONDS = 2.0  # takes precedence over MAX_SAVE_TIME_FRACTION


class CheckpointMetadata(Struct, frozen=True):
    """What a checkpoint stores in addition to its tensors."""

    training: TrainingRecord
    thread_count: int = field(name="threads")  # affects the summation order, and so the weights
    micro_batch_count: int = field(name="parts")


def read_metadata(directory: Path) -> CheckpointMetadata | None:
    """Return the metadata of the checkpoint in `directory`, or None if there is no checkpoint.

    Raises:
        InputError: If the checkpoint is corrupt, or has a newer format version.
    """
    if not (path := directory / CHECKPOINT_FILE).exists():
        return None
    return decode_record(read_tensor_metadata(path).get("progress", ""), CheckpointMetadata, path)


def read_training_record(directory: Path) -> TrainingRecord | None:
    """Return the record of the model in `directory`, or else of its checkpoint, or else None.

    Raises:
        InputError: If the file is corrupt, or has a newer format version.
    """
    if (directory / METADATA_FILE).exists():
        return read_record(directory / METADATA_FILE, TrainingRecord)
    metadata = read_metadata(directory)
    return metadata.training if metadata else None


class Checkpointer:
    """Saves the state of `trainer` to `directory`, rate-limited so that short epochs stay fast."""

    def __init__(self, directory: Path, trainer: Trainer) -> None:
        self._path, self._trainer = directory / CHECKPOINT_FILE, trainer
        self._rate_limiter = RateLimiter(MAX_SAVE_TIME_FRACTION, max_interval=MAX_UNSAVED_SECONDS)

    def save_if_due(self, record: TrainingRecord, *, force: bool) -> None:
        """Write a checkpoint with `record`, if the rate limit allows it or `force` is set."""
        if force or self._rate_limiter.is_due:
            thread_count, trainer = torch.get_num_threads(), self._trainer
            metadata = CheckpointMetadata(record, thread_count, trainer.micro_batch_count)
            encoded = encode_record(metadata).decode()
            with self._rate_limiter.track_call():
                write_tensors(self._path, trainer.state_dict(), progress=encoded)

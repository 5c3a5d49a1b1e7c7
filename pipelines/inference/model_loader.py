"""Loading of a trained directory, an export directory or an ONNX file behind one interface."""

import dataclasses
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...blocks.errors import InputError
from ..data.config import DataChoice
from ..data.membership import SplitMembership, compute_membership, read_membership
from ..energy import list_nvidia_gpus
from ..evaluation.evaluator import Network
from ..export.metadata import ExportMetadata
from ..export.onnx_model import (
    find_source_directory,
    is_trained_directory,
    open_cpu_session,
    open_model_file,
    read_onnx_membership,
    resolve_model_file,
    wrap_onnx_session,
)
from ..models.metadata import METADATA_FILE, TrainingRecord
from ..utils.serialization import read_record

# A model's threshold is the PyTorch score of one validation detection, which must still reach it
# after ONNX Runtime's rounding errors.
SCORE_TOLERANCE = 1e-5


class LoadedModel(NamedTuple):
    """A model that is ready to run, and what is stored about its training."""

    network: Network
    metadata: TrainingRecord | ExportMetadata
    training: TrainingRecord | None  # None for an ONNX file outside its trained directory
    membership: SplitMembership | None  # None in format version 1
    is_single_threaded: bool = True  # so concurrent calls of `network` are needed to use all cores


def open_model(model: Path, device: str | None) -> LoadedModel:
    """Load a model file in its runtime, or a trained directory in PyTorch on `device`.

    A runtime runs on the CPU, and does not import torch. With no `device` and no GPU, a trained
    directory runs in ONNX Runtime, which is faster, unless a plugin's block may be untraceable.

    Raises:
        InputError: `model` is not a model from lpsearch, or `device` is unavailable.
    """
    if not is_trained_directory(model):
        session, metadata = open_model_file(path := resolve_model_file(model))
        network = wrap_onnx_session(session)
        if directory := find_source_directory(path, metadata):
            # Only the directory's membership has the perceptual hashes.
            training = read_record(directory / METADATA_FILE, TrainingRecord)
            return LoadedModel(network, metadata, training, read_membership(directory))
        return LoadedModel(network, metadata, None, read_onnx_membership(session, path))

    training, membership = (
        read_record(model / METADATA_FILE, TrainingRecord),
        read_membership(model),
    )
    if not (device or training.block_digests or list_nvidia_gpus()):
        return LoadedModel(_load_traced_network(model), training, training, membership)

    from ..models.device import ComputeDevice, select_device
    from ..models.serialization import load_model
    from ..models.torch_network import wrap_torch_network

    detector, compute_device = load_model(model)[0], ComputeDevice(select_device(device))
    compute_device.move_module(detector)
    network = wrap_torch_network(detector, compute_device)
    return LoadedModel(network, training, training, membership, is_single_threaded=False)


def _load_traced_network(directory: Path) -> Network:
    network = wrap_onnx_session(open_cpu_session(resolve_model_file(directory)))

    def run_network(images: NDArray[np.uint8]) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
        boxes, scores = network(images)
        return boxes, scores + SCORE_TOLERANCE

    return run_network


def recover_membership(training: TrainingRecord, data: DataChoice | None) -> SplitMembership | None:
    """Recompute the split membership of a model in format version 1, which stored a fingerprint.

    Args:
        training: The model's training record.
        data: The dataset under evaluation, which may be the training dataset at another path.

    Returns:
        The membership of `data` or of `training.data`, whichever has the stored fingerprint. If
        `training.data` has changed, its automatic validation split counts as training data too.
        None if it is missing.
    """
    dataset = None
    for source in filter(None, [data, training.data]):
        with suppress(InputError):
            dataset = source.load(format_version=1)
            if dataset.fingerprint == training.data_fingerprint:
                return compute_membership(dataset)
    if not dataset or dataset.source != training.data:
        return None
    if dataset.automatic_validation:
        merged = {"train": dataset.splits["train"] + dataset.splits["val"], "val": []}
        dataset = dataclasses.replace(dataset, splits=dataset.splits | merged)
    return compute_membership(dataset)


def load_membership(model: Path, data: DataChoice | None) -> SplitMembership | None:
    """Return the images that `model` was trained on, or None if they are unknown.

    `data` is as in `recover_membership`.
    """
    if is_trained_directory(model):
        membership, training = (
            read_membership(model),
            read_record(model / METADATA_FILE, TrainingRecord),
        )
    else:
        loaded = open_model(model, None)
        membership, training = loaded.membership, loaded.training
    return membership or (training and recover_membership(training, data))

"""The latency and energy that a model card states."""

from pathlib import Path

from msgspec import Struct

from ...blocks.errors import InputError
from ..data.frame_spec import FrameSpec
from ..energy import Model, TargetSettings, open_target
from .metadata import ExportMetadata


class ExportCost(Struct, frozen=True):
    """A measurement at batch size 1. Its fields have the meanings of those of a study's results."""

    latency_ms: float
    energy_mj: float
    frame_ms: float | None
    frame_mj: float | None
    frame_size: str | None
    energy_source: str
    energy_device: str
    threads: int


def measure_export(path: Path, metadata: ExportMetadata) -> ExportCost | None:
    """Measure the model file `path`, which has `metadata`, quickly on this machine's CPU.

    The result is None if the meter fails, as that must not prevent an export.
    """
    shape = metadata.shape
    frame = metadata.frame or FrameSpec(shape.width, shape.height)
    models = [Model(path), Model(path, None, frame, shape.image_size, metadata.preprocessing)]
    try:
        with open_target(TargetSettings()) as target:
            network, whole = target.measure(models)
    except InputError:
        return None
    costs = network.latency_ms, network.energy_mj, whole.latency_ms, whole.energy_mj
    info = target.info
    return ExportCost(*costs, frame.size_label, info.energy_source, info.device, info.threads)

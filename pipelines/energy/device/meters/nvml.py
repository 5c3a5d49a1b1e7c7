"""NVIDIA GPUs, through the NVIDIA Management Library (NVML). A reading covers the whole board."""

from __future__ import annotations

import ctypes
import os
import statistics
import sys
import time
import uuid
from typing import Any

from .....blocks.errors import InputError
from ..machine import parse_gpu_index
from .base import Meter, MeterUnavailableError, SampledMeter, SteppedMeter

try:
    import pynvml as _pynvml
except ImportError:
    _pynvml = None
nvml: Any = _pynvml

MAX_IDLE_UTILIZATION_PERCENT = 15  # a desktop on the same GPU uses a few percent
MAX_COUNTER_ERROR = 0.2  # relative to the power sensor; they differ by 43% in ml-energy/zeus#181
CHECK_SECONDS, CHECK_ATTEMPT_COUNT = 0.3, 3  # a change of load can fail one attempt

_counter_errors: dict[str, float] = {}  # by UUID, so that a process checks each GPU once


class _NvmlMeter(Meter):
    handle: Any

    def is_gpu_busy(self) -> bool:
        utilization = _query_if_supported(nvml.nvmlDeviceGetUtilizationRates, self.handle)
        return utilization is not None and utilization.gpu > MAX_IDLE_UTILIZATION_PERCENT


class NvmlEnergyMeter(_NvmlMeter, SteppedMeter):
    """The energy counter of Volta and newer GPUs."""

    source = "nvml"

    def __init__(self, handle: Any) -> None:
        super().__init__(nvml.nvmlDeviceGetName(handle))
        self.handle = handle

    def _read_counter(self) -> float:
        return nvml.nvmlDeviceGetTotalEnergyConsumption(self.handle) / 1e3

    def compute_sensor_error(self) -> float:
        """Return the counter's relative difference from the power sensor, over `CHECK_SECONDS`."""
        samples: list[float] = []

        def sample_sensor() -> None:
            samples.append(nvml.nvmlDeviceGetPowerUsage(self.handle) / 1e3)
            time.sleep(0.01)

        watts = self.measure_power(sample_sensor, CHECK_SECONDS)
        return abs(watts / statistics.fmean(samples) - 1) if any(samples) else 0.0


class NvmlPowerMeter(_NvmlMeter, SampledMeter):
    """The power sensor of older GPUs. It can disagree with the counter, so its `source` differs."""

    def __init__(self, handle: Any) -> None:
        self.handle, name = handle, nvml.nvmlDeviceGetName(handle)
        # Some GPUs average their power over one second.
        SampledMeter.__init__(self, "nvml-power", name, self._read_sensor, poll_s=0.1, settle_s=1.0)

    def _read_sensor(self) -> float:
        return nvml.nvmlDeviceGetPowerUsage(self.handle) / 1e3


def _get_handles() -> dict[str, Any]:
    """Return the device handles by UUID, in NVML's order. Without a driver there are none."""
    if nvml is None:
        return {}
    try:
        nvml.nvmlInit()
        handles = map(nvml.nvmlDeviceGetHandleByIndex, range(nvml.nvmlDeviceGetCount()))
        return {nvml.nvmlDeviceGetUUID(handle): handle for handle in handles}
    except nvml.NVMLError:
        return {}


def _list_visible_handles() -> list[Any]:
    handles = _get_handles()
    if "CUDA_VISIBLE_DEVICES" not in os.environ:
        return list(handles.values())
    visible = []
    for entry in map(str.strip, os.environ["CUDA_VISIBLE_DEVICES"].split(",")):
        matches = [
            handle
            for index, (gpu_uuid, handle) in enumerate(handles.items())
            if entry == str(index)
            or (entry.startswith("GPU-") and gpu_uuid.startswith(entry))
            or (entry.startswith("MIG-") and _is_mig_enabled(handle))
        ]
        if not matches:
            break  # CUDA also ignores everything after the first invalid entry
        visible.append(matches[0])
    return visible


def _is_mig_enabled(handle: Any) -> bool:
    modes = _query_if_supported(nvml.nvmlDeviceGetMigMode, handle)
    return bool(modes and modes[0])


def _query_if_supported(query: Any, handle: Any) -> Any:
    """Return `query(handle)`, or None if the GPU or its driver does not support `query`."""
    try:
        return query(handle)
    except (nvml.NVMLError_NotSupported, nvml.NVMLError_FunctionNotFound):
        return None


def _get_cuda_uuid(index: int) -> str:
    """Return the UUID of "cuda:`index`". CUDA orders GPUs fastest first, and NVML does not."""
    cuda = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    device, buffer = ctypes.c_int(), ctypes.create_string_buffer(16)
    status = cuda.cuInit(0) or cuda.cuDeviceGet(ctypes.byref(device), index)
    if status := status or cuda.cuDeviceGetUuid(buffer, device):
        raise InputError(f"CUDA cannot open cuda:{index} (error {status}). Check nvidia-smi.")
    return f"GPU-{uuid.UUID(bytes=buffer.raw)}"


def _find_handle(device: str, handles: dict[str, Any]) -> Any:
    """Return the handle of `device`, or None for a MIG instance, whose UUID is not a board's."""
    if device.startswith("cuda"):
        index, visible = parse_gpu_index(device), _list_visible_handles()
        if index >= len(visible):
            raise InputError(f"There is no {device}: {len(visible)} NVIDIA GPU(s) are visible.")
        if len(handles) == 1:
            return visible[0]
        device = _get_cuda_uuid(index)
    return handles.get(device)


def _check_counter(handle: Any) -> Meter:
    """Return the meter of the energy counter, or of the power sensor if the two disagree."""
    counter, gpu_uuid = NvmlEnergyMeter(handle), nvml.nvmlDeviceGetUUID(handle)
    if gpu_uuid not in _counter_errors:
        for _ in range(CHECK_ATTEMPT_COUNT):
            _counter_errors[gpu_uuid] = counter.compute_sensor_error()
            if _counter_errors[gpu_uuid] <= MAX_COUNTER_ERROR:
                break
    if _counter_errors[gpu_uuid] <= MAX_COUNTER_ERROR:
        return counter
    sensor = NvmlPowerMeter(handle)
    sensor.advice = "This GPU's energy counter disagrees with its power sensor, which is used."
    return sensor


def find_nvml_meter(device: str) -> Meter | None:
    """Return the meter of `device` ("cuda:N" or "GPU-<uuid>"), or None without an NVIDIA GPU."""
    if not (handles := _get_handles()):
        return None
    try:
        handle = _find_handle(device, handles)
        if handle is None or _is_mig_enabled(handle):
            raise MeterUnavailableError("A MIG instance has no meter of its own. Use a whole GPU.")
        has_sensor = _query_if_supported(nvml.nvmlDeviceGetPowerUsage, handle) is not None
        if _query_if_supported(nvml.nvmlDeviceGetTotalEnergyConsumption, handle) is not None:
            return _check_counter(handle) if has_sensor else NvmlEnergyMeter(handle)
        if has_sensor:
            return NvmlPowerMeter(handle)
    except nvml.NVMLError as error:
        raise InputError(f"NVML cannot read {device}: {error}. Check nvidia-smi.") from error
    raise MeterUnavailableError(f"{device} reports no power. Log a wall meter for --power-log.")


def list_nvidia_gpus() -> list[str]:
    """Return the names of the GPUs that NVML detects and CUDA_VISIBLE_DEVICES does not hide."""
    return [nvml.nvmlDeviceGetName(handle) for handle in _list_visible_handles()]


def get_cuda_driver_version() -> int | None:
    """Return the newest CUDA version that the driver supports, such as 13000, or None."""
    return nvml.nvmlSystemGetCudaDriverVersion() if _get_handles() else None


def get_compute_capabilities() -> list[tuple[int, int]]:
    """Return the (major, minor) compute capability of each GPU in `list_nvidia_gpus`."""
    return [nvml.nvmlDeviceGetCudaComputeCapability(handle) for handle in _list_visible_handles()]

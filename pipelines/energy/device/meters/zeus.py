"""Apple Silicon and AMD GPUs, through the optional `zeus` package."""

from __future__ import annotations

import platform
from contextlib import suppress
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any, Callable

from ..machine import get_machine_name, parse_gpu_index
from .base import Meter, MeterUnavailableError, SampledMeter, SteppedMeter

ROCM_DEVICE_PATH = Path("/dev/kfd")


class AppleSiliconMeter(SteppedMeter):
    """Sums the CPU, GPU, Neural Engine and DRAM counters of the zeus object `soc`."""

    source = "apple"
    error_hint = (
        "On macOS 27 its CPU counter can stall. Log a USB or wall meter for --power-log, or set "
        "LPSEARCH_METER=estimate."
    )

    def __init__(self, soc: Any) -> None:
        super().__init__(get_machine_name())
        self._soc = soc
        self._cpu_mj = self._total_mj = 0.0

    def _read_counter(self) -> float:
        # The other fields are included in these. A component that the SoC lacks is None.
        total = self._soc.get_total_energy_consumption()
        parts_mj = total.cpu_total_mj, total.gpu_mj, total.gpu_sram_mj, total.ane_mj, total.dram_mj
        # On macOS 27 the CPU's counter stalls or arrives in batches, while the GPU's keeps moving.
        # So the total advances only with it: windows then span whole batches, and a stall is seen.
        if total.cpu_total_mj != self._cpu_mj:
            self._cpu_mj, self._total_mj = total.cpu_total_mj, sum(filter(None, parts_mj))
        return self._total_mj / 1e3


class AmdEnergyMeter(SteppedMeter):
    """The energy counter of GPU `index` in the zeus object `gpus`."""

    source = "amdsmi"

    def __init__(self, gpus: Any, index: int) -> None:
        super().__init__(gpus.get_name(index))
        self._gpus, self._index = gpus, index

    def _read_counter(self) -> float:
        return self._gpus.get_total_energy_consumption(self._index) / 1e3


def find_apple_meter() -> Meter | None:
    """Return the meter of the SoC, or None if this is not Apple Silicon."""
    if (platform.system(), platform.machine()) != ("Darwin", "arm64"):
        return None
    try:
        return AppleSiliconMeter(import_module("zeus.device.soc").get_soc())
    except Exception as error:  # zeus or its `apple` extra is not installed
        raise MeterUnavailableError(f'Run: pip install "zeus[apple]" ({error})') from error


def find_amd_meter(device: str) -> Meter | None:
    """Return the meter of `device` ("cuda:N"), or None without a ROCm driver."""
    if not (ROCM_DEVICE_PATH.exists() and device.startswith("cuda")):  # torch calls ROCm "cuda"
        return None
    try:
        gpus = import_module("zeus.device.gpu").AMDGPUs()
    except Exception as error:  # zeus is not installed, or ROCm is too old for it
        advice = f"Install ROCm 6.2 or newer, then run: pip install zeus ({error})"
        raise MeterUnavailableError(advice) from error
    index = parse_gpu_index(device)
    if gpus.supports_get_total_energy_consumption(index):
        return AmdEnergyMeter(gpus, index)
    for query in gpus.get_average_power_usage, gpus.get_instant_power_usage:
        with suppress(import_module("zeus.device.gpu.common").ZeusGPUNotSupportedError):
            (read_watts := partial(_read_watts, query, index))()
            name = gpus.get_name(index)
            return SampledMeter("amdsmi-power", name, read_watts, poll_s=0.1, settle_s=1.0)
    raise MeterUnavailableError(f"{device} reports no power. Log a wall meter for --power-log.")


def _read_watts(query_milliwatts: Callable[[int], int], index: int) -> float:
    return query_milliwatts(index) / 1e3

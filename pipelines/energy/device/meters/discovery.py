"""Selects the meter of a device."""

from __future__ import annotations

import os
import sys
from itertools import chain

from .base import Meter, MeterUnavailableError
from .jetson import find_jetson_meter
from .nvml import find_nvml_meter
from .rapl import find_rapl_meter
from .raspberry_pi import find_raspberry_pi_meter
from .zeus import find_amd_meter, find_apple_meter

# Finders are tried in order. Each returns a meter, returns None if its hardware is absent, or
# raises `MeterUnavailableError`. A GPU finder takes the device. An SoC meter covers CPU and GPU.
SOC_FINDERS = (find_jetson_meter, find_apple_meter)
CPU_FINDERS = (find_raspberry_pi_meter, find_rapl_meter)
GPU_FINDERS = (find_nvml_meter, find_amd_meter)

NO_GPU_METER_ADVICE = (
    "No GPU driver was found. An NVIDIA GPU needs a working nvidia-smi and pip install nvidia-ml-py"
)
NO_CPU_METER_ADVICE = (
    "Start logging in HWiNFO's sensor window, and pass that file as --power-log."
    if sys.platform == "win32"
    else "The measured machine has no energy counter. Log a USB or wall meter and pass that file "
    "as --power-log, or choose a --target ssh://user@host that has one."
)


def is_estimate_forced() -> bool:
    """Return whether LPSEARCH_METER selects the CPU-time estimate instead of a meter."""
    return os.environ.get("LPSEARCH_METER") == "estimate"


def find_meter(device: str, force_estimate: bool) -> Meter:
    """Return the hardware meter of `device`, after checking that its counter advances.

    Args:
        device: "cpu", "mps", "cuda:N" or "GPU-<uuid>".
        force_estimate: Treat every meter as unavailable. The client's environment decides this,
            also for an ssh target.

    Raises:
        MeterUnavailableError: There is no usable meter.
        InputError: The device does not exist, or its meter is faulty.
    """
    if force_estimate:
        raise MeterUnavailableError("Unset LPSEARCH_METER to use a meter.")
    is_cpu = device == "cpu"
    meters = (find() for find in CPU_FINDERS) if is_cpu else (find(device) for find in GPU_FINDERS)
    meter = next(filter(None, chain((find() for find in SOC_FINDERS), meters)), None)
    if meter is None:
        raise MeterUnavailableError(NO_CPU_METER_ADVICE if is_cpu else NO_GPU_METER_ADVICE)
    try:
        meter.wait_for_update()
    except BaseException:
        meter.close()
        raise
    return meter

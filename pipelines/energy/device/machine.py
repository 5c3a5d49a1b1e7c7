"""Queries this machine's hardware and CPU load."""

from __future__ import annotations

import os
import platform
import re
import subprocess
import sys
from pathlib import Path

BOARD_MODEL_PATH = Path("/proc/device-tree/model")
CPU_INFO_PATH = Path("/proc/cpuinfo")
CPU_STAT_PATH = Path("/proc/stat")


def _read_cpu_info() -> str:
    return CPU_INFO_PATH.read_text() if CPU_INFO_PATH.exists() else ""


def get_machine_name() -> str:
    """Return the board's model name if it has one, and otherwise the processor's."""
    if BOARD_MODEL_PATH.exists():
        return BOARD_MODEL_PATH.read_text().strip("\0\n")
    if sys.platform == "darwin":
        command = ["/usr/sbin/sysctl", "-n", "machdep.cpu.brand_string"]
        return subprocess.check_output(command, text=True).strip()
    model = re.search(r"^model name\s*: (.+)", _read_cpu_info(), re.MULTILINE)
    return model[1] if model else platform.processor() or platform.machine()


def parse_gpu_index(device: str) -> int:
    """Return the N of a `device` such as "cuda:N", or 0 if it has no index."""
    return int(device.partition(":")[2] or 0)


def is_bare_metal_x86() -> bool:
    """Return whether this is Linux on an x86 processor, with no hypervisor."""
    flags = _read_cpu_info().split()
    return "sse2" in flags and "hypervisor" not in flags


def read_system_cpu_seconds() -> float | None:
    """Return the CPU time of all processes plus steal time, or None if it is unavailable."""
    if CPU_STAT_PATH.exists():
        ticks = map(int, CPU_STAT_PATH.read_text().split()[1:9])
        user, nice, system, _, _, irq, softirq, steal = ticks
        return (user + nice + system + irq + softirq + steal) / os.sysconf("SC_CLK_TCK")
    try:
        import psutil
    except ImportError:
        return None
    times = psutil.cpu_times()
    return times.user + times.system

"""Time a command from its start, and record the other load on the machine."""

import os
import subprocess
import time
from pathlib import Path

import psutil


def _read_busy_seconds() -> float:
    times = psutil.cpu_times()
    return times.user + times.nice + times.system


def _read_children_seconds() -> float:
    times = os.times()
    return times.children_user + times.children_system


def time_command(
    command: list[str | Path], log: Path, env: dict[str, str] | None = None
) -> dict[str, float]:
    """Run a command. Returns its wall and CPU time, and the CPU time of all other processes."""
    busy, child_seconds, start = _read_busy_seconds(), _read_children_seconds(), time.perf_counter()
    with log.open("w") as output:
        subprocess.run(command, stdout=output, stderr=subprocess.STDOUT, env=env, check=True)
    wall, child_seconds = time.perf_counter() - start, _read_children_seconds() - child_seconds
    return {
        "wall_s": round(wall, 1),
        "cpu_s": round(child_seconds, 1),
        "other_cpu_s": round(max(_read_busy_seconds() - busy - child_seconds, 0.0), 1),
    }

"""Monitoring of a training run: its progress callback, and its time and energy."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Protocol

from ..energy import Meter
from ..models.device import ComputeDevice


class TrainingMonitor(Protocol):
    """The callback through which a caller observes and pauses a training run."""

    def report_progress(self, epochs_done: float) -> bool:
        """Receive the fractional `epochs_done` after each step. Return False to pause training."""
        ...

    def wait_until_resumed(self) -> None:
        """Block until paused training may continue. The wait is not counted as training time."""


class UsageTracker:
    """Accumulates elapsed time and energy from its construction on, except during `pause`.

    Args:
        meter: The energy meter of the training device.
        compute: The training device, which is synchronized before each reading.
        jobs_per_device: Number of concurrent jobs, among which measured energy is divided evenly.

    Attributes:
        source: The value for `TrainingRecord.energy_source`.
    """

    def __init__(self, meter: Meter, compute: ComputeDevice, jobs_per_device: int) -> None:
        self._meter, self._compute = meter, compute
        # An estimate covers only this process, so it is not divided.
        self._divisor = 1 if meter.source == "estimate" else jobs_per_device
        self.source = meter.source if self._divisor == 1 else f"{meter.source}, shared out"
        self.set_totals(0.0, 0.0)

    def _read_counters(self) -> tuple[float, float]:
        self._compute.synchronize()
        return time.perf_counter(), self._meter.read_joules() / self._divisor

    def set_totals(self, seconds: float, joules: float) -> None:
        """Continue accumulating from `seconds` and `joules`."""
        now_seconds, now_joules = self._read_counters()
        self._start_seconds, self._start_joules = now_seconds - seconds, now_joules - joules

    @contextmanager
    def pause(self) -> Iterator[tuple[float, float]]:
        """Exclude the `with` block from the totals, and yield them as (seconds, joules)."""
        seconds, joules = self._read_counters()
        totals = seconds - self._start_seconds, joules - self._start_joules
        yield totals
        self.set_totals(*totals)

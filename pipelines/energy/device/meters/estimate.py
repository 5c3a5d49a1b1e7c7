"""The fallback for a device without a meter: an energy estimate from CPU time."""

from __future__ import annotations

import time
from statistics import fmean
from typing import Callable

from ..machine import get_machine_name
from .base import Meter

# Cloud Carbon Footprint's coefficients for one virtual CPU.
BUSY_W = 3.5
IDLE_W = 0.74
MAX_PRECISE_RESOLUTION_S = 0.002


def measure_clock_resolution(clock: Callable[[], float]) -> float:
    """Return the resolution of the CPU-time `clock`, in seconds."""

    def wait_for_tick() -> float:
        first = clock()
        while (second := clock()) == first:
            pass
        return second - first

    return min(wait_for_tick(), wait_for_tick())


class CpuTimeEstimator(Meter):
    """Estimates energy as `BUSY_W` times CPU time.

    Args:
        advice: How to enable a hardware meter.
        clock: Returns the CPU time to count, in seconds.
        threads: The number of inference threads.
    """

    source = "estimate"
    settle_s = 0.005

    def __init__(
        self, advice: str, clock: Callable[[], float] = time.process_time, threads: int = 1
    ) -> None:
        super().__init__(get_machine_name())
        self.advice, self._clock, self._threads = advice, clock, threads
        # Linux counts CPU time exactly, but Windows and some sandboxes in ticks of 10 ms or more.
        self._is_precise = measure_clock_resolution(clock) < MAX_PRECISE_RESOLUTION_S
        self.window_s = 0.06 if self._is_precise else 0.5

    def estimate_step(self, cpu_s: list[float], wall_s: list[float]) -> tuple[float, float]:
        """Return the joules and the latency in seconds of one step, from each step's durations.

        Contention only adds time, so the minimum is the most stable statistic. The mean replaces
        it where a step's CPU time can be charged to the next step: on a coarse clock, and with
        several threads.
        """
        is_single_threaded = self._threads == 1
        step_cpu_s = min(cpu_s) if self._is_precise and is_single_threaded else fmean(cpu_s)
        return BUSY_W * step_cpu_s, step_cpu_s if is_single_threaded else min(wall_s)

    def _read_counter(self) -> float:
        return BUSY_W * self._clock()

    def read_joules(self) -> float:
        return self._read_counter()  # no stall check: CPU time is constant during a wait

    def measure_idle_power(self, seconds: float) -> float:
        time.sleep(seconds)
        return IDLE_W * self._threads

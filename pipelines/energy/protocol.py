"""The measurement protocol: interleaved windows, retries of disturbed ones, and their median."""

import math
import time
from statistics import median
from typing import Any, NamedTuple, Protocol

import msgspec

MAX_IDLE_ATTEMPTS = 3
MIN_IDLE_WINDOW_S = 0.1
GPU_IDLE_SETTLE_S = 1.0  # a GPU's clocks and reported utilization take this long to drop
MAX_WARM_UP_S = 0.5
MAX_SLOWDOWN = 1.25  # relative to a model's fastest window; more indicates contention


class Effort(NamedTuple):
    """The minimum sample count and duration per model, and a multiplier of the meter's window."""

    min_sample_count: int
    min_seconds: float
    window_multiplier: int


QUICK, PRECISE = Effort(3, 0.3, 1), Effort(7, 1.8, 2)


class Reading(msgspec.Struct, frozen=True):
    """The cost of one inference at batch size 1. The field names are stored.

    Attributes:
        latency_ms: The median latency.
        energy_mj: The median gross energy, which includes idle power.
        energy_interval_mj: The confidence interval of that median.
        energy_above_idle_mj: The part of `energy_mj` that an idle device would not have used.
        power_w: The power during continuous inference.
        idle_w: The power with no workload.
        disturbed: Whether other load affected a window that the reading uses.
    """

    latency_ms: float
    energy_mj: float
    energy_interval_mj: tuple[float, float]
    energy_above_idle_mj: float
    power_w: float
    idle_w: float
    disturbed: bool

    def compute_watts_at_fps(self, fps: float) -> float | None:
        """Return the mean power at `fps`, idle time included, or None if `fps` is unreachable."""
        if fps * self.latency_ms > 1e3:
            return None
        return self.idle_w + fps * self.energy_above_idle_mj / 1e3


class Window(msgspec.Struct):
    """One measured interval, of a workload or of the idle device.

    Attributes:
        watts: The power samples: one from a meter, or several from a power log.
        disturbed: Whether other load affected the window.
        mean_s: The mean latency of an inference.
        median_s: The median latency of an inference.
        estimated_j: The energy of an inference. Only `CpuTimeEstimator` sets it.
        estimated_s: The latency of an inference. Only `CpuTimeEstimator` sets it.
        ended_at: The client's `time.monotonic` at the end of the window.
    """

    watts: list[float]
    disturbed: bool
    mean_s: float = 0.0
    median_s: float = 0.0
    estimated_j: float = 0.0
    estimated_s: float = 0.0
    ended_at: float = msgspec.field(default_factory=time.monotonic)


class Schedule(msgspec.Struct, frozen=True):
    """The number of windows per model, their duration, and the settling time before each."""

    window_count: int
    window_s: float
    settle_s: float
    idle_settle_s: float


def plan_schedule(
    window_s: float,
    settle_s: float,
    samples_per_window: int,
    is_gpu: bool,
    precise: bool,
    readings_per_model: float = 1,
) -> Schedule:
    """Plan enough samples for a median with an interval, and more if the windows are short.

    Args:
        window_s: The meter's shortest window.
        settle_s: The meter's lag behind a change of load.
        samples_per_window: The number of power samples that one window yields.
        is_gpu: Whether the device is a GPU, which takes longer to become idle.
        precise: Whether to use the `PRECISE` effort instead of the `QUICK` one.
        readings_per_model: The number of readings that share a model's minimum duration.
    """
    effort = PRECISE if precise else QUICK
    window_s *= effort.window_multiplier
    min_count = math.ceil(effort.min_sample_count / samples_per_window)
    count = max(min_count, round(effort.min_seconds / readings_per_model / window_s))
    return Schedule(count, window_s, settle_s, max(settle_s, GPU_IDLE_SETTLE_S if is_gpu else 0))


class WindowSource(Protocol):
    """The part of `BenchmarkRunner` that `measure_windows` uses."""

    def measure_workload(self, index: int, settle_s: float, window_s: float) -> dict[str, Any]: ...
    def measure_idle(self, settle_s: float, window_s: float) -> dict[str, Any]: ...


def measure_windows(
    runner: WindowSource, model_count: int, schedule: Schedule
) -> tuple[Window, list[list[Window]]]:
    """Measure the idle device, then the models round-robin, so that drift affects them equally.

    Returns:
        The idle window, and the best `schedule.window_count` windows of each of the `model_count`
        workloads in `runner`. Undisturbed windows rank first, then faster ones.
    """
    idle_arguments = schedule.idle_settle_s, max(schedule.window_s, MIN_IDLE_WINDOW_S)
    idle = Window(**runner.measure_idle(*idle_arguments))
    for _ in range(MAX_IDLE_ATTEMPTS - 1):
        if idle.disturbed:
            idle = Window(**runner.measure_idle(*idle_arguments))

    windows_by_model: list[list[Window]] = [[] for _ in range(model_count)]
    # Retries help against transient load, but not against load that disturbed every idle window.
    for round_index in range(schedule.window_count * (1 if idle.disturbed else 2)):
        warm_up_s = min(schedule.window_s, MAX_WARM_UP_S) if round_index == 0 else 0
        settle_s = max(schedule.settle_s, warm_up_s)
        for index, windows in enumerate(windows_by_model):
            if sum(not window.disturbed for window in windows) < schedule.window_count:
                fields = runner.measure_workload(index, settle_s, schedule.window_s)
                windows.append(Window(**fields))
                fastest_s = min(window.median_s for window in windows)
                for window in windows:
                    window.disturbed |= window.median_s > MAX_SLOWDOWN * fastest_s
    for windows in windows_by_model:
        windows.sort(key=lambda window: (window.disturbed, window.mean_s))
    return idle, [windows[: schedule.window_count] for windows in windows_by_model]


def compute_median_interval(values: list[float]) -> tuple[float, float]:
    """Return the 95% confidence interval of the median of `values`, by inverting the sign test.

    With fewer than nine values, this is their range.
    """
    ordered, count, rank = sorted(values), len(values), 0
    while sum(math.comb(count, k) for k in range(rank + 2)) <= 0.025 * 2**count:
        rank += 1
    return ordered[rank], ordered[-1 - rank]


def summarize_windows(windows: list[Window], idle: Window, is_estimate: bool) -> Reading:
    """Reduce a model's `windows` and the `idle` window to medians.

    With `is_estimate`, energy and latency come from CPU time instead of power samples.
    """
    if is_estimate:
        energies_mj = [1e3 * window.estimated_j for window in windows]
        latency_ms = 1e3 * median(window.estimated_s for window in windows)
        power_w = median(energies_mj) / latency_ms
    else:
        energies_mj = [1e3 * watts * window.mean_s for window in windows for watts in window.watts]
        latency_ms = 1e3 * median(window.median_s for window in windows)
        power_w = median(watts for window in windows for watts in window.watts)
    energy_mj, idle_w = median(energies_mj), median(idle.watts)
    return Reading(
        latency_ms=latency_ms,
        energy_mj=energy_mj,
        energy_interval_mj=compute_median_interval(energies_mj),
        energy_above_idle_mj=energy_mj * max(1 - idle_w / power_w, 0.0),
        power_w=power_w,
        idle_w=idle_w,
        disturbed=idle.disturbed or any(window.disturbed for window in windows),
    )

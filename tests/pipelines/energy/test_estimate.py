"""The CPU-time estimate on a simulated core that another process shares."""

import random
from types import SimpleNamespace

import pytest

from lpsearch.pipelines.energy import protocol
from lpsearch.pipelines.energy.device import benchmark_runner
from lpsearch.pipelines.energy.device.meters import base, estimate

TIME_SLICE_S = 0.003


class SimulatedCore:
    """After each time slice, another process runs for `load` times as long."""

    def __init__(self, load, tick_s):
        self.wall_s = self._cpu_s = 0.0
        self._load, self._tick_s, self._random = load, tick_s, random.Random(0)

    def run_work(self, seconds):
        slice_count = (self._cpu_s + seconds) // TIME_SLICE_S - self._cpu_s // TIME_SLICE_S
        self._cpu_s += seconds
        self.wall_s += seconds
        self.wall_s += slice_count * TIME_SLICE_S * self._load * self._random.uniform(0.5, 1.5)

    def read_cpu_clock(self):
        self.run_work(1e-6)
        return self._cpu_s // self._tick_s * self._tick_s

    def sleep(self, seconds):
        self.wall_s += seconds


@pytest.mark.parametrize("tick_s", [1e-9, 0.015625], ids=["precise", "coarse"])
@pytest.mark.parametrize("inference_s", [0.0005, 0.0022, 0.04])
@pytest.mark.parametrize("load", [0, 1, 3])
def test_estimate_is_independent_of_load_and_preemption_is_a_disturbance(
    monkeypatch, load, inference_s, tick_s
):
    core = SimulatedCore(load, tick_s)
    clocks = SimpleNamespace(
        perf_counter=lambda: core.wall_s, thread_time=core.read_cpu_clock, sleep=core.sleep
    )
    for module in benchmark_runner, estimate, base:
        monkeypatch.setattr(module, "time", clocks)
    monkeypatch.setattr(benchmark_runner, "read_system_cpu_seconds", lambda: None)
    monkeypatch.setattr(benchmark_runner, "REPLAY_BATCH_S", 1e-9)
    runner = benchmark_runner.BenchmarkRunner("cpu", "cpu", 1, "estimate")
    runner.load_cuda_graph(lambda count: core.run_work(count * inference_s))

    schedule = protocol.plan_schedule(
        runner.get_properties()["window_s"], 0.005, 1, False, precise=True
    )
    idle, [windows] = protocol.measure_windows(runner, 1, schedule)
    reading = protocol.summarize_windows(windows, idle, is_estimate=True)
    assert reading.energy_mj == pytest.approx(1e3 * estimate.BUSY_W * inference_s, rel=0.05)
    assert reading.latency_ms == pytest.approx(1e3 * inference_s, rel=0.05)
    assert reading.disturbed == bool(load)

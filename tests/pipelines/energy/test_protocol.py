import msgspec
import pytest

from lpsearch.pipelines.energy import Reading
from lpsearch.pipelines.energy.protocol import (
    Schedule,
    compute_median_interval,
    measure_windows,
    summarize_windows,
)

SCHEDULE = Schedule(window_count=3, window_s=0.1, settle_s=0.01, idle_settle_s=0.01)


class FakeRunner:
    """Idles at 2 W and runs at 10 W. Model n takes n + 1 ms. Other load doubles the watts."""

    def __init__(self, loaded=(), slowed=()):
        self.calls, self._loaded, self._slowed = [], loaded, slowed

    def _create_window(self, call, watts):
        loaded = len(self.calls) in self._loaded
        self.calls.append(call)
        return {"watts": [watts * (1 + loaded)], "disturbed": loaded}

    def measure_idle(self, settle_s, window_s):
        return self._create_window("idle", 2.0)

    def measure_workload(self, index, settle_s, window_s):
        latency_s = (index + 1) * (2e-3 if len(self.calls) in self._slowed else 1e-3)
        return self._create_window(index, 10.0) | {"mean_s": latency_s, "median_s": latency_s}


def measure_models(runner):
    idle, windows_by_model = measure_windows(runner, 2, SCHEDULE)
    return [summarize_windows(windows, idle, is_estimate=False) for windows in windows_by_model]


def test_models_are_interleaved_and_reading_is_complete():
    runner = FakeRunner()
    first, second = measure_models(runner)
    assert runner.calls == ["idle", 0, 1, 0, 1, 0, 1]
    assert first == Reading(1.0, 10.0, (10.0, 10.0), 8.0, 10.0, 2.0, disturbed=False)
    assert (second.latency_ms, second.energy_mj) == (2.0, 20.0)
    assert msgspec.json.decode(msgspec.json.encode(first), type=Reading) == first


@pytest.mark.parametrize(
    "disturbance", [{"loaded": [0, 1]}, {"loaded": [1, 3, 4]}, {"slowed": [1, 2, 3]}], ids=str
)
def test_transient_load_does_not_change_readings(disturbance):
    assert measure_models(FakeRunner(**disturbance)) == measure_models(FakeRunner())


@pytest.mark.parametrize(("first_loaded_call", "call_count"), [(0, 3 + 6), (1, 1 + 12)])
def test_persistent_load_marks_readings_disturbed_after_retries(first_loaded_call, call_count):
    runner = FakeRunner(loaded=range(first_loaded_call, 100))
    assert [reading.disturbed for reading in measure_models(runner)] == [True, True]
    assert len(runner.calls) == call_count


@pytest.mark.parametrize(("count", "ranks"), [(1, (1, 1)), (8, (1, 8)), (9, (2, 8)), (15, (4, 12))])
def test_median_interval_matches_sign_test_ranks(count, ranks):
    assert compute_median_interval(list(range(count, 0, -1))) == ranks


def test_watts_at_a_frame_rate_include_idle_time():
    reading, _ = measure_models(FakeRunner())
    assert reading.compute_watts_at_fps(100) == pytest.approx(0.1 * 10 + 0.9 * 2)
    assert reading.compute_watts_at_fps(1000) == pytest.approx(reading.power_w)
    assert reading.compute_watts_at_fps(1001) is None

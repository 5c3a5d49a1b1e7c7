import time
from contextlib import ExitStack
from types import SimpleNamespace

import pytest

from lpsearch.blocks import InputError
from lpsearch.pipelines.energy import list_nvidia_gpus, open_meter, power_log
from lpsearch.pipelines.energy.device.meters import base, nvml, rapl

from ...support import fake_meters
from ...support.fake_meters import UPDATE_PERIOD_S, WATTS

SOURCE_BY_INSTALLER = {
    fake_meters.install_dual_socket_rapl: "rapl",
    fake_meters.install_orin_nano: "jetson",
    fake_meters.install_agx_orin: "jetson",
    fake_meters.install_agx_xavier: "jetson",
    fake_meters.install_thor: "jetson",
    fake_meters.install_jetpack_4_nano: "jetson",
    fake_meters.install_container_rapl: "rapl",
    fake_meters.install_instant_power_gpu: "amdsmi-power",
    fake_meters.install_raspberry_pi: "pi-pmic",
    fake_meters.install_volta_gpu: "nvml",
    fake_meters.install_pascal_gpu: "nvml-power",
    fake_meters.install_apple_silicon: "apple",
    fake_meters.install_instinct_gpu: "amdsmi",
    fake_meters.install_radeon_gpu: "amdsmi-power",
    fake_meters.run_power_logger: "power-log",
}


def read_repeatedly(meter):
    base.repeat_step(lambda: (meter.read_joules(), time.sleep(0.01)), seconds=60)


@pytest.mark.parametrize("install_hardware", SOURCE_BY_INSTALLER)
class TestEveryMeter:
    @pytest.fixture
    def meter(self, install_hardware, monkeypatch, tmp_path, supply):
        with ExitStack() as stack:
            if install_hardware is fake_meters.run_power_logger:
                arguments = (
                    "cpu",
                    stack.enter_context(fake_meters.run_power_logger(tmp_path / "log.csv", supply)),
                )
            else:
                arguments = (install_hardware(monkeypatch, tmp_path, supply),)
            yield stack.enter_context(open_meter(*arguments))

    def test_measured_power_matches_the_supply(self, meter, install_hardware):
        assert meter.source == SOURCE_BY_INSTALLER[install_hardware]
        assert meter.device
        # Over 2.5 update periods, unaligned reads of a stepped counter would have a 20% error.
        attempts = (
            meter.measure_power(lambda: time.sleep(0.005), 2.5 * UPDATE_PERIOD_S) for _ in range(20)
        )
        assert any(watts == pytest.approx(WATTS, rel=0.03) for watts in attempts)

    def test_zero_power_is_an_error(self, meter, supply, monkeypatch):
        monkeypatch.setattr(base, "STALL_TIMEOUT_S", 0.05)
        supply.set_watts(0)
        with pytest.raises(InputError, match="reads zero watts"):
            read_repeatedly(meter)

    def test_sensor_failure_is_an_error(self, meter, supply, monkeypatch):
        monkeypatch.setattr(power_log, "ROW_TIMEOUT_S", 0)
        supply.is_broken = True
        with pytest.raises(InputError, match=r"sensor disconnected|no new row"):
            read_repeatedly(meter)


def test_rapl_accumulates_wraparounds_between_reads(monkeypatch, tmp_path):
    reads = []

    def read_joules():  # 90 J per poll of three zones, whose fractions sum to one
        reads.append(None)
        return 90.0 * (min(len(reads) - 1, 90) // 3)

    supply = SimpleNamespace(read_joules=read_joules)
    fake_meters.install_dual_socket_rapl(monkeypatch, tmp_path, supply, range_j=100)
    monkeypatch.setattr(rapl.RaplMeter, "poll_s", 0.001)
    with open_meter("cpu") as meter:
        while len(reads) <= 90:
            time.sleep(0.01)
        assert meter.read_joules() == pytest.approx(30 * 90)


def test_unreadable_rapl_falls_back_to_estimate_with_advice(monkeypatch, tmp_path, supply):
    fake_meters.install_dual_socket_rapl(
        monkeypatch, tmp_path, supply, read=fake_meters.raise_permission_error
    )
    with open_meter("cpu") as meter:
        assert meter.source == "estimate"
        assert "sudo chown $USER" in meter.advice


def test_stalled_counter_is_an_error_unless_estimate_is_forced(monkeypatch, tmp_path, supply):
    fake_meters.install_dual_socket_rapl(monkeypatch, tmp_path, supply, read=lambda: 0)
    monkeypatch.setattr(base, "STALL_TIMEOUT_S", 0.05)
    with pytest.raises(InputError, match="LPSEARCH_METER=estimate"), open_meter("cpu"):
        pass
    monkeypatch.setenv("LPSEARCH_METER", "estimate")
    with open_meter("cpu") as meter:
        assert meter.source == "estimate"


def test_estimate_is_proportional_to_process_cpu_time():
    with open_meter("cpu") as meter:
        before, joules, after = time.process_time(), meter.read_joules(), time.process_time()
    assert meter.source == "estimate"
    assert 3.5 * before <= joules <= 3.5 * after


@pytest.fixture
def three_gpus(monkeypatch, supply):
    boards = (fake_meters.create_fake_gpu(supply, name, f"GPU-{name * 4}") for name in "abc")
    fake_meters.install_nvidia_driver(monkeypatch, *boards)


@pytest.mark.parametrize(
    ("visible", "names"),
    [(None, "abc"), ("", ""), ("-1", ""), ("2, 0", "ca"), ("1,7,0", "b"), ("GPU-cc", "c")],
)
def test_hidden_gpus_are_not_listed(three_gpus, monkeypatch, visible, names):
    if visible is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert list_nvidia_gpus() == list(names)


def test_gpu_list_is_empty_without_a_driver():
    assert list_nvidia_gpus() == []


def test_gpu_index_follows_cuda_order(three_gpus, monkeypatch):
    monkeypatch.setattr(nvml, "_get_cuda_uuid", ["GPU-cccc", "GPU-aaaa", "GPU-bbbb"].__getitem__)
    with open_meter("cuda:0") as meter:
        assert meter.device == "c"
    with pytest.raises(InputError, match="no cuda:3"), open_meter("cuda:3"):
        pass


def test_mig_instance_does_not_use_the_board_meter(monkeypatch, supply):
    fake_meters.install_nvidia_driver(
        monkeypatch, fake_meters.create_fake_gpu(supply, MigMode=lambda: [1, 1])
    )
    with open_meter("cuda:0") as meter:
        assert meter.source == "estimate"
        assert "MIG" in meter.advice


def test_container_is_told_to_mount_rapl(monkeypatch, tmp_path):
    monkeypatch.setattr(rapl, "is_bare_metal_x86", lambda: True)
    monkeypatch.setattr(rapl, "CONTAINER_MARKERS", [tmp_path])
    with open_meter("cpu") as meter:
        assert "-v /sys/class/powercap/intel-rapl:/host/intel-rapl" in meter.advice


def test_stalled_apple_cpu_counter_is_an_error(monkeypatch, tmp_path, supply):
    fake_meters.install_apple_silicon(monkeypatch, tmp_path, supply, cpu_period_s=1e6)
    monkeypatch.setattr(base, "STALL_TIMEOUT_S", 0.05)
    with pytest.raises(InputError, match="macOS 27"), open_meter("cpu"):
        pass


def test_batched_apple_cpu_counter_is_read_over_whole_batches(monkeypatch, tmp_path, supply):
    fake_meters.install_apple_silicon(monkeypatch, tmp_path, supply, cpu_period_s=0.7)
    with open_meter("cpu") as meter:
        attempts = (meter.measure_power(lambda: time.sleep(0.005), 0.1) for _ in range(10))
        assert any(watts == pytest.approx(WATTS, rel=0.03) for watts in attempts)


def test_nvml_counter_that_disagrees_with_the_sensor_is_not_used(monkeypatch, supply):
    def read_millijoules():
        return int(1.43e3 * supply.read_joules(UPDATE_PERIOD_S))

    gpu = fake_meters.create_fake_gpu(supply, TotalEnergyConsumption=read_millijoules)
    fake_meters.install_nvidia_driver(monkeypatch, gpu)
    with open_meter("cuda:0") as meter:
        assert (meter.source, "disagrees" in meter.advice) == ("nvml-power", True)

"""Fake energy meters.

Each `install_*` function that takes a `supply` patches in one kind of hardware that draws its
power, and returns the device to pass to `open_meter`.
"""

import os
import platform
import sys
import threading
import time
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pynvml
import pytest

from lpsearch.pipelines.energy.device import machine
from lpsearch.pipelines.energy.device.meters import jetson, nvml, rapl, zeus

WATTS = 12.0
UPDATE_PERIOD_S = 0.1


class FakePowerSupply:
    """The ground truth power and energy that the fake meters report."""

    def __init__(self):
        self.is_broken = False
        self._watts, self._joules, self._changed_at = WATTS, 1000.0, time.perf_counter()

    def read_watts(self):
        if self.is_broken:
            raise OSError("sensor disconnected")
        return self._watts

    def read_joules(self, period_s=None):
        seconds = time.perf_counter() - self._changed_at
        if period_s:
            seconds -= seconds % period_s
        return self._joules + self.read_watts() * seconds

    def set_watts(self, watts):
        self._joules, self._changed_at, self._watts = self.read_joules(), time.perf_counter(), watts


def create_sysfs(root, files):
    """Return a directory whose `files` are computed on each read, like the kernel's."""

    class DynamicPath(type(root)):
        def read_text(self, *_):
            value = files[self.relative_to(root).as_posix()]
            return f"{value() if callable(value) else value}\n"

    for name in files:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()
    return DynamicPath(root)


def raise_permission_error():
    raise PermissionError(13, "Permission denied")


def hide_real_meters(monkeypatch, directory):
    for module, name in [
        (rapl, "POWERCAP_DIRECTORY"),
        (rapl, "MOUNTED_DIRECTORY"),
        (jetson, "DRIVER_DIRECTORY"),
        (zeus, "ROCM_DEVICE_PATH"),
        (machine, "BOARD_MODEL_PATH"),
    ]:
        monkeypatch.setattr(module, name, directory / "absent")
    monkeypatch.setattr(nvml, "nvml", None)
    monkeypatch.setattr(nvml, "_counter_errors", {})
    monkeypatch.setattr(platform, "machine", lambda: "x86_64")
    for name in ("CUDA_VISIBLE_DEVICES", "LPSEARCH_METER"):
        monkeypatch.delenv(name, raising=False)


def install_dual_socket_rapl(monkeypatch, directory, supply, range_j=262_143, read=None):
    if sys.platform == "win32":
        pytest.skip("powercap paths contain a colon")

    def create_zone(path, name, fraction):
        def read_energy_uj():
            return int(fraction * supply.read_joules() % range_j * 1e6)

        return {
            f"{path}/name": name,
            f"{path}/max_energy_range_uj": int(range_j * 1e6),
            f"{path}/energy_uj": read or read_energy_uj,
        }

    files = {
        **create_zone("intel-rapl:0", "package-0", 0.5),
        **create_zone("intel-rapl:0:0", "core", 0.4),
        **create_zone("intel-rapl:0:1", "dram", 0.2),
        **create_zone("intel-rapl:1", "package-1", 0.3),
        **create_zone("intel-rapl:2", "psys", 2),
        **create_zone("intel-rapl-mmio:0", "package-0", 0.5),
    }
    monkeypatch.setattr(rapl, "POWERCAP_DIRECTORY", create_sysfs(directory / "powercap", files))
    return "cpu"


def install_container_rapl(monkeypatch, directory, supply):
    """The host's /sys/class/powercap/intel-rapl, in which subzones are nested, is mounted."""
    files = {}
    for path, name, fraction in (
        ("intel-rapl:0", "package-0", 0.8),
        ("intel-rapl:0/intel-rapl:0:0", "core", 0.5),
        ("intel-rapl:0/intel-rapl:0:1", "dram", 0.2),
    ):
        files |= {f"{path}/name": name, f"{path}/max_energy_range_uj": 2**50}
        files[f"{path}/energy_uj"] = lambda fraction=fraction: int(
            fraction * supply.read_joules() * 1e6
        )
    monkeypatch.setattr(rapl, "MOUNTED_DIRECTORY", create_sysfs(directory / "mounted", files))
    return "cpu"


def _install_jetson_rails(monkeypatch, directory, supply, fractions, other_files=None):
    def read_milliamps(fraction):
        return round(fraction * supply.read_watts() * 200)

    files = other_files or {}
    for index, (rail, fraction) in enumerate(fractions.items()):
        chip, channel = f"ina3221/1-004{index // 2}/hwmon/hwmon{index // 2}", index % 2 + 1
        files[f"{chip}/in{channel}_label"] = rail
        files[f"{chip}/in{channel}_input"] = 5000
        files[f"{chip}/curr{channel}_input"] = partial(read_milliamps, fraction)
    monkeypatch.setattr(jetson, "DRIVER_DIRECTORY", create_sysfs(directory / "drivers", files))


def install_orin_nano(monkeypatch, directory, supply):
    fractions = {"VDD_IN": 1, "VDD_CPU_GPU_CV": 0.5, "VDD_SOC": 0.3}
    _install_jetson_rails(monkeypatch, directory, supply, fractions)
    return "cpu"


def install_agx_orin(monkeypatch, directory, supply):
    fractions = {"VDD_GPU_SOC": 0.5, "VDD_CPU_CV": 0.2, "VIN_SYS_5V0": 0.3, "VDDQ_VDD2_1V8AO": 0.1}
    _install_jetson_rails(monkeypatch, directory, supply, fractions)
    return "cuda:0"


XAVIER_RAILS = {"GPU": 0.3, "CPU": 0.2, "SOC": 0.15, "CV": 0.05, "VDDRQ": 0.1, "SYS5V": 0.2}


def install_agx_xavier(monkeypatch, directory, supply):
    _install_jetson_rails(monkeypatch, directory, supply, XAVIER_RAILS)
    return "cpu"


def install_thor(monkeypatch, directory, supply):
    fractions = {"VDD_GPU": 0.4, "VDD_CPU_SOC_MSS": 0.3, "VIN_SYS_5V0": 0.1}
    total = {"ina238/2-0044/hwmon/hwmon5/power1_input": lambda: round(supply.read_watts() * 1e6)}
    _install_jetson_rails(monkeypatch, directory, supply, fractions, total)
    return "cuda:0"


def install_jetpack_4_nano(monkeypatch, directory, supply):
    files, device = {}, "ina3221x/6-0040/iio:device0"
    for index, (rail, fraction) in enumerate(
        {"POM_5V_IN": 1, "POM_5V_GPU": 0.4, "POM_5V_CPU": 0.3}.items()
    ):
        files[f"{device}/rail_name_{index}"] = rail
        files[f"{device}/in_power{index}_input"] = lambda fraction=fraction: round(
            fraction * supply.read_watts() * 1e3
        )
    _install_jetson_rails(monkeypatch, directory, supply, {}, files)
    return "cpu"


def install_raspberry_pi(monkeypatch, directory, supply):
    def run_vcgencmd(command, **_):
        pmic_watts = max(supply.read_watts() - 0.5879, 0) / 1.1451
        assert command == ["vcgencmd", "pmic_read_adc"]
        return (
            f"   3V3_SYS_A current(1)={pmic_watts / 4 / 3.3:.8f}A\n"
            f"  VDD_CORE_A current(7)={pmic_watts * 3 / 4 / 0.8:.8f}A\n"
            "  VDD_CORE_V volt(15)=0.80000000V\n   3V3_SYS_V volt(9)=3.30000000V\n"
            "     EXT5V_V volt(24)=5.10000000V\n      BATT_V volt(25)=0.00000000V\n"
        )

    (directory / "model").write_text("Raspberry Pi 5 Model B Rev 1.0\0")
    monkeypatch.setattr(machine, "BOARD_MODEL_PATH", directory / "model")
    monkeypatch.setattr("subprocess.check_output", run_vcgencmd)
    return "cpu"


def create_fake_gpu(supply, name="Fake H100", uuid="GPU-aaaa", **overrides):
    """Return a GPU as its NVML query functions by name. A missing query is unsupported."""
    queries = {
        "Name": lambda: name,
        "UUID": lambda: uuid,
        "TotalEnergyConsumption": lambda: int(supply.read_joules(UPDATE_PERIOD_S) * 1e3),
        "PowerUsage": lambda: int(supply.read_watts() * 1e3),
        "UtilizationRates": lambda: SimpleNamespace(gpu=0),
        "CudaComputeCapability": lambda: (9, 0),
    }
    return queries | overrides


def install_nvidia_driver(monkeypatch, *boards, cuda_version=13000):
    class FakeNvml:
        def __getattr__(self, name):
            original = getattr(pynvml, name)  # raises for a name that pynvml does not have
            if not name.startswith("nvmlDeviceGet"):
                return original

            def query(board):
                if implementation := board.get(name.removeprefix("nvmlDeviceGet")):
                    return implementation()
                raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)

            return query

    library = FakeNvml()
    library.nvmlInit = lambda: None
    library.nvmlSystemGetCudaDriverVersion = lambda: cuda_version
    library.nvmlDeviceGetCount = boards.__len__
    library.nvmlDeviceGetHandleByIndex = boards.__getitem__
    monkeypatch.setattr(nvml, "nvml", library)


def install_cuda_gpus(
    monkeypatch, *capabilities, architectures=("sm_75", "sm_80", "sm_86", "sm_90")
):
    """Install 24 GB GPUs that NVML and torch detect, and a torch build for `architectures`."""
    import torch

    def get_properties(device):
        major, minor = capabilities[torch.device(device).index]
        return SimpleNamespace(name="Fake GPU", major=major, minor=minor, total_memory=24e9)

    boards = [
        create_fake_gpu(
            FakePowerSupply(),
            "Fake GPU",
            f"GPU-{index}",
            CudaComputeCapability=lambda value=value: value,
        )
        for index, value in enumerate(capabilities)
    ]
    install_nvidia_driver(monkeypatch, *boards)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: len(capabilities))
    monkeypatch.setattr(torch.cuda, "get_device_properties", get_properties)
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: list(architectures))


def install_volta_gpu(monkeypatch, directory, supply):
    install_nvidia_driver(
        monkeypatch,
        create_fake_gpu(FakePowerSupply(), "Other", "GPU-bbbb", TotalEnergyConsumption=int),
        create_fake_gpu(supply),
    )
    return "GPU-aaaa"


def install_pascal_gpu(monkeypatch, directory, supply):
    install_nvidia_driver(monkeypatch, create_fake_gpu(supply, TotalEnergyConsumption=None))
    return "cuda:0"


def install_apple_silicon(monkeypatch, directory, supply, cpu_period_s=None):
    def get_energy():
        mj = supply.read_joules() * 1e3
        return SimpleNamespace(
            cpu_total_mj=supply.read_joules(cpu_period_s) * 1e3 / 2,
            performance_cores_mj=[mj / 4],
            gpu_mj=mj / 4,
            dram_mj=mj / 4,
            gpu_sram_mj=None,
            ane_mj=0,
        )

    chip = SimpleNamespace(get_total_energy_consumption=get_energy)
    monkeypatch.setattr(platform, "system", lambda: "Darwin")
    monkeypatch.setattr(platform, "machine", lambda: "arm64")
    monkeypatch.setitem(sys.modules, "zeus.device.soc", SimpleNamespace(get_soc=lambda: chip))
    return "mps"


def install_instinct_gpu(monkeypatch, directory, supply, counts_energy=True, averages=True):
    class NotSupportedError(Exception):
        pass

    def read_milliwatts(is_supported, index):
        if not is_supported:
            raise NotSupportedError
        return int(supply.read_watts() * 1e3)

    gpus = SimpleNamespace(
        get_name=lambda index: "Fake MI300",
        supports_get_total_energy_consumption=lambda index: counts_energy,
        get_total_energy_consumption=lambda index: int(supply.read_joules() * 1e3),
        get_average_power_usage=partial(read_milliwatts, averages),
        get_instant_power_usage=partial(read_milliwatts, not averages),
    )
    monkeypatch.setattr(zeus, "ROCM_DEVICE_PATH", Path(directory))
    monkeypatch.setitem(sys.modules, "zeus.device.gpu", SimpleNamespace(AMDGPUs=lambda: gpus))
    errors = SimpleNamespace(ZeusGPUNotSupportedError=NotSupportedError)
    monkeypatch.setitem(sys.modules, "zeus.device.gpu.common", errors)
    return "cuda:0"


def install_radeon_gpu(monkeypatch, directory, supply):
    return install_instinct_gpu(monkeypatch, directory, supply, counts_energy=False)


def install_instant_power_gpu(monkeypatch, directory, supply):
    return install_instinct_gpu(monkeypatch, directory, supply, False, averages=False)


@contextmanager
def run_power_logger(path, supply, format_time="{:.3f}".format):
    """Simulate a logger that appends a row every 20 ms, and catches up after a delay."""
    stopped = threading.Event()

    def write_rows():
        start, row_count = time.monotonic(), 0
        while not stopped.wait(0.005):
            while row_count * 0.02 < time.monotonic() - start and not supply.is_broken:
                file.write(
                    f"{format_time(row_count * 0.02)},5.1,{supply._watts}{os.linesep}".encode()
                )
                row_count += 1

    with path.open("wb", buffering=0) as file:
        file.write(b"time,volts,watts\n")
        thread = threading.Thread(target=write_rows)
        thread.start()
        try:
            yield str(path)
        finally:
            stopped.set()
            thread.join()

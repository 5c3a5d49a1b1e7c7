import subprocess
import sys
import time
from types import SimpleNamespace

import pytest

from lpsearch.blocks import InputError
from lpsearch.pipelines.energy import Model, TargetSettings, open_target, protocol
from lpsearch.pipelines.energy.device import benchmark_runner
from lpsearch.pipelines.energy.device.meters.base import SteppedMeter
from lpsearch.pipelines.runtimes import onnx_runtime
from lpsearch.pipelines.runtimes.session import create_sample_inputs

from ...support import fake_meters


def measure_models(*models, **settings):
    with open_target(TargetSettings(**settings)) as target:
        return target.info, target.measure(models)


def test_estimate_grows_with_work_and_reports_its_source(write_matmul_model):
    info, (small, large) = measure_models(
        Model(write_matmul_model(16)), Model(write_matmul_model(384))
    )
    assert (info.name, info.provider, info.threads) == ("cpu", "cpu", 1)
    assert info.energy_source == "estimate"
    assert 0 < small.energy_mj < large.energy_mj
    low, high = large.energy_interval_mj
    assert low <= large.energy_mj <= high
    assert large.energy_above_idle_mj < large.energy_mj


def test_power_log_replaces_the_meter(write_matmul_model, tmp_path, supply):
    with fake_meters.run_power_logger(tmp_path / "log.csv", supply) as log:
        info, (reading,) = measure_models(Model(write_matmul_model(64)), power_log=log)
    assert info.energy_source == "power-log"
    assert info.device.endswith(", watts")
    assert (reading.power_w, reading.idle_w) == (fake_meters.WATTS, fake_meters.WATTS)


def test_open_target_rejects_log_of_zero_watts(tmp_path, supply):
    supply.set_watts(0)
    with (
        fake_meters.run_power_logger(tmp_path / "log.csv", supply) as log,
        pytest.raises(InputError, match="0 W"),
    ):
        measure_models(power_log=log)


@pytest.mark.parametrize("utilization_percent", [0, 90])
def test_gpu_is_measured_through_cuda_graph(
    monkeypatch, supply, write_matmul_model, utilization_percent
):
    board = fake_meters.create_fake_gpu(
        supply, UtilizationRates=lambda: SimpleNamespace(gpu=utilization_percent)
    )
    fake_meters.install_nvidia_driver(monkeypatch, board)
    monkeypatch.setattr(protocol, "GPU_IDLE_SETTLE_S", 0)
    monkeypatch.setattr(protocol, "MAX_SLOWDOWN", float("inf"))
    monkeypatch.setattr(SteppedMeter, "window_s", 0.01)
    monkeypatch.setattr(SteppedMeter, "settle_s", 0)
    monkeypatch.setattr(protocol, "QUICK", protocol.Effort(3, 0, 1))
    model = Model(
        write_matmul_model(4), build_cuda_graph=lambda: lambda count: time.sleep(count * 1e-3)
    )
    info, (reading,) = measure_models(model, target="cuda:0")
    assert (info.name, info.device, info.provider) == ("cuda", "Fake H100", "cuda-graph")
    assert info.energy_source == "nvml"
    assert reading.energy_mj > 0
    assert reading.disturbed == bool(utilization_percent)
    with pytest.raises(InputError, match="--provider"):
        measure_models(Model(write_matmul_model(4)), target="cuda")


def test_gpu_without_meter_is_an_error():
    with pytest.raises(InputError, match="cuda:0 has no meter"):
        measure_models(target="cuda")


def test_background_cpu_load_disturbs_window(monkeypatch):
    runner = benchmark_runner.BenchmarkRunner("cpu", "cpu", 1, "none")
    for background_s, disturbed in [(0, False), (1000, True)]:
        monkeypatch.setattr(
            benchmark_runner, "read_system_cpu_seconds", iter([5, 5 + background_s]).__next__
        )
        assert runner.measure_idle(0, 0.01)["disturbed"] == disturbed


@pytest.mark.skipif("cuda" in onnx_runtime.list_providers(), reason="needs a CPU-only runtime")
@pytest.mark.filterwarnings("ignore:Specified provider")
def test_provider_fallback_to_cpu_is_an_error(monkeypatch, supply):
    fake_meters.install_nvidia_driver(monkeypatch, fake_meters.create_fake_gpu(supply))
    with pytest.raises(InputError, match="no tensorrt provider"):
        measure_models(target="cuda", provider="tensorrt")
    # Simulate onnxruntime-gpu without CUDA libraries: the provider is listed, but fails to load.
    runtime = onnx_runtime.onnxruntime
    monkeypatch.setattr(runtime, "get_available_providers", lambda: ["CUDAExecutionProvider"])
    monkeypatch.delattr(runtime, "preload_dlls", raising=False)
    with pytest.raises(InputError, match=r"(?i)fell back|fallback to CPU"):
        measure_models(target="cuda", provider="cuda")


def test_open_target_rejects_runtime_without_opset(monkeypatch):
    monkeypatch.setattr("lpsearch.pipelines.energy.target.OPSET", 999)
    with pytest.raises(InputError, match="test model of opset 999"):
        measure_models()


def test_sample_inputs_match_declared_shapes_and_types(write_model):
    path = write_model(
        "(uint8[1,8,6,3] images, int64[n,2] size, float16[2] h) => (uint8[1,8,6,3] out)",
        "out = Identity(images)",
    )
    inputs = create_sample_inputs(onnx_runtime.open_session(str(path), "cpu", 0, 1))
    assert {name: (str(array.dtype), array.shape) for name, array in inputs.items()} == {
        "images": ("uint8", (1, 8, 6, 3)),
        "size": ("int64", (1, 2)),
        "h": ("float16", (2,)),
    }


def test_unsupported_model_error_names_the_file(write_model, tmp_path):
    dynamic_model = write_model("(float[1,3,h,w] x) => (float[1,3,h,w] y)", "y = Relu(x)")
    with pytest.raises(InputError, match=r"model 0\.onnx.*dynamic shape"):
        measure_models(Model(dynamic_model))
    (tmp_path / "notes.onnx").write_text("not a model")
    with pytest.raises(InputError, match=r"Cannot run .*notes\.onnx"):
        measure_models(Model(tmp_path / "notes.onnx"))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"target": "gpu"}, "Unknown --target"),
        ({"target": "ssh://-oProxyCommand=x"}, "Unknown --target"),
        ({"target": "ssh://pi:secret@host"}, "^--target takes no password"),
        ({"provider": "coreml"}, "Unknown --provider"),
        ({"provider": "cuda"}, "needs --target cuda"),
        ({"threads": 0}, "1 or more"),
        ({"power_column": "watts"}, "needs --power-log"),
    ],
)
def test_invalid_settings_are_rejected(settings, message):
    with pytest.raises(InputError, match=message):
        TargetSettings(**settings)


def test_thread_count_above_cpu_count_is_rejected():
    with pytest.raises(InputError, match="--threads 10000 exceeds"):
        measure_models(threads=10_000)


def test_training_uses_power_log_only_on_the_target_device():
    assert TargetSettings("cuda", power_log="a").get_training_power_log("cuda:0") == ("a", None)
    for target, device in [("cpu", "cuda:0"), ("cuda:1", "cuda:0"), ("ssh://pi@host", "cpu")]:
        assert TargetSettings(target, power_log="a").get_training_power_log(device) == (None, None)


def test_public_names_import_no_heavy_dependencies():
    check = (
        "import sys; from lpsearch.pipelines.energy import *; "
        "assert not {'torch', 'onnxruntime', 'onnx', 'numpy'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", check], check=True)

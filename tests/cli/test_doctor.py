import json
import re

import pytest
import torch
from click.testing import CliRunner

from lpsearch.cli.main import main
from lpsearch.pipelines.models import complexity

from ..support import fake_meters


@pytest.fixture(autouse=True)
def machine_without_meters(monkeypatch, tmp_path):
    fake_meters.hide_real_meters(monkeypatch, tmp_path)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)


def run_doctor(*flags):
    return CliRunner().invoke(main, ["doctor", *flags])


def test_json_reports_energy_source(monkeypatch, tmp_path):
    fake_meters.install_dual_socket_rapl(monkeypatch, tmp_path, fake_meters.FakePowerSupply())
    report = json.loads(run_doctor("--json").stdout)
    assert report["training"][0]["energy_source"] == report["target"]["energy_source"] == "rapl"


def test_advises_on_unreadable_meter_and_unusable_gpu(monkeypatch, tmp_path):
    fake_meters.install_dual_socket_rapl(
        monkeypatch,
        tmp_path,
        fake_meters.FakePowerSupply(),
        read=fake_meters.raise_permission_error,
    )
    fake_meters.install_nvidia_driver(
        monkeypatch, fake_meters.create_fake_gpu(fake_meters.FakePowerSupply())
    )
    result = run_doctor("--device", "cpu")
    assert result.exit_code == 0
    assert "estimated from CPU time" in result.stdout
    assert result.stdout.count("sudo chown $USER") == 1
    assert re.search(
        r"\(Fake H100\): not usable\n.*cannot use it. Run\n.* pip install", result.stdout
    )


def test_unusable_target_exits_with_input_error():
    result = run_doctor("--target", "cuda")
    assert result.exit_code == 2
    assert "Train on cpu" in result.stdout
    assert "cuda:0 has no meter" in result.stderr


def test_self_test_passes_every_step():
    result = run_doctor("--json")
    assert result.exit_code == 0
    steps = ["build", "train", "count", "export", "run", "sample", "start worker"]
    expected = {"passed": steps, "failure": None}
    assert json.loads(result.stdout)["self_test"] == expected


@pytest.mark.parametrize(
    ("broken_function", "step"),
    [
        ("torch.nn.Conv2d.reset_parameters", "build"),
        ("torch.Tensor.backward", "train"),
        ("pycocotools.mask.iou", "train"),
        ("fvcore.nn.jit_analysis._get_trace_graph", "count"),
        ("torch.onnx.export", "export"),
        ("lpsearch.pipelines.profiling.profiler.measure_artifacts", "run"),
        ("optuna.create_study", "sample"),
        ("optuna.study.Study.ask", "sample"),
        ("lpsearch.search.executors.local.LocalExecutor.enqueue", "start worker"),
    ],
)
@pytest.mark.slow
def test_broken_dependency_fails_its_step_with_a_traceback(monkeypatch, broken_function, step):
    def raise_error(*arguments, **options):
        raise AttributeError("removed in this release")

    complexity._import_fvcore_nn()
    monkeypatch.setattr(broken_function, raise_error)
    result = run_doctor()
    assert result.exit_code == 2
    assert "Train on cpu" in result.stdout
    assert "in raise_error" in result.stderr
    assert f"step '{step}'. AttributeError: removed in this release" in result.stderr


def test_gpu_without_kernels_fails_with_install_command(monkeypatch):
    fake_meters.install_cuda_gpus(monkeypatch, (6, 1))
    result = run_doctor()
    assert result.exit_code == 2
    assert re.search(r"Train on cuda:0: not usable\n.*no kernels", result.stdout)
    assert "cu126" in result.stderr
    assert "Traceback" not in result.stderr

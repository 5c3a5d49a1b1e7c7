import ast
from pathlib import Path

import numpy as np
import onnx
import pytest

from lpsearch.blocks import InputError
from lpsearch.pipelines import Runtime, runtimes
from lpsearch.pipelines.energy import Model, TargetSettings, device, open_target, ssh_client
from lpsearch.pipelines.energy import target as target_module
from lpsearch.pipelines.export.script import assemble_script


@pytest.fixture(autouse=True)
def forced_estimate(hidden_real_meters, monkeypatch):
    monkeypatch.setenv("LPSEARCH_METER", "estimate")


def test_minimal_device_measures_and_removes_uploaded_files(sshd, write_matmul_model, tmp_path):
    split = onnx.load(write_matmul_model(384))  # with external weights, as torch exports by default
    split.graph.initializer.append(onnx.numpy_helper.from_array(np.ones((384, 384), "f4"), "w"))
    split.graph.node[0].input[1] = "w"
    onnx.save(split, tmp_path / "split.onnx", save_as_external_data=True)

    with open_target(TargetSettings(sshd.create_target("numpy", "onnxruntime"))) as target:
        small, large = target.measure(
            [Model(write_matmul_model(16)), Model(tmp_path / "split.onnx")]
        )
        directory = Path(target._runner._upload_files({"empty": b""})).parents[1]
        assert directory.is_dir()
    assert not target.is_local
    assert (target.info.provider, target.info.energy_source) == ("cpu", "estimate")
    assert 0 < small.energy_mj < large.energy_mj
    assert not directory.exists()


def test_lost_connection_is_retried_up_to_the_limit(sshd, write_matmul_model, monkeypatch):
    measure_workload, drops = ssh_client.RemoteBenchmarkRunner.measure_workload, iter([False, True])

    def drop_and_measure(*arguments):
        if next(drops, False):
            sshd.drop_connections()
        return measure_workload(*arguments)

    monkeypatch.setattr(ssh_client.RemoteBenchmarkRunner, "measure_workload", drop_and_measure)
    monkeypatch.setattr(target_module, "RETRY_DELAYS_S", [0])
    with open_target(TargetSettings(sshd.target)) as target:
        (reading,) = target.measure([Model(write_matmul_model(16))])
        assert reading.energy_mj > 0
        assert next(drops, None) is None

        drops = iter([True, True])
        with pytest.raises(InputError, match="Cannot reach"):
            target.measure([Model(write_matmul_model(16))])


def test_open_target_reports_remote_setup_errors(sshd, tmp_path):
    for settings, message in [
        (TargetSettings(sshd.create_target("numpy")), "cannot import ONNX Runtime"),
        (TargetSettings(f"{sshd.address}/~/$(touch {tmp_path}/ran)"), "status 127"),
        (TargetSettings(f"ssh://unknown@{sshd.address.partition('@')[2]}"), "Permission denied"),
    ]:
        with pytest.raises(InputError, match=message), open_target(settings):
            pass
    assert not (tmp_path / "ran").exists()


def test_target_url_maps_to_ssh_arguments(sshd):
    assert ssh_client.build_ssh_command("ssh://pi@[fe80::1]:2222/~/venv/bin/python")[-7:] == [
        *("-l", "pi", "-p", "2222", "--", "fe80::1"),
        './venv/bin/python -c "exec(input())"',
    ]
    assert ssh_client.build_ssh_command("ssh://alias")[-3:] == [
        "--",
        "alias",
        'python3 -c "exec(input())"',
    ]


def test_device_source_parses_as_python_3_8():
    for file in [
        *Path(device.__file__).parent.rglob("*.py"),
        *Path(runtimes.__file__).parent.glob("*.py"),
    ]:
        assert ast.parse(file.read_bytes(), feature_version=(3, 8)).body
    for runtime in Runtime:
        assert ast.parse(assemble_script(runtime), feature_version=(3, 8)).body

import shlex
import sys

import pytest
from packaging.requirements import Requirement

from lpsearch.blocks import InputError
from lpsearch.pipelines.models.device import select_device
from lpsearch.pipelines.models.gpu_support import format_upgrade_advice, is_compatible
from lpsearch.search import Settings, train_model
from lpsearch.search.executors import open_executor

from ...support import fake_meters


@pytest.mark.parametrize(
    ("architecture", "capability", "expected"),
    [
        ("sm_75", (7, 5), True),
        ("sm_75", (7, 0), False),
        ("sm_75", (8, 0), False),
        ("sm_86", (8, 9), True),
        ("sm_100", (10, 3), True),
        ("sm_100", (12, 0), False),
        ("sm_90a", (9, 0), True),
        ("sm_100a", (10, 3), False),
        ("compute_100f", (10, 3), True),
        ("compute_100f", (12, 0), False),
        ("compute_90", (12, 0), True),
        ("compute_90", (8, 9), False),
    ],
)
def test_architecture_compatibility(architecture, capability, expected):
    assert is_compatible(architecture, capability) is expected


@pytest.mark.parametrize("device", [None, "cuda", "cuda:0"])
def test_gpu_without_kernels_is_rejected_with_install_command(monkeypatch, device):
    fake_meters.install_cuda_gpus(monkeypatch, (6, 1))
    with pytest.raises(InputError, match=r"(?s)no kernels for cuda:0.*sm_61.*cu126.*--device cpu"):
        select_device(device)
    assert select_device("cpu") == "cpu"


def test_gpu_newer_than_the_build_gets_the_current_build(monkeypatch):
    fake_meters.install_cuda_gpus(monkeypatch, (12, 0), architectures=["sm_50", "sm_90"])
    with pytest.raises(InputError, match="whl/cu132"):
        select_device(None)


@pytest.mark.parametrize(
    ("driver_version", "capability", "build", "needs_new_driver"),
    [
        (13010, (9, 0), "cu132", False),
        (12040, (9, 0), "cu126", False),
        (13000, (6, 1), "cu126", False),
        (12080, (12, 0), "cu132", True),
    ],
)
def test_upgrade_advice_matches_driver_and_gpu(
    monkeypatch, driver_version, capability, build, needs_new_driver
):
    gpu = fake_meters.create_fake_gpu(
        fake_meters.FakePowerSupply(), CudaComputeCapability=lambda: capability
    )
    fake_meters.install_nvidia_driver(monkeypatch, gpu, cuda_version=driver_version)
    advice = format_upgrade_advice()
    assert advice.endswith(build)
    assert ("Update the NVIDIA driver" in advice) is needs_new_driver


def test_gpu_older_than_every_build_gets_no_install_command(monkeypatch):
    fake_meters.install_cuda_gpus(monkeypatch, (3, 7))
    with pytest.raises(InputError, match="No supported torch build") as raised:
        select_device(None)
    assert "pip" not in str(raised.value)


def test_executor_checks_each_selected_gpu(monkeypatch):
    fake_meters.install_cuda_gpus(monkeypatch, (8, 9), (6, 1))
    with pytest.raises(InputError, match=r"(?s)no kernels for cuda:1.*cu126"):
        open_executor(None, None, 1, [])
    with open_executor("cuda:0", None, 1, []) as executor:
        assert executor.device == "cuda:0"


def test_train_rejects_gpu_before_writing_output(monkeypatch, tmp_path):
    fake_meters.install_cuda_gpus(monkeypatch, (7, 0))
    with pytest.raises(InputError, match="no kernels"):
        train_model("plain", tmp_path / "model", Settings())
    assert not (tmp_path / "model").exists()


@pytest.mark.skipif(sys.platform == "win32", reason="parses POSIX shell quoting")
def test_install_command_targets_this_interpreter_and_supported_versions():
    python, _, pip, _, torch_requirement, *_ = shlex.split(
        format_upgrade_advice((9, 0)).splitlines()[-1]
    )
    assert (python, pip) == (sys.executable, "pip")
    versions = Requirement(torch_requirement).specifier
    assert "2.14.0+cu126" in versions
    assert "3.0" not in versions

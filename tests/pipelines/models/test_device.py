import pytest
import torch

from lpsearch.blocks import InputError
from lpsearch.pipelines.models import device


def test_unusable_nvidia_gpu_raises_with_install_command(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(device, "list_nvidia_gpus", lambda: ["GeForce RTX 3060"])
    with pytest.raises(InputError, match=r"(?s)RTX 3060.*pip install.*--device cpu"):
        device.select_device(None)
    assert device.select_device("cpu") == "cpu"


def test_unavailable_device_is_rejected():
    with pytest.raises(InputError, match=r"--device cuda:99.*It can use: cpu"):
        device.select_device("cuda:99")

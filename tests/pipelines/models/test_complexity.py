import subprocess
import sys

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from lpsearch.blocks import PRESETS, Detector
from lpsearch.pipelines.data.input_shape import InputShape
from lpsearch.pipelines.models.complexity import count_complexity


@pytest.mark.parametrize("preset", PRESETS)
def test_counts_equal_torch_flop_counter(preset):
    detector = Detector(PRESETS[preset].architecture, 4).eval()
    with torch.no_grad(), FlopCounterMode(display=False) as counter:
        detector(torch.zeros(1, 128, 192, 3))
    params, gflops = count_complexity(detector, InputShape(192, 128, 192))
    assert params == sum(parameter.numel() for parameter in detector.parameters())
    assert round(gflops * 1e9) == counter.get_total_flops() > 0


@pytest.mark.slow
def test_first_count_leaves_torch_jit_unchanged():
    program = """
import torch
from lpsearch.blocks import PRESETS, Detector
from lpsearch.pipelines.models.complexity import count_complexity
from lpsearch.pipelines.data.input_shape import InputShape

before = getattr(torch.jit, "script", None)
count_complexity(Detector(PRESETS["plain"].architecture, 1), InputShape(64, 64, 64))
print(getattr(torch.jit, "script", None) is before)
"""
    assert subprocess.check_output([sys.executable, "-P", "-c", program], text=True) == "True\n"

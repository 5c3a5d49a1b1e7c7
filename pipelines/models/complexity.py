"""Parameter and FLOP counts, computed with fvcore."""

import functools
import importlib
import warnings
from types import ModuleType
from unittest import mock

import torch

from ...blocks.detector import Detector
from ..data.input_shape import InputShape

# Export fuses batch norm into the convolutions, and published counts omit resizing and pooling.
COUNTED_OPERATORS = ("conv", "linear", "matmul", "bmm", "addmm", "einsum")


def count_complexity(detector: Detector, shape: InputShape) -> tuple[int, float]:
    """Count the parameters and operations of `detector`, and put it in evaluation mode.

    Returns:
        The parameter count before batch norm fusion, and the GFLOPs for one image of `shape`.
        A multiply-add counts as two FLOPs.
    """
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        fvcore_nn = _import_fvcore_nn()
        example = torch.zeros(1, shape.height, shape.width, 3)
        analysis = fvcore_nn.FlopCountAnalysis(detector.eval(), example)
        analysis.unsupported_ops_warnings(False).uncalled_modules_warnings(False)
        by_operator = analysis.by_operator()
    gflops = 2e-9 * sum(by_operator[name] for name in COUNTED_OPERATORS)
    return fvcore_nn.parameter_count(detector)[""], gflops


@functools.cache
def _import_fvcore_nn() -> ModuleType:
    """Import `fvcore.nn` with an identity function as `torch.jit.script`.

    The import passes fvcore's focal losses to `torch.jit.script`, which torch 2.16 removed.
    lpsearch does not use those losses, and `torch.jit` is restored after the import.
    """
    with mock.patch.object(torch.jit, "script", lambda function: function, create=True):
        return importlib.import_module("fvcore.nn")

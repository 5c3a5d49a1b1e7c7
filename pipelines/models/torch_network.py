"""An adapter from a torch detector to `Network`, the NumPy interface that ONNX models also use."""

import numpy as np
import torch
from numpy.typing import NDArray

from ...blocks.detector import Detector
from ..evaluation.evaluator import Network
from .device import ComputeDevice


def wrap_torch_network(detector: Detector, compute: ComputeDevice) -> Network:
    """Wrap `detector`, which is on the device `compute`, as a function of NumPy arrays.

    The function puts it in evaluation mode and runs it in fp32, as an exported model runs.
    """

    @torch.no_grad()
    def run_network(images: NDArray[np.uint8]) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
        batch = compute.to_memory_format(torch.from_numpy(images).to(compute.device))
        boxes, scores = detector.eval()(batch)
        return boxes.cpu().numpy(), scores.cpu().numpy()

    return run_network

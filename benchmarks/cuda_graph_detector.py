"""The exported detector with its network as a CUDA graph, for a GPU without onnxruntime-gpu."""

import itertools
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch

from lpsearch.pipelines.energy.device.benchmark_runner import Workload
from lpsearch.pipelines.export.onnx_model import open_model_file, resolve_onnx_path
from lpsearch.pipelines.models.cuda_graph import WARM_UP_CALLS
from lpsearch.pipelines.models.device import ComputeDevice
from lpsearch.pipelines.models.serialization import load_model
from lpsearch.pipelines.profiling.profiler import fold_batch_norms
from lpsearch.pipelines.runtimes.detector import OnnxDetector


class CudaGraphSession:
    """An `InferenceSession` for the trained `directory`, including host-device transfers."""

    @torch.no_grad()
    def __init__(self, directory: Path) -> None:
        self.get_modelmeta = open_model_file(resolve_onnx_path(directory))[0].get_modelmeta
        detector, record = load_model(directory)
        fold_batch_norms(detector.eval())
        compute, shape = ComputeDevice("cuda:0"), (1, record.shape.height, record.shape.width, 3)
        compute.move_module(detector)
        images = torch.zeros(shape, dtype=torch.uint8, device=compute.device)
        self._detector, self._input = detector, compute.to_memory_format(images)
        for _ in range(WARM_UP_CALLS):
            detector(self._input)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            self._outputs = detector(self._input)
        self._graph = graph

    def run(self, _: list[str], inputs: dict[str, np.ndarray]) -> list[np.ndarray]:
        self._input.copy_(torch.from_numpy(inputs["images"]))
        self._graph.replay()
        return [output.cpu().numpy() for output in self._outputs]


def build_end_to_end_workload(directory: Path, images: Sequence[Path]) -> Workload:
    """Return a workload that cycles through `images`, from file to boxes."""
    detector, paths = OnnxDetector(CudaGraphSession(directory)), itertools.cycle(images)

    def detect_files(count: int) -> None:
        for path in itertools.islice(paths, count):
            detector.detect_file(path)

    return detect_files

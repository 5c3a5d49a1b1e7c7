"""The OpenVINO backend, on the CPU. It runs the same graph as ONNX Runtime."""

from __future__ import annotations

import sys
import threading
from typing import Any

# Importing OpenVINO sends a usage event, unless its telemetry package cannot be imported.
sys.modules.setdefault("openvino_telemetry", None)  # pyright: ignore[reportArgumentType]

import openvino

from .adapters import FunctionSession, read_properties

MODEL_FILE = "model.xml"
VERSION: str = openvino.__version__.partition("-")[0]


def compile_model(path: str, threads: int) -> openvino.CompiledModel:
    """Compile the IR or ONNX file `path` for the lowest latency on `threads` CPU threads."""
    config = {
        "INFERENCE_NUM_THREADS": threads,
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_PRECISION_HINT": "f32",  # the default is bf16 or fp16 where the CPU has it
        "ENABLE_CPU_PINNING": False,
    }
    return openvino.Core().compile_model(path, "CPU", config)


def open_session(path: str, provider: str, gpu_index: int, threads: int) -> FunctionSession:
    """Load the IR file `path` on `threads` threads. The other arguments are unused."""
    model, local = compile_model(path, threads), threading.local()

    def run_network(images: Any) -> list[Any]:
        if not hasattr(local, "request"):  # a request is not thread-safe
            local.request = model.create_infer_request()
        local.request.get_input_tensor().data[:] = images
        local.request.infer(share_outputs=True)
        return [local.request.get_tensor(name).data.copy() for name in ("boxes", "scores")]

    return FunctionSession(run_network, read_properties(path))

"""The LiteRT backend, on the CPU. Its graph ends at the head's convolutions."""

from __future__ import annotations

import threading
from pathlib import Path
from typing import Any

import numpy as np
from ai_edge_litert import __version__
from ai_edge_litert.interpreter import Interpreter

from .adapters import FunctionSession, open_raw_session, read_properties

MODEL_FILE = "model.tflite"
VERSION: str = __version__


def open_session(path: str, provider: str, gpu_index: int, threads: int) -> FunctionSession:
    """Load the FlatBuffer `path` on `threads` threads. The other arguments are unused."""
    content, local = Path(path).read_bytes(), threading.local()

    def create_interpreter() -> Any:  # one for each thread, as it is not thread-safe
        local.interpreter = Interpreter(model_content=content, num_threads=threads)
        local.interpreter.allocate_tensors()
        return local.interpreter

    (image_spec,) = create_interpreter().get_input_details()
    output_specs = local.interpreter.get_output_details()

    def run_network(images: Any) -> list[Any]:
        interpreter = getattr(local, "interpreter", None) or create_interpreter()
        interpreter.set_tensor(image_spec["index"], images.astype(image_spec["dtype"], copy=False))
        interpreter.invoke()
        maps = []
        for spec in output_specs:
            level, (scale, zero_point) = interpreter.get_tensor(spec["index"]), spec["quantization"]
            level = (level.astype(np.float32) - zero_point) * scale if scale else level
            maps.append(level[0].transpose(2, 0, 1))
        return maps

    return open_raw_session(run_network, read_properties(path))

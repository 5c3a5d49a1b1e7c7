"""The NCNN backend, on the CPU. Its graph ends at the head's convolutions."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import ncnn as _ncnn

from .adapters import FunctionSession, convert_to_planar, open_raw_session, read_properties

ncnn: Any = _ncnn

MODEL_FILE = "model.param"
INPUT_NAME = "in0"
VERSION: str = ncnn.__version__


def load_network(path: str, threads: int) -> Any:
    """Return the `ncnn.Net` of the param file `path`, which runs on `threads` threads."""
    net = ncnn.Net()
    net.opt.num_threads, net.opt.use_vulkan_compute = threads, False
    net.opt.openmp_blocktime = 0  # spin-waiting threads would use energy between inferences
    # The defaults use 16-bit floats where the CPU has them, which is not the model that was scored.
    net.opt.use_fp16_packed = net.opt.use_fp16_storage = net.opt.use_fp16_arithmetic = False
    net.opt.use_bf16_storage = False
    if net.load_param(path) or net.load_model(str(Path(path).with_suffix(".bin"))):
        raise ValueError(f"NCNN cannot load {path}")
    return net


def open_session(path: str, provider: str, gpu_index: int, threads: int) -> FunctionSession:
    """Load the param file `path` on `threads` threads. The other arguments are unused."""
    net = load_network(path, threads)
    output_names = sorted(net.output_names())

    def run_network(images: Any) -> list[Any]:
        planes = convert_to_planar(images)[0]  # the Mat only borrows this memory
        with net.create_extractor() as extractor:
            extractor.input(INPUT_NAME, ncnn.Mat(planes).clone())
            statuses, maps = zip(*(extractor.extract(name) for name in output_names))
        if any(statuses):
            raise ValueError(f"NCNN cannot run {path}")
        return [level.numpy().copy() for level in maps]

    return open_raw_session(run_network, read_properties(path))

"""The ONNX Runtime backend. A session uses the requested execution provider or fails."""

from __future__ import annotations

import hashlib
import os
import platform
from pathlib import Path
from typing import Any

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # read once, on import

import onnxruntime

from ...blocks.errors import InputError
from .adapters import convert_to_planar, open_raw_session

onnxruntime.disable_telemetry_events()

PROVIDERS = {
    "cpu": ["CPUExecutionProvider"],
    "cuda": ["CUDAExecutionProvider"],
    "tensorrt": ["TensorrtExecutionProvider", "CUDAExecutionProvider"],
}
MODEL_FILE = "model.onnx"
VERSION: str = onnxruntime.__version__
RAW_INPUT = "planes"  # the input of a graph that ends at the head's convolutions
GPU_ADVICE = "Run pip uninstall onnxruntime, then pip install onnxruntime-gpu"
JETSON_ADVICE = (
    "PyPI has no onnxruntime-gpu for JetPack. Run pip uninstall onnxruntime, then install "
    "NVIDIA's wheel for your JetPack: from Jetson AI Lab for 6, or from the Jetson Zoo for 5."
)


def list_providers() -> list[str]:
    """Return the keys of `PROVIDERS` that the installed ONNX Runtime was built with."""
    available = onnxruntime.get_available_providers()
    return [name for name, chain in PROVIDERS.items() if chain[0] in available]


def require_provider(provider: str) -> None:
    """Load the libraries of `provider`, or raise `InputError` if this build does not have it."""
    if provider not in list_providers():
        advice = JETSON_ADVICE if "tegra" in platform.release() else GPU_ADVICE
        problem = f"ONNX Runtime {VERSION} has no {provider} provider"
        raise InputError(f"--provider {provider}: {problem}. {advice}")
    if provider != "cpu" and hasattr(onnxruntime, "preload_dlls"):
        onnxruntime.preload_dlls()  # finds the CUDA libraries that pip installed


def open_session(path: str, provider: str, gpu_index: int, threads: int) -> Any:
    """Load a model. The result satisfies the `InferenceSession` protocol.

    TensorRT builds an FP16 engine, and caches it in `~/.cache/lpsearch/tensorrt`.

    Args:
        path: The ONNX file.
        provider: A key of `PROVIDERS`.
        gpu_index: The CUDA device index. The "cpu" provider ignores it.
        threads: The number of intra-op threads.

    Raises:
        InputError: ONNX Runtime fell back to another provider.
    """
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 4  # fatal only: errors are raised as exceptions
    # Spin-waiting threads would use energy between inferences and in other models' windows.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    chain = PROVIDERS[provider]
    providers = [(name, {} if provider == "cpu" else {"device_id": gpu_index}) for name in chain]
    if provider != "cpu":
        options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    if provider == "tensorrt":
        providers[0][1].update(_prepare_tensorrt_options(path))
    session = onnxruntime.InferenceSession(path, options, providers, enable_fallback=0)
    session.disable_fallback()
    if (actual := session.get_providers()[0]) != chain[0]:
        raise InputError(
            f"ONNX Runtime fell back from {chain[0]} to {actual}. "
            "Install the CUDA, cuDNN and TensorRT versions that it was built for."
        )
    properties = session.get_modelmeta().custom_metadata_map
    if "head" not in properties or session.get_inputs()[0].name != RAW_INPUT:
        return session

    def run_network(images: Any) -> list[Any]:
        maps: Any = session.run(None, {RAW_INPUT: convert_to_planar(images)})
        return [level[0] for level in maps]

    return open_raw_session(run_network, properties)


def _prepare_tensorrt_options(path: str) -> dict[str, Any]:
    """Create the engine's directory. It is named by content, as the provider ignores weights."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "lpsearch")
    cache = Path(os.environ.get("LPSEARCH_CACHE") or default, "tensorrt")
    directory = cache / f"{VERSION}-{hashlib.sha256(Path(path).read_bytes()).hexdigest()[:32]}"
    directory.mkdir(parents=True, exist_ok=True)
    return {
        "trt_fp16_enable": True,
        "trt_engine_cache_enable": True,
        "trt_engine_cache_path": str(directory),
        "trt_timing_cache_enable": True,  # shared, so that similar networks build faster
        "trt_timing_cache_path": str(cache),
    }

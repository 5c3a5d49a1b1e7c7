"""The values of `export --format`."""

from ..runtimes.registry import Runtime

RAW_FORMAT = "onnx-raw"
EXPORT_FORMATS = {
    "onnx": Runtime.ONNX_RUNTIME,
    RAW_FORMAT: Runtime.ONNX_RUNTIME,
    "openvino": Runtime.OPENVINO,
    "ncnn": Runtime.NCNN,
    "litert": Runtime.LITERT,
}

"""ONNX export, verification and INT8 quantization."""

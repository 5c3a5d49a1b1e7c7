"""Post-training static INT8 quantization (Jacob et al., 2018, arXiv:1712.05877).

ONNX Runtime's own quantizer leaves so many operators in float that a small detector gets no faster.
This one emits the same standard operators, placed so that they fuse into one integer subgraph.
"""

from .quantizer import quantize_model

__all__ = ["quantize_model"]

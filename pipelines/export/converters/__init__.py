"""Conversion of lpsearch's ONNX files for other runtimes. `conversion.py` is the entry point."""

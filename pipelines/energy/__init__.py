"""Measures the latency and energy of models on a target device, and the energy of training."""

import lazy_loader

# The public names are in __init__.pyi. They load lazily, so importing settings stays cheap.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)

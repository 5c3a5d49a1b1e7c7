"""Detector building blocks: backbones, attention, necks, heads, box losses and their config."""

import warnings

import lazy_loader

# In a notebook, importing timm or Optuna warns about widgets for progress bars that are not used.
warnings.filterwarnings("ignore", "IProgress not found")

# The public names are in __init__.pyi. They load lazily, because torch takes seconds to import.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)

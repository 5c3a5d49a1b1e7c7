"""The head registry. Each entry is called with `(in_channels, strides, num_classes)`."""

from collections.abc import Callable, Sequence

from .anchor import AnchorHead
from .base import IGNORED_LABEL, PADDING_LABEL, Grid, Head, Targets
from .free import AnchorFreeHead

HEADS: dict[str, Callable[[Sequence[int], Sequence[int], int], Head]] = {
    "anchor": AnchorHead,
    "free": AnchorFreeHead,
}

__all__ = ["HEADS", "IGNORED_LABEL", "PADDING_LABEL", "Grid", "Head", "Targets"]

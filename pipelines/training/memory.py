"""Recovery from out-of-memory errors, by splitting each batch into micro-batches."""

import gc
import logging
from collections.abc import Callable

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from ...blocks.detector import Detector
from ...blocks.heads import Grid
from ..evaluation.evaluator import Network

MIN_MICRO_BATCH_SIZE = 2  # batch norm needs more than one image
# Only some allocators raise a dedicated exception type.
OUT_OF_MEMORY_MESSAGES = (
    "out of memory",
    "not enough memory",
    "allocate memory",
    "insufficient memory",
    "alloc_failed",
    "bad_alloc",
)


def is_out_of_memory(error: BaseException | None) -> bool:
    """Return whether `error`, or an exception in its context chain, is a failed allocation.

    A failure during CUDA graph capture is followed by a second error when the capture ends.
    """
    return error is not None and (
        isinstance(error, MemoryError | torch.OutOfMemoryError)
        or any(message in str(error).lower() for message in OUT_OF_MEMORY_MESSAGES)
        or is_out_of_memory(error.__context__)
    )


def increase_micro_batch_count(micro_batch_count: int, batch_size: int) -> int | None:
    """Double `micro_batch_count` up to the maximum for `batch_size`, or return None if at it."""
    max_count = batch_size // MIN_MICRO_BATCH_SIZE
    return min(2 * micro_batch_count, max_count) if micro_batch_count < max_count else None


def retry_on_out_of_memory[T](function: Callable[[int], T], batch_size: int, count: int) -> T:
    """Call `function` with increasing micro-batch counts until it does not run out of memory.

    Args:
        function: Takes the number of micro-batches per batch.
        batch_size: Number of images per batch.
        count: The first micro-batch count to try.

    Raises:
        MemoryError: If memory runs out at the smallest micro-batch size.
    """
    while True:
        try:
            return function(count)
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            if not (next_count := increase_micro_batch_count(count, batch_size)):
                message = f"Out of memory at the smallest micro-batch size, {batch_size // count}"
                raise MemoryError(f"{message}: {error}") from error
        count = next_count
        logging.getLogger(__name__).warning(
            "Out of memory. Retrying with batch_size=%d in %d micro-batches.", batch_size, count
        )
        gc.collect()  # outside the except block, where the traceback still references the tensors
        torch.cuda.empty_cache()


def predict_in_micro_batches(detector: Detector, images: Tensor, count: int) -> tuple[Tensor, Grid]:
    """Run `detector.predict_raw` on `images` in `count` micro-batches, to reduce peak memory.

    With gradient checkpointing (Chen et al., arXiv 1604.06174), only one micro-batch's activations
    are in memory at a time. The loss still receives the whole batch, so its normalization is
    unchanged. Only batch norm is affected, because it computes statistics per micro-batch.
    """
    outputs = [
        checkpoint(detector.predict_raw, micro_batch, use_reentrant=False)
        for micro_batch in images.tensor_split(count)
    ]
    raw_outputs, grids = zip(*outputs, strict=True)
    return torch.cat(raw_outputs), grids[0]


def limit_batch_size(network: Network, max_batch_size: int) -> Network:
    """Wrap `network` so that it runs on at most `max_batch_size` images at a time."""

    def run_network(images: NDArray[np.uint8]) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
        micro_batches = np.split(images, range(max_batch_size, len(images), max_batch_size))
        boxes, scores = zip(*map(network, micro_batches), strict=True)
        return np.concatenate(boxes), np.concatenate(scores)

    return run_network

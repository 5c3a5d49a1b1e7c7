"""CUDA graph replay, which removes the kernel launch overhead that dominates small networks."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

WARM_UP_CALLS = 3  # these initialize lazy state, which cannot be created during capture


class _Capture(NamedTuple):
    graph: torch.cuda.CUDAGraph
    static_inputs: Sequence[Tensor]


class CudaGraphRunner:
    """Calls a function eagerly `WARM_UP_CALLS` times, and replays it as a CUDA graph after that.

    Each shape of the first input has its own warm-up and graph. A graph is captured again whenever
    the shapes of the other inputs change. All graphs share one memory pool.

    Args:
        function: Takes CUDA tensors, and must not synchronize. Its return value is discarded, and
            it must keep no tensor that it allocates after the warm-up.
    """

    def __init__(self, function: Callable[..., object]) -> None:
        self._function, self._call_counts = function, Counter[torch.Size]()
        self._stream, self._pool = torch.cuda.Stream(), torch.cuda.graph_pool_handle()
        self._captures: dict[torch.Size, _Capture] = {}
        self._last_shape = torch.Size()

    def __call__(self, *inputs: Tensor) -> None:
        self._last_shape = shape = inputs[0].shape
        self._call_counts[shape] += 1
        if self._call_counts[shape] <= WARM_UP_CALLS:
            self._stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(self._stream):
                self._function(*inputs)
            torch.cuda.current_stream().wait_stream(self._stream)
            return
        capture = self._captures.get(shape)
        if not capture or [x.shape for x in inputs] != [x.shape for x in capture.static_inputs]:
            capture = _Capture(torch.cuda.CUDAGraph(), [x.clone() for x in inputs])
            with torch.cuda.graph(capture.graph, self._pool, self._stream):
                self._function(*capture.static_inputs)
            self._captures[shape] = capture  # only now, as a pool without a graph is released
        for static_input, new_input in zip(capture.static_inputs, inputs, strict=True):
            static_input.copy_(new_input)
        self.replay()

    def replay(self) -> None:
        """Replay the captured graph on the most recent inputs."""
        self._captures[self._last_shape].graph.replay()

"""Limiting a recurring task to a fraction of the elapsed time."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from time import monotonic


class RateLimiter:
    """Spaces calls by an interval that is proportional to the last call's duration.

    Args:
        time_fraction: The fraction of the elapsed time that the calls may take.
        min_interval: The shortest interval after a call, in seconds.
        max_interval: The longest interval after a call, in seconds.
    """

    def __init__(
        self, time_fraction: float, min_interval: float = 0.0, max_interval: float = math.inf
    ) -> None:
        self._time_fraction = time_fraction
        self._min_interval, self._max_interval = min_interval, max_interval
        self._next_call_at = -math.inf

    @property
    def is_due(self) -> bool:
        return monotonic() >= self._next_call_at

    @contextmanager
    def track_call(self) -> Iterator[None]:
        """Time the block, and set the interval until the next call is due."""
        start = monotonic()
        try:
            yield
        finally:
            end = monotonic()
            interval = (end - start) * (1 / self._time_fraction - 1)
            self._next_call_at = end + min(max(interval, self._min_interval), self._max_interval)

"""Thread parallelism for work that releases the GIL."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor

from .system import get_core_count

MAX_THREADS = 8  # more would contend for the GIL, and each may hold a full-resolution image


def map_in_parallel[T, U](function: Callable[[T], U], items: Iterable[T]) -> Iterator[U]:
    """Map in order on a thread pool. `buffersize` keeps a video from being read into memory."""
    thread_count = min(get_core_count(), MAX_THREADS)
    with ThreadPoolExecutor(thread_count) as executor:
        yield from executor.map(function, items, buffersize=4 * thread_count)

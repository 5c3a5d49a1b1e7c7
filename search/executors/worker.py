"""The main loop of a worker process. `WorkerProcess` is the parent's side.

Requests are a pickled `JobCall`, `PAUSE` and `RESUME`. Responses are `(kind, value)` pairs:

- "step", with the epochs completed, and "heartbeat" report progress.
- "paused" acknowledges `PAUSE`.
- "done" carries a job's `Outcome`. So does "restart", which also asks to replace the worker.
"""

import ctypes
import errno
import functools
import gc
import os
import pickle
import platform
import signal
import sys
import time
import traceback
from collections.abc import Sequence
from contextlib import suppress

import psutil

from ...blocks.errors import InputError
from ...blocks.plugins import load_plugins
from ...pipelines.utils.filesystem import DISK_FULL_ERRNOS
from .child_process import Connection
from .job import JobError, Outcome, OutOfMemoryError, WorkerError

PAUSE, RESUME = "pause", "resume"
MIN_REPORT_INTERVAL_SECONDS = 0.25
# Memory grows because oneDNN and cuDNN cache kernels for every shape, and heaps fragment.
MAX_RSS_GROWTH_BYTES = 500e6
_PR_SET_PDEATHSIG = 1  # from Linux's prctl.h
_load_plugins_once = functools.cache(load_plugins)  # the user may edit them during a run


class WorkerMonitor:
    """The `TrainingMonitor` of a worker, which handles the requests that arrive on `connection`."""

    def __init__(self, connection: Connection) -> None:
        self._connection, self._requests = connection, connection.listen_to_parent()
        self._reported_at: dict[str, float] = {}  # by response kind

    def receive_call(self) -> bytes:
        """Block until the next pickled `JobCall` arrives, and honor pauses meanwhile."""
        while (request := self._requests.get()) == PAUSE:
            self._pause()
        self._reported_at.clear()
        return request

    def send_heartbeat(self) -> None:
        """Report progress within a long step."""
        self._send_throttled("heartbeat")

    def report_progress(self, epochs_done: float) -> bool:
        self._send_throttled("step", epochs_done)
        return self._requests.empty()  # only PAUSE can arrive during a job

    def wait_until_resumed(self) -> None:
        self._requests.get()  # PAUSE
        self._pause()

    def _send_throttled(self, kind: str, value: object = None) -> None:
        if (now := time.monotonic()) - self._reported_at.get(kind, 0) > MIN_REPORT_INTERVAL_SECONDS:
            self._reported_at[kind] = now
            self._connection.send((kind, value))

    def _pause(self) -> None:
        self._connection.send(("paused", None))
        self._requests.get()  # RESUME


def serve() -> None:
    """Run jobs until the parent exits. The command-line arguments are plugin paths."""
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # a job scheduler sends it to the coordinator too
    if sys.platform == "linux":  # a job that hangs holding the GIL would block the listener thread
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    connection = Connection.connect_to_parent()
    connection.enable_stack_dumps()
    monitor = WorkerMonitor(connection)
    initial_rss: dict[bool, int] = {}  # by whether CUDA is initialized, as its libraries are large
    while True:
        outcome = _run_call(monitor.receive_call(), monitor, sys.argv[1:])
        has_cuda, rss = _release_memory(), psutil.Process().memory_info().rss
        has_grown = rss > initial_rss.setdefault(has_cuda, rss) + MAX_RSS_GROWTH_BYTES
        needs_restart = has_grown or (has_cuda and isinstance(outcome, JobError))  # may be corrupt
        connection.send(("restart" if needs_restart else "done", outcome))


def _run_call(call: bytes, monitor: WorkerMonitor, plugins: Sequence[str]) -> Outcome:
    try:
        _load_plugins_once(tuple(plugins))
        function, arguments, monitored = pickle.loads(call)
        if "torch" in sys.modules:  # its import takes seconds, so only if the job imported it
            _configure_torch(monitor)
        return pickle.dumps(function(*arguments, monitor) if monitored else function(*arguments))
    except Exception as error:
        outcome = _convert_error(error)
        # An `InputError` that wraps no other exception has the whole cause in its message.
        if isinstance(outcome, JobError) or (isinstance(outcome, InputError) and error.__cause__):
            outcome.add_note("".join(traceback.format_exception(error)))
        return outcome


@functools.cache
def _configure_torch(monitor: WorkerMonitor) -> None:
    from ...pipelines.data.image_cache import CachedSplit
    from ...pipelines.models.device import configure_training_process

    configure_training_process(int(os.environ["OMP_NUM_THREADS"]))
    CachedSplit.read_listeners.append(monitor.send_heartbeat)
    gc.freeze()  # otherwise each collection would traverse all of torch's modules


def _release_memory() -> bool:
    """Free the last job's host and GPU memory, and return whether CUDA is initialized."""
    gc.collect()  # reference cycles keep networks alive and memory-mapped files open
    if platform.libc_ver()[0] == "glibc":  # `configure_training_process` makes it retain its heap
        ctypes.CDLL(None).malloc_trim(0)
    torch = sys.modules.get("torch")
    if not (torch and torch.cuda.is_initialized()):
        return False
    with suppress(RuntimeError):  # after some errors, every CUDA call fails
        torch.cuda.empty_cache()
    return True


def _convert_error(error: Exception) -> Exception:
    """Map `error` to one of the types that the coordinator handles and can always unpickle."""
    for code in DISK_FULL_ERRNOS:
        if os.strerror(code) in str(error):  # libraries wrap it in their own exception types
            return OSError(code, os.strerror(code), getattr(error, "filename", None))
    if isinstance(error, InputError):
        return InputError(str(error))
    name, frame = type(error).__name__, traceback.extract_tb(error.__traceback__)[-1]
    message = f"{name}: {error} (in {frame.name})"
    is_enomem = isinstance(error, OSError) and error.errno == errno.ENOMEM
    if is_enomem or isinstance(error, MemoryError) or name == "OutOfMemoryError":  # torch's type
        return OutOfMemoryError(message)
    return WorkerError(message) if isinstance(error, OSError) else JobError(message)

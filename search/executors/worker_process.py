"""The parent's handle on one worker process. The `worker` module describes the messages."""

import logging
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from contextlib import suppress
from typing import Any

import psutil

from .child_process import Connection
from .job import Job, JobError, Outcome, OutOfMemoryError, WorkerError, build_cancellation_error
from .watchdog import Watchdog
from .worker import PAUSE, RESUME

WORKER_MODULE = f"{__package__}.worker"

logger = logging.getLogger(__name__)


class WorkerProcess:
    """Launches a worker, sends it one job at a time, and fails that job if it dies or hangs.

    Args:
        plugins: Paths of the plugin files that the worker loads.
        env: Environment variables to set in addition to this process's.

    Attributes:
        job: The running job, or None if the worker is idle.

    Raises:
        OSError: The process could not be started.
    """

    def __init__(self, plugins: Sequence[str], env: Mapping[str, str]) -> None:
        self.job: Job[Any] | None = None
        self._is_alive = True
        self._paused, self._lock = threading.Event(), threading.Lock()
        self._watchdog: Watchdog | None = None
        self._cpu_seconds = 0.0
        self._kill_reason: JobError | None = None
        self._launch = Future[tuple[subprocess.Popen[bytes], Connection]]()
        self._thread = threading.Thread(target=self._supervise, args=(plugins, env), daemon=True)
        self._thread.start()
        self._process, self._connection = self._launch.result()

    def start_job(self, job: Job[Any], call: bytes, watchdog: Watchdog) -> bool:
        """Run the pickled `call` for `job`, under `watchdog`. Return False if the worker exited."""
        with self._lock:
            if not self._is_alive:
                return False
            self.job, self._watchdog = job, watchdog
        self._connection.send(call)
        return True

    def pause(self) -> None:
        """Request a pause after the current training step or unmonitored job."""
        self._connection.send(PAUSE)

    def wait_until_paused(self) -> None:
        """Block until the worker acknowledges `pause` or exits."""
        while self._is_alive and not self._paused.wait(0.1):
            pass

    def resume(self) -> None:
        """End a pause."""
        self._paused.clear()
        self._connection.send(RESUME)

    def tick_watchdog(self, seconds: float) -> None:
        """Advance the job's watchdog by `seconds` of wall time, and kill the worker on expiry."""
        with suppress(psutil.Error):  # `_supervise` reports an exit
            previous_cpu_seconds = self._cpu_seconds
            self._cpu_seconds = sum(psutil.Process(self._process.pid).cpu_times()[:2])
            if (job := self.job) and (watchdog := self._watchdog) and not self._paused.is_set():
                watchdog.tick(seconds, self._cpu_seconds - previous_cpu_seconds)
                if watchdog.is_expired:
                    self._kill_hung_worker(_build_hang_error(job.progress, watchdog.timeout))

    def terminate(self) -> None:
        """Kill the worker, and block until its job, if any, has failed as canceled."""
        self._kill_reason = build_cancellation_error()
        self._process.kill()
        self._thread.join()

    def _kill_hung_worker(self, reason: JobError) -> None:
        """Send SIGUSR1, on which the worker dumps its stacks and exits. A second call kills it."""
        was_signaled, self._kill_reason = self._kill_reason is not None, reason
        if was_signaled or sys.platform == "win32":
            self._process.kill()
        else:
            self._process.send_signal(signal.SIGUSR1)

    def _supervise(self, plugins: Sequence[str], env: Mapping[str, str]) -> None:
        # PR_SET_PDEATHSIG kills the worker when the launching thread ends, so launch it from here.
        try:
            launch = Connection.launch_child(WORKER_MODULE, *plugins, env=os.environ | env)
        except OSError as error:
            self._launch.set_exception(error)
            return
        self._launch.set_result(launch)
        (process, connection), outcome, stack_dump = launch, None, ""
        logger.debug("Started worker %d with %s", process.pid, env)
        with suppress(OSError), process:  # on exit, closes the pipes and waits for the process
            outcome = self._handle_responses(connection)
            with self._lock:
                self._is_alive = False
            if outcome is None:
                stack_dump = connection.read_stack_dump()
            else:
                logger.info("Restarting worker %d: memory growth or a CUDA job error", process.pid)
                process.kill()
        if outcome is None:
            outcome = self._kill_reason or _build_exit_error(process.wait())
            if self.job or not self._kill_reason:  # not the shutdown of an idle worker
                logger.info("Worker %d exited: %s", process.pid, outcome)
            if stack_dump:
                outcome.add_note(stack_dump)
        self._complete_job(outcome)

    def _handle_responses(self, connection: Connection) -> Outcome | None:
        """Return the last job's outcome if the worker asks for a restart, or None if it exits."""
        for response in connection:
            match response:
                case "paused", _:
                    self._paused.set()
                case "heartbeat", _ if self._watchdog:
                    self._watchdog.record_heartbeat()
                case "step", epochs_done if self.job and self._watchdog:
                    self._watchdog.record_step()
                    self.job.progress = epochs_done
                case "done", outcome:
                    self._complete_job(outcome)
                case "restart", outcome:
                    return outcome
        return None

    def _complete_job(self, outcome: Outcome) -> None:
        job, self.job = self.job, None
        if job:
            job.set_outcome(outcome)


def _build_hang_error(epochs_done: float, timeout: float) -> JobError:
    stage = f"after {epochs_done:.1f} epochs" if epochs_done else "before any training step"
    return JobError(
        f"The job hung {stage}: it sent no heartbeat for {timeout:.1f} s and was killed. "
        "If it is only very slow, increase LPSEARCH_PATIENCE."
    )


def _build_exit_error(exit_code: int) -> WorkerError:
    name = next((member.name for member in signal.Signals if member == -exit_code), None)
    if name is None:
        return WorkerError(f"The worker died with exit code {exit_code}.")
    if name == "SIGKILL":
        return OutOfMemoryError("The worker was killed by SIGKILL, probably for lack of memory.")
    return WorkerError(f"The worker was killed by {name}.")

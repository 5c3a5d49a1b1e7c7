"""The `Meter` base class, and its subclasses for each way in which hardware reports energy."""

from __future__ import annotations

import threading
import time
from abc import ABC, abstractmethod
from concurrent.futures import ThreadPoolExecutor
from typing import Callable

from .....blocks.errors import InputError

STALL_TIMEOUT_S = 3.0


class MeterUnavailableError(Exception):
    """The device has no usable meter. The message says how to enable one."""


def repeat_step(step: Callable[[], object], seconds: float) -> None:
    """Call `step` at least once, and repeatedly until `seconds` have elapsed."""
    deadline = time.perf_counter() + seconds
    step()
    while time.perf_counter() < deadline:
        step()


class Meter(ABC):
    """A cumulative energy counter of one device. Subclasses implement `_read_counter`.

    Attributes:
        device: The device's name.
        source: The meter's name, which results report as `energy_source`.
        window_s: The shortest measurement window that is long relative to the update period.
        settle_s: How long readings lag behind a change of load.
        advice: How to enable a more accurate meter, if there is one.
        error_hint: The remedy that ends this meter's error messages.
    """

    source: str
    window_s: float
    settle_s: float
    advice = ""
    error_hint = "To continue with an estimate from CPU time, set LPSEARCH_METER=estimate."

    def __init__(self, device: str) -> None:
        self.device = device
        self._last_joules, self._updated_at = -float("inf"), time.perf_counter()

    @abstractmethod
    def _read_counter(self) -> float:
        """Return the joules used since an arbitrary fixed time."""

    def read_joules(self) -> float:
        """Return the joules used since an arbitrary fixed time.

        Raises:
            InputError: The counter failed, decreased, or was constant for `STALL_TIMEOUT_S`.
        """
        requested_at = time.perf_counter()
        try:
            joules = self._read_counter()
        except InputError:
            raise
        except Exception as error:  # each vendor's library has its own exception types
            raise self._build_error(f"failed: {error}") from error
        if joules < self._last_joules:
            raise self._build_error(f"decreased from {self._last_joules} J to {joules} J")
        if joules > self._last_joules:
            self._last_joules, self._updated_at = joules, time.perf_counter()
        elif requested_at - self._updated_at > STALL_TIMEOUT_S:
            raise self._build_error("reads zero watts")
        return joules

    def wait_for_update(self) -> tuple[float, float]:
        """Block until the counter changes. Return the `perf_counter` time and the new joules."""
        initial_joules = self.read_joules()
        while (joules := self.read_joules()) == initial_joules:
            time.sleep(0.001)
        return time.perf_counter(), joules

    def measure_power(self, step: Callable[[], object], seconds: float) -> float:
        """Return the mean watts while `step` is called repeatedly for at least `seconds`."""
        start_joules, start = self.read_joules(), time.perf_counter()
        repeat_step(step, seconds)
        elapsed_s = time.perf_counter() - start
        if not (joules := self.read_joules() - start_joules):
            raise self._build_error("reads zero watts")
        return joules / elapsed_s

    def measure_idle_power(self, seconds: float) -> float:
        """Return the mean watts while this thread sleeps for `seconds`."""
        return self.measure_power(lambda: time.sleep(seconds / 4), seconds)

    def is_gpu_busy(self) -> bool:
        """Return whether the device is a GPU that reports significant utilization."""
        return False

    def close(self) -> None:  # noqa: B027 (most meters have nothing to release)
        """Release the meter's resources."""

    def _build_error(self, problem: str) -> InputError:
        return InputError(f"The {self.source} meter of {self.device} {problem}. {self.error_hint}")


class SteppedMeter(Meter):
    """A counter that is updated only about every 100 ms.

    Reading it at arbitrary times would cause an error of up to 20% in a 0.5 s window. So a second
    thread aligns both ends of the window with updates, while the workload keeps running.
    """

    window_s = 0.5
    settle_s = 0.3

    def measure_power(self, step: Callable[[], object], seconds: float) -> float:
        with ThreadPoolExecutor(1) as pool:
            future = pool.submit(self._measure_between_updates, seconds)
            while not future.done():
                step()
        return future.result()

    def _measure_between_updates(self, seconds: float) -> float:
        start, start_joules = self.wait_for_update()
        time.sleep(seconds)
        end, end_joules = self.wait_for_update()
        return (end_joules - start_joules) / (end - start)


class PolledMeter(Meter):
    """A meter that loses energy unless a background thread polls it every `poll_s` seconds."""

    poll_s: float

    def __init__(self, device: str) -> None:
        super().__init__(device)
        self._lock = threading.RLock()
        self._closed = threading.Event()
        self._error: Exception | None = None
        self._thread = threading.Thread(target=self._poll_until_closed, daemon=True)

    @abstractmethod
    def _poll_sensor(self) -> None:
        """Read the hardware, and update the total while holding `_lock`."""

    @abstractmethod
    def _compute_total_joules(self) -> float: ...

    def _read_counter(self) -> float:
        if self._error:
            raise self._error
        if self._thread.ident is None:
            self._poll_sensor()
            self._thread.start()
        with self._lock:
            return self._compute_total_joules()

    def _poll_until_closed(self) -> None:
        try:
            while not self._closed.wait(self.poll_s):
                self._poll_sensor()
        except Exception as error:
            self._error = error

    def close(self) -> None:
        self._closed.set()
        if self._thread.is_alive():
            self._thread.join()


class SampledMeter(PolledMeter):
    """Integrates a power sensor with a zero-order hold.

    `read_watts` returns the current power, and is called every `poll_s` seconds. The other
    arguments set the attributes of `Meter`.
    """

    def __init__(
        self,
        source: str,
        device: str,
        read_watts: Callable[[], float],
        poll_s: float,
        settle_s: float,
    ) -> None:
        super().__init__(device)
        self.source, self.poll_s, self.settle_s = source, poll_s, settle_s
        self.window_s = 10 * poll_s
        self._read_watts = read_watts
        self._joules = self._watts = self._sampled_at = 0.0

    def _poll_sensor(self) -> None:
        watts = self._read_watts()
        with self._lock:
            now = time.perf_counter()
            self._joules += self._watts * (now - self._sampled_at)
            self._watts, self._sampled_at = watts, now

    def _compute_total_joules(self) -> float:
        return self._joules + self._watts * (time.perf_counter() - self._sampled_at)

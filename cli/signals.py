"""Handling of SIGINT (Ctrl-C) and SIGTERM (a job scheduler), which both stop a command cleanly."""

import signal
import threading
import time
from typing import Self

SIGNALS = signal.SIGINT, signal.SIGTERM
# A signal often arrives twice, for the process and for its group. That must not interrupt cleanup.
GRACE_SECONDS = 3


class SignalHandler:
    """A context manager that raises `KeyboardInterrupt` in the main thread on any of `SIGNALS`.

    Attributes:
        received: The number of the first signal received, or None.
    """

    def __init__(self) -> None:
        self.received: int | None = None
        self._raised_at = -float("inf")

    def __enter__(self) -> Self:
        signals = SIGNALS if threading.current_thread() is threading.main_thread() else ()
        self._previous = {number: signal.signal(number, self._handle_signal) for number in signals}
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler)

    @property
    def exit_code(self) -> int:
        """The shell's exit code for the signal received: 130 for SIGINT, 143 for SIGTERM."""
        return 128 + (self.received or signal.SIGINT)

    def raise_if_received(self) -> None:
        """Raise `KeyboardInterrupt` after a signal, as finalizers and some imports swallow it."""
        if self.received:
            raise KeyboardInterrupt

    def _handle_signal(self, number: int, _: object) -> None:
        self.received = self.received or number
        if time.monotonic() - self._raised_at > GRACE_SECONDS:
            self._raised_at = time.monotonic()
            raise KeyboardInterrupt

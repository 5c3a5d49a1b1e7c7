"""Progress on stderr: one live line in a terminal, and periodic plain lines elsewhere."""

import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

import click
from rich.live import Live
from rich.text import Text

from ..pipelines.data.config import DataChoice
from ..search.analysis.descriptions import describe_candidate
from ..search.analysis.results import Result
from ..search.config.constraints import format_duration
from ..search.engine.callbacks import Observer, Status
from .output import print_message, stderr
from .signals import SignalHandler

PLAIN_LINE_INTERVAL_SECONDS = 30


class ConsoleObserver(Observer):
    """Prints the events of a study to stderr, and its status on the line `live`.

    Attributes:
        study_name: The name of the study, once it is open.
    """

    def __init__(self, live: Live) -> None:
        self._live = live
        self._printed_at = -float("inf")
        ctx = click.get_current_context(silent=True)
        self._signals = ctx.ensure_object(SignalHandler) if ctx else SignalHandler()
        self.study_name: str | None = None

    def study_opened(self, name: str) -> None:
        self.study_name = name

    def say(self, message: str) -> None:
        self._live.update(Text())
        print_message(message)

    def status(self, status: Status) -> None:
        self._signals.raise_if_received()
        parts = [f"{name}: epoch {epoch:.1f}/{epochs}" for name, epoch, epochs in status.running]
        if status.finished is not None:
            parts.insert(0, f"{status.finished} finished")
        if status.seconds_left is not None:
            parts.insert(0, f"{format_duration(status.seconds_left)} left")
        if stderr.is_terminal:
            self._live.update(Text(" | ".join(parts)), refresh=True)
        elif status.running and time.monotonic() - self._printed_at > PLAIN_LINE_INTERVAL_SECONDS:
            self._printed_at = time.monotonic()
            print_message(" | ".join(parts))

    def trial_ended(self, result: Result) -> None:
        origin = f" from trial {result.parent.rpartition('/')[2]}" if result.parent else ""
        name = f"Trial {result.trial}{origin} ({describe_candidate(result)})"
        if result.row:
            name = f"{result.row} (seed {result.seed})"
        if result.error:
            print_message(f"{name} failed: {result.error}")
        else:
            epoch = f" at epoch {result.epochs}" if result.status == "screened" else ""
            scores = f"{name}{epoch}: mAP50 {result.map50:.3f}, mAP50-95 {result.map50_95:.3f}"
            print_message(f"{scores}, {result.energy_mj:.2f} mJ ({result.energy_source})")


@contextmanager
def show_progress(data: DataChoice | None = None) -> Iterator[ConsoleObserver]:
    """Announce the dataset `data`, and yield an observer that prints progress until the exit."""
    # Printed at once, because importing torch takes seconds.
    print_message(f"Reading {', '.join(data.paths)}." if data else "Starting.")
    with Live(console=stderr, auto_refresh=False, transient=True, redirect_stdout=False) as live:
        yield ConsoleObserver(live)


@contextmanager
def show_progress_bar(description: str) -> Iterator[Callable[[int, int], None]]:
    """Yield a function that shows the completed and the total count in a bar on stderr."""
    from rich.progress import MofNCompleteColumn, Progress

    progress = Progress(*Progress.get_default_columns(), MofNCompleteColumn(), console=stderr)
    task = progress.add_task(description)

    def update_progress(completed: int, total: int) -> None:
        if not progress.live.is_started:  # started late, so that an input error prints no bar
            stack.enter_context(progress)
        progress.update(task, completed=completed, total=total)

    with ExitStack() as stack:
        yield update_progress


def report_skip(reason: str) -> None:
    """Print that a file was skipped. `reason` starts with its path."""
    print_message(f"Skipped {reason}")

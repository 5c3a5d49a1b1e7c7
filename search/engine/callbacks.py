"""The interfaces through which a caller follows a study."""

from typing import NamedTuple

from ..analysis.results import Result
from ..storage.study_storage import StudyStorage


class RunningTrial(NamedTuple):
    """A training in progress, which pauses or ends after `epochs`."""

    name: str
    epochs_done: float
    epochs: int


class Status(NamedTuple):
    """A snapshot of a run's progress."""

    finished: int | None  # the number of complete trials; None outside a study
    running: list[RunningTrial]
    seconds_left: float | None  # None if unknown


class Observer:
    """Receives a run's messages and progress. Each method does nothing until it is overridden."""

    def say(self, message: str) -> None:
        """Called with each `message` for the user, such as the dataset's summary or the plan."""

    def study_opened(self, name: str) -> None:
        """Called once with the study's `name`, which `front` and `recommend` take."""

    def status(self, status: Status) -> None:
        """Called with the current `status` about once a second."""

    def trial_ended(self, result: Result) -> None:
        """Called with a trial's `result` when it reaches a rung, completes or fails."""


class StudyCallback:
    """Keeps something that is derived from a study's records up to date, such as the report.

    A callback must not raise: the failure of a derived output must not end the study.
    """

    def on_progress(self, study: StudyStorage) -> None:
        """Called about once a second while trials run. It must return quickly."""

    def on_finish(self, study: StudyStorage) -> None:
        """Called once when a run ends, to process all remaining records."""

    def wait_until_idle(self) -> None:
        """Block until this callback's background work uses no CPU, before a local measurement."""

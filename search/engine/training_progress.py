"""The progress of a training that runs in this process."""

import dataclasses
import time

from ...pipelines.models.metadata import TrainingRecord
from .callbacks import Observer, RunningTrial, Status


@dataclasses.dataclass
class ProgressMonitor:
    """A `TrainingMonitor` that sends progress to `observer` at most once a second."""

    observer: Observer
    name: str
    epochs: int
    start: tuple[float, float] | None = None  # time and completed epochs at the first report
    reported_at: float = 0.0
    loss: float | None = None

    def report_progress(self, epochs_done: float) -> bool:
        now = time.monotonic()
        start_time, start_epoch = self.start = self.start or (now, epochs_done)
        if now - self.reported_at > 1 and epochs_done > start_epoch:
            self.reported_at = now
            eta = (self.epochs - epochs_done) * (now - start_time) / (epochs_done - start_epoch)
            name = self.name if self.loss is None else f"{self.name} (loss {self.loss:.3f})"
            self.observer.status(Status(None, [RunningTrial(name, epochs_done, self.epochs)], eta))
        return True

    def wait_until_resumed(self) -> None:
        pass

    def report_epoch(self, record: TrainingRecord) -> None:
        """Keep the last loss of `record` for the status, and report its scores if it has any."""
        self.loss = record.history[-1].loss
        if accuracy := record.accuracy:
            self.observer.say(
                f"Epoch {len(record.history)}/{self.epochs}: loss {self.loss:.3f}, "
                f"mAP50 {accuracy.map50:.3f}, mAP50-95 {accuracy.map50_95:.3f}"
            )

"""Decides which failed jobs are retried, and when repeated failures abort a study."""

import re
from collections import defaultdict

from ...pipelines.training.memory import increase_micro_batch_count
from ..executors import JobError, OutOfMemoryError, WorkerError
from ..scheduling.trial_state import ScheduledTrial
from ..storage.schema import FailureRecord

# The consecutive failures that abort a study. The initial limits hold until its first score.
MAX_INITIAL_FAILURES, MAX_INITIAL_SIMILAR_FAILURES, MAX_SIMILAR_FAILURES = 8, 3, 12


class RetryPolicy:
    """Retries a job unchanged after a `WorkerError`, whose cause may be external.

    If the retry fails within the same epoch, only an `OutOfMemoryError` is retried again, with
    more micro-batches. Trials are identified by their index.
    """

    def __init__(self) -> None:
        self._micro_batch_counts: dict[int, int] = {}
        self._failed_epochs: dict[int, int] = {}

    def get_micro_batch_count(self, index: int) -> int:
        return self._micro_batch_counts.get(index, 1)

    def record_success(self, index: int) -> None:
        self._failed_epochs.pop(index, None)

    def request_retry(self, trial: ScheduledTrial, error: JobError) -> bool:
        """Record that a job of `trial` failed with `error`, and return whether to retry it."""
        if not isinstance(error, WorkerError):
            return False
        if int(trial.epochs_done) > self._failed_epochs.get(trial.index, -1):
            self._failed_epochs[trial.index] = int(trial.epochs_done)
            return True
        batch_size = trial.candidate.recipe.batch_size
        count = increase_micro_batch_count(self.get_micro_batch_count(trial.index), batch_size)
        if count and isinstance(error, OutOfMemoryError):
            self._micro_batch_counts[trial.index] = count
            return True
        return False


class CircuitBreaker:
    """Opens after consecutive failures, which indicate a fault that all candidates share.

    `has_score` is whether an earlier run has stored a score.
    """

    def __init__(self, has_score: bool) -> None:
        self.failures: list[FailureRecord] = []
        self._has_cost = self._has_score = has_score

    def record_success(self, was_training: bool) -> None:
        """Clear the failures of profiling, and if `was_training` those of training too."""
        self._has_cost, self._has_score = True, self._has_score or was_training
        self.failures = [] if was_training else [f for f in self.failures if f.began_training]

    def record_failure(self, failure: FailureRecord) -> None:
        # Failed proposals are cheap, and the scheduler has its own limit on them.
        if failure.began_training or not self._has_cost:
            self.failures.append(failure)

    @property
    def is_open(self) -> bool:
        """Whether the study must start no more tasks."""
        count, similar_count = len(self.failures), len(self.common_causes)
        if self._has_score:
            return similar_count >= MAX_SIMILAR_FAILURES
        return similar_count >= MAX_INITIAL_SIMILAR_FAILURES or count >= MAX_INITIAL_FAILURES

    @property
    def common_causes(self) -> list[str]:
        """The largest group of causes that are identical once their digits are removed."""
        groups = defaultdict(list)
        for failure in self.failures:
            groups[re.sub(r"\d+", "", failure.cause)].append(failure.cause)
        return max(groups.values(), key=len, default=[])

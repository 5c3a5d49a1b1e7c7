"""The event loop that runs the scheduler's tasks on workers and stores their results."""

import logging
import math
import shutil
import time
from concurrent.futures import FIRST_COMPLETED, wait
from contextlib import closing

from msgspec.structs import replace

from ...blocks.errors import InputError
from ...blocks.plugins import check_block_digests, get_block_digests
from ...pipelines.models.deployment import AS_TRAINED
from ...pipelines.models.metadata import WEIGHTS_FILE, TrainingRecord
from ...pipelines.models.precision import Precision
from ...pipelines.training.job import TrainingJob, run_training_job
from ...pipelines.utils.filesystem import is_disk_full_error
from ..analysis.descriptions import describe_closest
from ..analysis.results import load_trial_result
from ..config.constraints import TRAINING_OVERRUN, Budget, format_duration
from ..executors import Job, JobError, OutOfMemoryError
from ..scheduling import trial_state
from ..scheduling.config import get_planned_config
from ..scheduling.replay import build_score_result
from ..scheduling.scheduler import FixedScheduler, Scheduler
from ..scheduling.trial_state import (
    CostEstimate,
    ProfileTask,
    Task,
    TrainTask,
    Trials,
    TrialState,
    VariantTask,
)
from ..storage.schema import FailureRecord, Plan, ScoreRecord, TrialRecord
from .callbacks import RunningTrial, Status
from .context import StudyContext
from .finalization import estimate_finalization_seconds
from .profiling_queue import ProfilingQueue
from .resume import compute_epoch_seconds, restore_trials
from .retry import CircuitBreaker, RetryPolicy
from .variants import build_variant_result

TICK_SECONDS = 1.0
MAX_DISPATCH_SECONDS = 0.5
TIME_SAVE_INTERVAL_SECONDS = 5.0
SUGGESTED_EXTRA_TRAININGS = 2  # in the --time that is suggested after a run without training

_logger = logging.getLogger(__name__)


def _create_scheduler(plan: Plan, budget: Budget, trials: Trials) -> FixedScheduler:
    if not plan.policy.prunes:
        return FixedScheduler(trials)
    return Scheduler(
        plan.space,
        trials,
        seed=plan.seed,
        max_trial_count=budget.trials,
        budget_seconds=budget.seconds,
        config=get_planned_config(plan.space),
    )


class Coordinator:
    """Connects the scheduler to the workers and the storage of `context`, for one run."""

    def __init__(self, context: StudyContext) -> None:
        self._context, self._storage, plan = context, context.storage, context.storage.plan
        self._budget, self._executor = context.budget, context.executor
        self._policy = plan.policy
        self._storage.clear_retryable_failures()
        trials = restore_trials(context.profiler)
        self._scheduler = _create_scheduler(plan, self._budget, trials)
        self._trials = self._scheduler.trials
        # By the scheduler's index, which also counts the candidates that were only profiled.
        self._records = dict(enumerate(self._storage.read_trials()))
        self._profiling = ProfilingQueue(context.profiler, context.data)
        self._training: dict[Job[TrainingRecord], TrainTask] = {}
        self._retries = RetryPolicy()
        self._breaker = CircuitBreaker(has_score=bool(self._storage.read_scores()))
        self._reserved_seconds = estimate_finalization_seconds(context)
        self._ticked_at = self._time_saved_at = -math.inf
        self._initial_seconds = self._budget.elapsed_seconds
        self._initial_epochs = sum(trial.epochs_done for trial in trials)

    def run_trials(self) -> None:
        """Run tasks until the search space, the trial count or the time is exhausted.

        Raises:
            InputError: No candidate is within the limits, or the trials keep failing.
        """
        initial_score_count = len(self._storage.read_scores())
        self._prune_checkpoints()  # the previous run may have been killed before it could
        with closing(self._profiling):
            while self._get_seconds_left(TRAINING_OVERRUN) > 0:
                dispatched_all = self._dispatch_tasks()
                if not self._collect_costs() and dispatched_all:
                    if not self._training and not self._profiling.is_busy:
                        break
                    wait([*self._training, *self._profiling.futures], TICK_SECONDS, FIRST_COMPLETED)
                self._collect_scores()
                self._collect_costs()
                self._run_periodic_work()
            self._collect_scores()
            self._executor.cancel_jobs()
            self._profiling.wait_for_target()
        if self._breaker.is_open:
            self._abort_study()
        self._prune_checkpoints()
        self._check_any_trained()
        if self._policy.prunes and len(self._storage.read_scores()) == initial_score_count > 0:
            self._report_run_without_training()

    def _get_seconds_left(self, overrun: float = 0.0) -> float:
        if not self._policy.stops_for_time:
            return math.inf
        return self._budget.get_remaining_seconds(overrun) - self._reserved_seconds

    def _dispatch_tasks(self) -> bool:
        """Return False on a timeout, which keeps a slow sampler from delaying the results."""
        if self._breaker.is_open:  # the running jobs will show whether anything can succeed
            return True
        deadline = time.monotonic() + MAX_DISPATCH_SECONDS
        while self._executor.idle_count and (seconds_left := self._get_seconds_left()) > 0:
            if not (task := self._scheduler.suggest(seconds_left, self._executor.worker_count)):
                break
            self._submit_task(task)
            if time.monotonic() > deadline:
                return False
        return True

    def _submit_task(self, task: Task) -> None:
        micro_batch_count = self._retries.get_micro_batch_count(task.index)
        _logger.debug("Starting %r", task)
        if isinstance(task, ProfileTask):
            max_seconds = max(self._get_seconds_left(), TICK_SECONDS)
            self._profiling.submit(task, max_seconds, micro_batch_count)
            return
        record = self._ensure_record(task.index)
        if isinstance(task, VariantTask):
            self._profiling.submit_variant(task, record)
            return
        parent = None if record.parent is None else self._storage.get_model_path(record.parent)
        lineage = self._storage.plan.lineage
        init = None if parent or record.row else self._context.parent
        job = TrainingJob(
            record.candidate,
            record.seed,
            self._context.data,
            self._storage.get_model_path(record.number),
            self._executor.device,
            until_epoch=task.target_epoch,
            jobs_per_device=self._executor.jobs_per_device,
            target=self._context.target,
            data_source=self._storage.plan.data,
            frame=self._storage.frame,
            micro_batch_count=micro_batch_count,
            scores_full_curve=not self._policy.prunes,
            scores_sizes=bool(self._storage.plan.space.input_sizes),
            parent_weights=init.weights if init else parent and parent / WEIGHTS_FILE,
            parent_classes=init and init.training.classes,
            lineage=replace(lineage, init=None, init_digest=None) if record.row else lineage,
        )
        self._training[self._executor.submit(run_training_job, job, monitored=True)] = task

    def _ensure_record(self, index: int) -> TrialRecord:
        if index not in self._records:
            trial = self._trials[index]
            parent = None if trial.parent is None else self._records[trial.parent].number
            self._records[index] = self._storage.add_trial(
                trial.candidate, trial.choices, parent=parent
            )
            _logger.debug("Stored index %d as trial %d", index, self._records[index].number)
        return self._records[index]

    def _collect_costs(self) -> bool:
        """Return whether any profiling or variant task has ended."""
        for task, outcome in (outcomes := self._profiling.poll()):
            if isinstance(task, VariantTask):  # finalization retries it, and reports an error
                _logger.debug("%r ended with %r", task, outcome)
                self._scheduler.on_result(build_variant_result(task, outcome))
            elif isinstance(outcome, CostEstimate):
                self._record_success(trial_state.CostResult(task.index, outcome))
            elif isinstance(outcome, BaseException):
                self._retry_or_fail(task, outcome)
        return bool(outcomes)

    def _collect_scores(self) -> None:
        for job, task in list(self._training.items()):
            self._scheduler.on_result(trial_state.ProgressResult(task.index, job.progress))
            if job.done():
                del self._training[job]
                if error := job.exception():
                    self._retry_or_fail(task, error)
                else:
                    self._store_score(task, job.result())

    def _store_score(self, task: TrainTask, training: TrainingRecord) -> None:
        record, accuracy = self._records[task.index], training.accuracy
        assert accuracy
        check_block_digests(training.block_digests, "the first trial")  # a new worker reloads them
        self._storage.add_score(ScoreRecord(record.number, Precision.FP32, accuracy, training))
        self._record_success(
            build_score_result(task.index, training, compute_epoch_seconds(training))
        )
        self._prune_checkpoints()
        is_complete = self._trials[task.index].state is TrialState.COMPLETE
        if is_complete and not self._context.profiler.deploy(AS_TRAINED).is_onnx:
            self._submit_task(VariantTask(task.index, AS_TRAINED))
        if is_complete and self._budget.has_time_limit:
            self._reserved_seconds = estimate_finalization_seconds(self._context)
        self._context.observer.trial_ended(load_trial_result(self._storage, record))

    def _record_success(self, result: trial_state.CostResult | trial_state.ScoreResult) -> None:
        _logger.debug("Received %r", result)
        self._scheduler.on_result(result)
        self._retries.record_success(result.index)
        self._breaker.record_success(was_training=isinstance(result, trial_state.ScoreResult))

    def _retry_or_fail(self, task: ProfileTask | TrainTask, error: BaseException) -> None:
        _logger.debug("The task of index %d failed with %r", task.index, error)
        if not isinstance(error, JobError) or is_disk_full_error(error):
            raise error  # caused by a meter, a download or the disk, and not by the candidate
        if self._retries.request_retry(self._trials[task.index], error):
            count = self._retries.get_micro_batch_count(task.index)
            split = f" with {count} micro-batches per batch" if count > 1 else ""
            self._context.observer.say(f"Retrying {self._format_name(task.index)}{split}. {error}")
            self._submit_task(task)
            return
        record, transient = self._ensure_record(task.index), isinstance(error, OutOfMemoryError)
        began_training, digests = isinstance(task, TrainTask), get_block_digests(record.candidate)
        failure = FailureRecord(record.number, str(error), began_training, transient, digests)
        self._storage.add_failure(failure)
        self._scheduler.on_result(trial_state.FailureResult(task.index))
        self._breaker.record_failure(failure)
        self._context.observer.trial_ended(load_trial_result(self._storage, record))

    def _prune_checkpoints(self) -> None:
        """Delete the checkpoints of pruned and permanently failed trials. Their records stay."""
        numbers = [self._records[index].number for index in self._scheduler.prune()]
        numbers += [f.trial for f in self._storage.read_failures() if not f.transient]
        for number in numbers:
            shutil.rmtree(self._storage.get_model_path(number), ignore_errors=True)

    def _run_periodic_work(self) -> None:
        if time.monotonic() - self._ticked_at < TICK_SECONDS:
            return
        self._ticked_at = time.monotonic()
        self._dispatch_tasks()  # first, so that no worker waits for the callbacks
        if self._ticked_at - self._time_saved_at >= TIME_SAVE_INTERVAL_SECONDS:
            self._time_saved_at = self._ticked_at
            self._storage.elapsed_seconds = self._budget.elapsed_seconds
        names = {self._trials[t.index]: self._format_name(t.index) for t in self._training.values()}
        running = [RunningTrial(name, t.epochs_done, t.target_epoch) for t, name in names.items()]
        complete_count = sum(trial.state is TrialState.COMPLETE for trial in self._trials)
        self._context.observer.status(Status(complete_count, running, self._estimate_time_left()))
        for callback in self._context.callbacks:
            callback.on_progress(self._storage)

    def _estimate_time_left(self) -> float | None:
        """Return the seconds to the deadline, or extrapolate them from this run's throughput."""
        if self._policy.stops_for_time:
            seconds = max(self._budget.get_remaining_seconds(), 0)
            return seconds if self._budget.has_time_limit else None
        done = sum(trial.epochs_done for trial in self._trials)
        total = sum(trial.candidate.recipe.epochs for trial in self._trials if not trial.has_failed)
        seconds = self._budget.elapsed_seconds - self._initial_seconds
        epochs = done - self._initial_epochs
        return (total - done) * seconds / epochs if epochs else None

    def _format_name(self, index: int) -> str:
        if not (record := self._records.get(index)):
            return "a candidate"
        return f"{record.row} (seed {record.seed})" if record.row else f"trial {record.number}"

    def _abort_study(self) -> None:
        failures, cause = self._breaker.failures, self._breaker.common_causes[0]
        for failure in failures:  # the cause is shared, so the next run retries these trials
            self._storage.add_failure(replace(failure, transient=True))
        if not self._storage.read_scores():
            raise InputError(f"Every trial so far has failed: {cause}")
        message = f"The last {len(failures)} trials all failed, so the study stops early: {cause}"
        if not any(trial.state is TrialState.COMPLETE for trial in self._trials):
            raise InputError(message)
        self._context.observer.say(message)

    def _check_any_trained(self) -> None:
        if any(trial.is_admitted and not trial.has_failed for trial in self._trials):
            return
        if violation := self._describe_limit_violation():
            raise InputError(violation)
        if failures := self._storage.read_failures():
            raise InputError(f"Every trial has failed. The last error: {failures[-1].cause}")

    def _describe_limit_violation(self) -> str | None:
        """Return a message if every candidate that this run measured exceeds a limit."""
        costs, limits = self._profiling.measured_costs, self._storage.limits
        if costs and all(map(limits.compute_violation, costs)):
            return describe_closest(limits, min(costs, key=limits.compute_violation))
        return None

    def _report_run_without_training(self) -> None:
        """Explain why a resumed run added no score, unless the study has nothing left to train."""
        budget, space, scores = self._budget, self._storage.plan.space, self._storage.read_scores()
        admitted = [trial for trial in self._trials if trial.is_admitted]
        is_exhausted = len(admitted) >= budget.trials or len(self._records) >= space.size
        if is_exhausted and all(t.target_epoch in t.scores for t in admitted if t.is_feasible):
            return
        training_s = space.epochs * max(compute_epoch_seconds(score.training) for score in scores)
        violation = self._describe_limit_violation()
        if violation and self._get_seconds_left() > training_s:
            self._context.observer.say(f"This run trained nothing. {violation}")
        elif budget.has_time_limit:
            extra_s = SUGGESTED_EXTRA_TRAININGS * training_s + self._reserved_seconds + 60
            minutes = math.ceil((max(budget.elapsed_seconds, budget.seconds) + extra_s) / 60)
            self._context.observer.say(
                f"This run trained nothing: --time {format_duration(budget.seconds)} is too short. "
                f"It is the total over all runs, and {format_duration(budget.elapsed_seconds)} has "
                f"elapsed. To train more, pass --time {format_duration(60 * minutes)} or more."
            )

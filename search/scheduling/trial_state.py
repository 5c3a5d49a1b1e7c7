"""A trial's state, and the tasks and results that the scheduler exchanges with its caller.

All of them are frozen. The scheduler changes a trial by replacing it.
"""

import math
from collections.abc import Mapping, Sequence
from enum import StrEnum, auto
from functools import cached_property

from msgspec import Struct, field

from ...blocks.config import Candidate, Choices
from ...pipelines.models.deployment import AS_TRAINED, DeploymentConfig
from ...pipelines.models.precision import Precision


class TrialState(StrEnum):
    """The stage of a trial in its life cycle."""

    PROPOSED = auto()  # its cost is unknown
    PROFILED = auto()  # within the limits, and not yet trained
    INFEASIBLE = auto()  # over a limit
    RUNNING = auto()  # a profiling or training task is in progress
    PAUSED = auto()  # at a rung, or interrupted before `target_epoch`
    PRUNED = auto()  # its checkpoint is deleted; it restarts only if no better task exists
    COMPLETE = auto()  # scored after the full schedule
    FAILED = auto()


class VariantEstimate(Struct, frozen=True):
    """The cost and the mAP50-95 of a trial's weights at one input size and precision."""

    energy_mj: float
    score: float = 0.0
    constraint_violation: float = 0.0  # the largest fraction by which it exceeds a limit
    fixed_violation: float = 0.0  # the same for the limits that no input size changes

    @property
    def point(self) -> tuple[float, float]:
        return self.energy_mj, self.score

    @property
    def is_feasible(self) -> bool:
        return self.constraint_violation <= 0

    def rescale(self, cost_ratio: float, score: float) -> VariantEstimate:
        """Return the estimate for a variant with `score`, whose costs are `cost_ratio` of these."""
        violation = max((1 + self.constraint_violation) * cost_ratio - 1, self.fixed_violation)
        return VariantEstimate(self.energy_mj * cost_ratio, score, violation, self.fixed_violation)


class CostEstimate(Struct, frozen=True):
    """The cost of a candidate at its cheapest precision, which profiling finds before training."""

    energy_mj: float  # per inference on the target
    epoch_seconds: float
    constraint_violation: float = 0.0  # the largest fraction by which it exceeds a limit
    profiling_seconds: float = 0.0  # worker time that this estimate took
    # Of each precision that is worth deploying, without scores. The default is fp32 alone.
    by_precision: Mapping[Precision, VariantEstimate] = {}


class ScheduledTrial(Struct, frozen=True, eq=False, dict=True):
    """A snapshot of what the scheduler knows about one candidate."""

    candidate: Candidate
    choices: Choices  # its point in the search space; empty for a fixed trial or a continuation
    index: int = -1  # in the scheduler's `trials`; -1 for a draw that is not among them
    is_fixed: bool = False  # gets the full schedule, whatever it scores
    state: TrialState = TrialState.PROPOSED
    cost: CostEstimate | None = None
    scores: Mapping[int, float] = {}  # mAP50-95 by epoch
    target_epoch: int = 0  # of its latest training task
    epochs_done: float = 0.0  # in its checkpoint
    parent: int | None = None  # the index of the trial whose weights it starts from
    size_scores: Mapping[int, float] = {}  # final fp32 mAP50-95 at smaller input sizes
    # The variants that need no task. A value is None if it is as estimated, or its task is running.
    variants: Mapping[DeploymentConfig, VariantEstimate | None] = field(
        default_factory=lambda: {AS_TRAINED: None}
    )

    @property
    def final_score(self) -> float | None:
        return self.scores.get(self.candidate.recipe.epochs)

    @cached_property
    def variant_estimates(self) -> Mapping[DeploymentConfig, VariantEstimate]:
        """Every variant of a complete trial, as measured, or else by an optimistic estimate.

        That estimate has the fp32 score, and the costs of the next larger size scaled by the pixel
        count. Real costs fall more slowly, as part of them is fixed.
        """
        if not (cost := self.cost) or self.final_score is None:
            return {}
        trained_size, estimates = self.candidate.architecture.image_size, {}
        scores = sorted({**self.size_scores, trained_size: self.final_score}.items(), reverse=True)
        fp32 = {Precision.FP32: VariantEstimate(cost.energy_mj, 0, cost.constraint_violation)}
        for precision, larger in (cost.by_precision or fp32).items():
            larger_size = trained_size
            for size, score in scores:
                deployment = DeploymentConfig(size, precision).normalize(trained_size)
                estimate = self.variants.get(deployment)
                estimate = estimate or larger.rescale((size / larger_size) ** 2, score)
                estimates[deployment] = estimate
                if math.isfinite(estimate.energy_mj):
                    larger, larger_size = estimate, size
        return estimates

    @property
    def is_admitted(self) -> bool:
        """Whether it counts towards `--trials`: it is fixed, or its training has started."""
        return self.is_fixed or self.target_epoch > 0

    @property
    def has_failed(self) -> bool:
        return self.state is TrialState.FAILED

    @property
    def is_feasible(self) -> bool:
        """Whether it is known to be within the limits, and has not failed."""
        return self.cost is not None and self.cost.constraint_violation <= 0 and not self.has_failed

    @property
    def energy_mj(self) -> float:
        return self.cost.energy_mj if self.cost else math.inf

    @property
    def epoch_seconds(self) -> float:
        return self.cost.epoch_seconds if self.cost else 0.0

    @property
    def remaining_seconds(self) -> float:
        return self.get_seconds_to(self.candidate.recipe.epochs)

    def get_seconds_to(self, epoch: int) -> float:
        """Return the training time from its checkpoint to `epoch`."""
        return max(epoch - self.epochs_done, 0) * self.epoch_seconds

    def can_finish_in(self, seconds: float) -> bool:
        """Return whether it is feasible, and the rest of its schedule takes at most `seconds`."""
        return self.is_feasible and self.remaining_seconds <= seconds


class ProfileTask(Struct, frozen=True):
    """Measure the energy of trial `index`, and time a few training steps."""

    index: int
    candidate: Candidate


class TrainTask(Struct, frozen=True):
    """Train trial `index` from its checkpoint to `target_epoch`, and score it."""

    index: int
    target_epoch: int


class VariantTask(Struct, frozen=True):
    """Build, score and measure the complete trial `index` as `deployment`."""

    index: int
    deployment: DeploymentConfig


class CostResult(Struct, frozen=True):
    """A `ProfileTask` succeeded."""

    index: int
    cost: CostEstimate


class ScoreResult(Struct, frozen=True):
    """A `TrainTask` succeeded."""

    index: int
    epoch: int
    score: float  # mAP50-95
    epoch_seconds: float | None = None  # replaces the estimate from profiling
    size_scores: Mapping[int, float] = {}  # at smaller input sizes, after the full schedule


class VariantResult(Struct, frozen=True):
    """A `VariantTask` has ended. The default `estimate` stands for a failure."""

    index: int
    deployment: DeploymentConfig
    estimate: VariantEstimate = VariantEstimate(math.inf, constraint_violation=math.inf)


class ProgressResult(Struct, frozen=True):
    """A `TrainTask` has advanced, and is still running."""

    index: int
    epochs_done: float


class CheckpointResult(Struct, frozen=True):
    """An earlier run started the training, and left a checkpoint of `epochs_done` (0 if none)."""

    index: int
    epochs_done: int


class FailureResult(Struct, frozen=True):
    """A task failed, and will not be retried."""

    index: int


type Trials = Sequence[ScheduledTrial]
type Task = ProfileTask | TrainTask | VariantTask
type TaskResult = (
    CostResult | ScoreResult | VariantResult | ProgressResult | CheckpointResult | FailureResult
)

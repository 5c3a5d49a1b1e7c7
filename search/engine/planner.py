"""Chooses the image sizes, the schedule and the recipe that fit a time budget."""

import dataclasses
import functools
import math
import statistics
from collections.abc import Sequence

from msgspec.structs import replace

from ...blocks.config import Candidate
from ...blocks.errors import InputError
from ...blocks.overrides import apply_overrides
from ...pipelines.data.dataset import Dataset
from ...pipelines.data.image_cache import CachedDataset, cache_images
from ...pipelines.training import schedule
from ...pipelines.training.job import measure_seconds_per_image
from ...pipelines.training.sampling import DEFAULT_REPEAT_THRESHOLD
from ...pipelines.utils.formatting import pluralize
from ..config.constraints import Budget, format_duration
from ..config.search_space import Axes, SearchSpace
from ..executors import Executor, JobError
from ..scheduling.config import DEFAULT_CONFIG

TRAINING_FRACTION = 0.8  # of the workers' time; the rest is scoring, exporting and measuring
MAX_TRIAL_FRACTION = 0.6  # of a search's training time, as early rungs run before the longest trial
# A budget is counted in full trainings. Pruning turns each into several trials.
MIN_TRIAL_COUNT = 3  # a budget for fewer is an error
SUFFICIENT_TRIAL_COUNT = 6  # the schedule, and then the image size, is reduced to fit these
TARGET_TRIAL_COUNT = 8  # beyond these, a longer schedule gains more than further candidates do
VARIANT_TRIAL_FACTOR = 2 / 3  # scales those counts if each training serves a range of sizes
SIZE_FRACTIONS = 0.35, 0.5, 0.7, 1  # of the largest image size; each step doubles the pixels
LIMITED_SIZE_FRACTIONS = 0.25, 0.375, 0.5, 0.625, 0.75, 0.875, 1  # to come close to a limit
# The smallest variant: in pixels, and as fractions of the largest size and of the size at which
# the objects become visible.
MIN_VARIANT_SIZE, MIN_VARIANT_FRACTION, MIN_VISIBLE_FRACTION = 64, 1 / 4, 2 / 3
# The schedule exceeds the usual maximum if the budget covers this multiple of the target count.
LONG_SCHEDULE_TRIAL_FACTOR = 2
STRONG_AUGMENTATION: Axes = {"mosaic": (1.0,), "zoom": (0.5,)}
MIN_STRONG_AUGMENTATION_EPOCHS = 100
GPU_BATCH_SIZES = 32, 64  # tried if a schedule has at least MIN_STEP_COUNT steps at that size
MIN_STEP_COUNT = 6_000
MIN_FIRST_RUNG_IMAGE_COUNT = 6_000  # for a rung beyond the usual ones
TIMED_IMAGE_COUNT = 64


def plan_search(
    space: SearchSpace,
    dataset: Dataset,
    budget: Budget,
    executor: Executor,
    size_fractions: Sequence[float] = (1,),
    target_trial_count: int = TARGET_TRIAL_COUNT,
) -> SearchSpace:
    """Return `space` with the sizes, schedule and recipe that the user did not set.

    Args:
        space: The search space. Its starting points are timed to represent all candidates.
        dataset: Its training split is timed, and its objects bound the image size.
        budget: The time and the trial count.
        executor: Runs the timing jobs.
        size_fractions: The image sizes to train at, as fractions of the largest that fits.
        target_trial_count: The number of full trainings to aim for.

    Raises:
        InputError: The time is too short, or no starting point can be trained.
    """
    points = (dict(choices) | {"image_size": 64} for choices in space.get_starting_points())
    candidates = list(dict.fromkeys(apply_overrides(Candidate(), point) for point in points))
    count = int(min(max(target_trial_count, 2 * executor.worker_count), space.size, budget.trials))
    planner = _SearchPlanner(space, candidates, dataset, budget, executor, size_fractions)
    return planner.plan_space(count, min(count, SUFFICIENT_TRIAL_COUNT))


def plan_rows(
    space: SearchSpace,
    rows: Sequence[Candidate],
    dataset: Dataset,
    budget: Budget,
    executor: Executor,
) -> SearchSpace:
    """Like `plan_search`, for `budget.trials` full trainings of `rows` at one image size."""
    count = int(budget.trials)
    return _Planner(space, rows, dataset, budget, executor).plan_space(count, count)


def cache_study_images(dataset: Dataset, space: SearchSpace) -> CachedDataset:
    """Cache `dataset` at the training sizes of `space`, and for validation at every input size."""
    cache_images(dataset, {*space.image_sizes, *space.input_sizes}, ["val"])
    return cache_images(dataset, space.image_sizes)


@dataclasses.dataclass
class _Planner:
    """Plans one image size and one schedule."""

    space: SearchSpace
    candidates: Sequence[Candidate]  # representative of all that will be trained
    dataset: Dataset
    budget: Budget
    executor: Executor
    size_fractions: Sequence[float] = (1,)
    max_trial_fraction = 1.0  # of the training time

    def __post_init__(self) -> None:
        self._image_count = len(self.dataset.splits["train"])
        self._size_range = schedule.get_image_size_range(self.dataset)
        self._get_epoch_seconds = functools.cache(self._measure_epoch_seconds)

    def plan_space(self, target_count: int, sufficient_count: int) -> SearchSpace:
        epochs = self.space.epochs if "epochs" in self.space.axes else None
        if not (sizes := self.space.image_sizes):
            size = self._choose_size(target_count, sufficient_count, epochs)
            self._check_min_trials(size, min(sufficient_count, MIN_TRIAL_COUNT), epochs)
            sizes = tuple(self._list_sizes(size))
        # Before the epochs are chosen, as decoding a large dataset takes part of the budget.
        axes = self.space.axes | self._get_size_axes(sizes[-1]) | {"image_size": sizes}
        cache_study_images(self.dataset, replace(self.space, axes=axes))
        epochs = epochs or self._choose_epochs(sizes[-1], target_count, sufficient_count)
        if self.budget.has_time_limit:
            seconds = epochs * min(self._get_epoch_seconds(sizes[-1])) / TRAINING_FRACTION
            reason = f"One trial of {pluralize(epochs, 'epoch')} at {sizes[-1]} px needs"
            self._check_time(seconds, reason, "a lower --epochs or --image-size")
        return replace(self.space, axes=axes | {"epochs": (epochs,)})

    def _get_size_axes(self, size: int) -> Axes:
        """Return the axes that follow from `size` as the largest image size."""
        return {"image_size": (size,)}

    def _choose_size(self, target_count: int, sufficient_count: int, epochs: int | None) -> int:
        if not self.budget.has_time_limit:
            return self._size_range[-1]
        short_epochs = epochs or schedule.get_recommended_epochs(self._image_count) / 2
        return self._find_largest_size(self._size_range, sufficient_count, short_epochs)

    def _list_sizes(self, max_size: int) -> Sequence[int]:
        sizes = {32 * round(fraction * max_size / 32) for fraction in self.size_fractions}
        return sorted(size for size in sizes if size >= self._size_range[0])

    def _find_largest_size(self, sizes: Sequence[int], trial_count: int, epochs: float) -> int:
        # Search upwards, since a single training step at too large a size can take minutes.
        size = sizes[0]
        while larger := [other for other in sizes if other > size]:
            headroom = self._compute_affordable_epochs(size, trial_count) / epochs
            if affordable := [other for other in larger if other <= size * math.sqrt(headroom)]:
                size = affordable[-1]
            # Overhead dominates at small sizes, so the time may grow slower than the pixel count.
            elif headroom > 1 and self._compute_affordable_epochs(larger[0], trial_count) >= epochs:
                size = larger[0]
            else:
                break
        return size

    def _choose_epochs(self, size: int, target_count: int, sufficient_count: int) -> int:
        max_epochs = schedule.get_max_epochs(self._image_count)
        if not self.budget.has_time_limit:
            return max_epochs
        options = (  # fewer trials are accepted only to reach these schedules
            (target_count, max_epochs),
            (sufficient_count, schedule.get_recommended_epochs(self._image_count)),
            (MIN_TRIAL_COUNT, schedule.get_min_epochs(self._image_count)),
        )
        epochs = max(min(self._compute_affordable_epochs(size, n), cap) for n, cap in options)
        return min(max(int(epochs), 1), max_epochs)

    def _check_min_trials(self, size: int, trial_count: int, epochs: int | None) -> None:
        epochs = epochs or schedule.get_min_epochs(self._image_count)
        if self.budget.has_time_limit:
            trials = f"{pluralize(trial_count, 'trial')} of {pluralize(epochs, 'epoch')}"
            reason = f"The objects need {size} px to be visible, and {trials} at that size need"
            seconds = epochs * self._estimate_seconds_per_epoch(size, trial_count)
            self._check_time(seconds, reason, "an explicit --image-size")

    def _check_time(self, seconds: float, reason: str, remedy: str) -> None:
        if seconds > self.budget.get_remaining_seconds():
            minutes = math.ceil(1.2 * (seconds + self.budget.elapsed_seconds) / 60)
            raise InputError(
                f"--time {format_duration(self.budget.seconds)} is too short. {reason} --time "
                f"{format_duration(60 * minutes)} on {self.executor.device}. "
                f"Pass that, a faster --device, or {remedy}."
            )

    def _compute_affordable_epochs(self, size: int, trial_count: int) -> float:
        seconds = self._estimate_seconds_per_epoch(size, trial_count)
        return max(self.budget.get_remaining_seconds(), 0) / seconds

    def _estimate_seconds_per_epoch(self, size: int, trial_count: float) -> float:
        """Return the wall time that one more epoch in each trial's schedule adds to the study."""
        seconds = self._get_epoch_seconds(size)
        if "min_image_size" in self._get_size_axes(size):
            trial_count *= VARIANT_TRIAL_FACTOR
        parallel = trial_count * statistics.mean(seconds) / self.executor.worker_count
        return max(parallel, max(seconds) / self.max_trial_fraction) / TRAINING_FRACTION

    def _measure_epoch_seconds(self, size: int) -> list[float]:
        """Time the candidates that can train at `size`. The others will fail as trials."""
        labeled = [sample for sample in self.dataset.splits["train"] if not sample.crowd.all()]
        splits = {"train": labeled[:: math.ceil(len(labeled) / TIMED_IMAGE_COUNT)]}
        fingerprint = f"{self.dataset.fingerprint}-few"
        subset = dataclasses.replace(self.dataset, splits=splits, fingerprint=fingerprint)
        data, device = cache_images(subset, [size], ["train"]), self.executor.device
        choices = {key: axis[0] for key, axis in self._get_size_axes(size).items()}
        calls = [(apply_overrides(c, choices), data, device) for c in self.candidates]
        jobs = self.executor.map(measure_seconds_per_image, calls)
        if not (timed := [job for job in jobs if not isinstance(job.exception(), JobError)]):
            raise InputError(f"The first training step at {size} px failed: {jobs[0].exception()}")
        return [self._image_count * job.result() for job in timed]


class _SearchPlanner(_Planner):
    """Also plans the variants' sizes, and scales a search up if its time budget is ample."""

    max_trial_fraction = MAX_TRIAL_FRACTION

    def plan_space(self, target_count: int, sufficient_count: int) -> SearchSpace:
        space = super().plan_space(target_count, sufficient_count)
        space = replace(space, axes={"repeat_threshold": (DEFAULT_REPEAT_THRESHOLD,)} | space.axes)
        if "epochs" in self.space.axes or not self.budget.has_time_limit:
            return space
        size, trial_count = space.image_sizes[-1], LONG_SCHEDULE_TRIAL_FACTOR * target_count
        epochs = int(self._compute_affordable_epochs(size, trial_count))
        epochs = min(epochs, schedule.get_long_epochs(self._image_count))
        return self._apply_long_schedule(space, epochs) if epochs > space.epochs else space

    def _apply_long_schedule(self, space: SearchSpace, epochs: int) -> SearchSpace:
        """Return `space` with a long schedule of `epochs`, and what suits that schedule."""
        image_count, recipe = epochs * self._image_count, {}
        if epochs >= MIN_STRONG_AUGMENTATION_EPOCHS:
            recipe |= STRONG_AUGMENTATION
        for batch_size in GPU_BATCH_SIZES if self.executor.device.startswith("cuda") else ():
            if image_count >= MIN_STEP_COUNT * batch_size:
                recipe["batch_size"] = (batch_size,)
        rung_count, factor = space.rung_count, DEFAULT_CONFIG.reduction_factor
        while factor**rung_count <= min(epochs, image_count / MIN_FIRST_RUNG_IMAGE_COUNT):
            rung_count += 1
        axes = space.axes | {k: v for k, v in recipe.items() if k not in space.axes}
        starts = space.starts + space.large_starts
        return replace(
            space, axes=axes | {"epochs": (epochs,)}, rung_count=rung_count, starts=starts
        )

    def _get_size_axes(self, size: int) -> Axes:
        axes, requested = super()._get_size_axes(size), self.space.image_sizes
        if own := self.space.axes.get("min_image_size"):
            return axes | {"min_image_size": own}
        if len(requested) == 1 or not self.space.varies_size:
            return axes
        if requested:
            return axes | {"min_image_size": requested[:1]}
        bounds = MIN_VARIANT_FRACTION * size, MIN_VISIBLE_FRACTION * self._size_range[0]
        return axes | {"min_image_size": (int(max(MIN_VARIANT_SIZE, *bounds)),)}

    def _choose_size(self, target_count: int, sufficient_count: int, epochs: int | None) -> int:
        size = super()._choose_size(target_count, sufficient_count, epochs)
        if size < self._size_range[-1] or not self.budget.has_time_limit:
            return size
        sizes = schedule.get_image_size_range(self.dataset, schedule.LONG_UPPER_SIZE)
        epochs = max(epochs or 0, schedule.get_max_epochs(self._image_count))
        return self._find_largest_size(sizes[sizes.index(size) :], target_count, epochs)

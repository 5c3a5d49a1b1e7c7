"""Means over seeds, with 95% confidence intervals from Student's t distribution."""

import math
import statistics
from collections.abc import Collection, Hashable, Mapping
from typing import NamedTuple

ValuesBySeed = Mapping[Hashable, float]


class MeanEstimate(NamedTuple):
    """A sample mean with its sample count and 95% confidence interval."""

    value: float
    sample_count: int
    interval: tuple[float, float] | None  # None with one seed

    def differs_from(self, value: float) -> bool | None:
        """Return whether `value` is outside the interval, or None if there is no interval."""
        return self.interval and not self.interval[0] <= value <= self.interval[1]


def estimate_mean(values: Collection[float]) -> MeanEstimate | None:
    """Return the mean of `values` with its interval, or None if `values` is empty."""
    if not values:
        return None
    mean, seeds = statistics.fmean(values), len(values)
    if seeds == 1:
        return MeanEstimate(mean, seeds, None)
    from scipy.special import stdtrit  # too slow to import for commands that only list results

    margin = float(stdtrit(seeds - 1, 0.975)) * statistics.stdev(values) / math.sqrt(seeds)
    return MeanEstimate(mean, seeds, (mean - margin, mean + margin))


def estimate_paired_difference(values: ValuesBySeed, baseline: ValuesBySeed) -> MeanEstimate | None:
    """Return the mean of `values` minus `baseline` over their common seeds, or None if none."""
    return estimate_mean([values[seed] - baseline[seed] for seed in values if seed in baseline])


def estimate_paired_ratio(values: ValuesBySeed, baseline: ValuesBySeed) -> MeanEstimate | None:
    """Return the geometric mean of `values` over `baseline`, paired by seed.

    The interval is computed on logarithms, so it is positive. Values of 0 or less are ignored.
    """
    logs = ({seed: math.log(v) for seed, v in s.items() if v > 0} for s in (values, baseline))
    if not (mean := estimate_paired_difference(*logs)):
        return None
    interval = mean.interval and (math.exp(mean.interval[0]), math.exp(mean.interval[1]))
    return MeanEstimate(math.exp(mean.value), mean.sample_count, interval)

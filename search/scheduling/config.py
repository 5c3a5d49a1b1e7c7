"""The scheduler's tuning values."""

from msgspec import Struct

from ..config.search_space import SearchSpace


class SchedulerConfig(Struct, frozen=True, kw_only=True):
    """Tuning values of the scheduler. The defaults were chosen with `benchmarks/replay.py`.

    The surrogate models natural logarithms, so a standard deviation (`*_std`) of 0.15 is about
    15% of a score or a cost. The fidelity gap of a score is log(full epochs / trained epochs).

    Attributes:
        rung_count: Number of times that a trial is scored, if it completes.
        reduction_factor: Ratio between the epochs of two consecutive rungs.
        inherited_epoch_fraction: Fraction of the full schedule for a trial that inherits weights.
        continuation_time_fraction: The last part of the time budget, in which the best trials are
            trained further.
        continuation_epoch_range: The shortest and the longest continuation, in full schedules.
        first_continuation_fraction: A continuation's part of the time left, if others wait.
        min_variant_gain: A variant is built only if it may add this much mAP50-95 to the front.
        deadline_margin: A training is urgent if less than this multiple of its duration is left.
        prune_energy_margin: Fraction by which a trial's energy is lowered for the pruning test.
        prune_score_margin: Standard deviations by which its score is raised for that test.
        reference_energy_factor: The hypervolume's reference energy over the highest energy.
        random_startup_count: Observations before TPE replaces uniformly random draws.
        refit_fraction: Growth in the number of results after which TPE gets new estimates. This
            bounds the total cost of refitting in a long study.
        max_draw_attempts: Duplicate draws in a row before the space is enumerated instead.
        max_enumerated_count: Points that this enumeration visits at most.
        draws_per_proposal: Candidates drawn for each one profiled, divided by the worker count.
        max_pending_draws: Number of the most recent draws that the acquisition function ranks.
        profiling_time_fraction: Profiling time allowed, as a fraction of the training time.
        profiling_advance_fraction: Fraction of the remaining worker time that already counts as
            training time for that allowance, because costs are most informative early.
        max_infeasible_count: Untrainable proposals in a row after which proposing stops.
        severe_violation: If every constraint violation exceeds this, a third as many suffice.
        score_offset: Added to mAP50-95 before the logarithm, as scores near 0 are mostly noise.
        main_effect_std: Prior standard deviation of one hyperparameter's effect.
        interaction_std: Prior standard deviation of the interactions between hyperparameters.
        residual_std: Prior standard deviation of what no other candidate shares.
        energy_slope_std: Prior standard deviation of the slope of log score over log energy.
        inheritance_std: Prior standard deviation of the effect of inherited weights.
        size_score_slope: Prior loss in log score at half the largest input size.
        size_cost_exponent: Prior exponent of energy and training time in the input size.
        growth_mean: Prior mean of the slope of log score over log epochs.
        growth_std: Prior standard deviation of that slope.
        noise_std: Observation noise of a final score.
        noise_std_per_gap: Additional observation noise per unit of fidelity gap.
        fidelity_length_scale: Fidelity gap over which effects decorrelate by a factor of e.
        cost_optimism: Standard deviations by which an unmeasured cost is lowered, because
            profiling reveals it quickly.
        min_success_probability: Lower probabilities count as 0. Otherwise a choice that always
            fails would stay attractive, because its score stays uncertain.
        max_observed_trials: Trials that the surrogate is fitted to. The fit takes cubic time.
    """

    rung_count: int = 3
    reduction_factor: int = 3
    inherited_epoch_fraction: float = 0.5
    continuation_time_fraction: float = 0.35
    continuation_epoch_range: tuple[float, float] = (0.4, 5.0)
    first_continuation_fraction: float = 0.6
    min_variant_gain: float = 0.005
    deadline_margin: float = 1.25
    prune_energy_margin: float = 0.05
    prune_score_margin: float = 1.5
    reference_energy_factor: float = 2.0

    random_startup_count: int = 6
    refit_fraction: float = 0.02
    max_draw_attempts: int = 6
    max_enumerated_count: int = 5_000
    draws_per_proposal: int = 16
    max_pending_draws: int = 256
    profiling_time_fraction: float = 0.12
    profiling_advance_fraction: float = 0.3
    max_infeasible_count: int = 30
    severe_violation: float = 2.0

    score_offset: float = 0.02
    main_effect_std: float = 0.15
    interaction_std: float = 0.15
    residual_std: float = 0.06
    energy_slope_std: float = 0.2
    inheritance_std: float = 0.1
    size_score_slope: float = 0.25
    size_cost_exponent: float = 1.8
    growth_mean: float = 0.6
    growth_std: float = 0.2
    noise_std: float = 0.03
    noise_std_per_gap: float = 0.055
    fidelity_length_scale: float = 6.0
    cost_optimism: float = 2.0
    min_success_probability: float = 0.2
    max_observed_trials: int = 300

    def get_rungs(self, epochs: int) -> list[int]:
        """Return the ascending epochs at which a trial with a schedule of `epochs` is scored."""
        divisors = (self.reduction_factor**rung for rung in range(self.rung_count))
        return sorted({max(1, round(epochs / divisor)) for divisor in divisors})


DEFAULT_CONFIG = SchedulerConfig()


def get_planned_config(space: SearchSpace) -> SchedulerConfig:
    """Return the tuning values for a study whose plan has `space`."""
    return SchedulerConfig(rung_count=space.rung_count)

"""What differs between a search and a study of fixed trials."""

from msgspec import Struct


class StudyPolicy(Struct, frozen=True, kw_only=True):
    """How a study is run and analyzed. It is derived from the stored `Plan.kind`.

    Attributes:
        prunes: The scheduler proposes trials and prunes them at rungs. Otherwise the trials are
            fixed, and each one is trained to the end and scored along its full learning curve.
        stops_for_time: `--time` is a deadline. Otherwise it only sets the planned schedule.
        quantizes: The contenders for the front get INT8 variants.
        has_baselines: The paper's first and last rows are measured for comparison.
        recommends: Single models are recommended. Otherwise rows are compared across seeds.
        measures_all_trials: All complete trials are measured precisely, not only those near the
            front.
    """

    prunes: bool = False
    stops_for_time: bool = False
    quantizes: bool = False
    has_baselines: bool = False
    recommends: bool = False
    measures_all_trials: bool = False


SEARCH = StudyPolicy(
    prunes=True, stops_for_time=True, quantizes=True, has_baselines=True, recommends=True
)
FIXED_TRIALS = StudyPolicy(measures_all_trials=True)

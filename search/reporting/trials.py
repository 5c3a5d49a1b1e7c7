"""What the variants of one trial share: its description, its parent and its color in charts."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from ..analysis.descriptions import describe_candidate
from ..analysis.results import Result
from ..storage.schema import Plan
from ..storage.study_storage import StudyStorage
from .style import TRIAL_COLORS


class TrialSummary(NamedTuple):
    """A trial as it was trained."""

    number: int
    row: str | None
    description: str  # with the trained size
    parent: int | None
    is_continuation: bool  # trains the whole of its parent further
    epochs: int  # its own, up to its last score
    inherited_epochs: int  # of all its ancestors
    params: int | None

    @property
    def origin(self) -> str | None:
        """How it uses its parent, such as `continues 2`, or None if it has no parent."""
        if self.parent is None:
            return None
        return f"{'continues' if self.is_continuation else 'backbone of'} {self.parent}"


def group_by_trial(results: Iterable[Result]) -> dict[int, list[Result]]:
    """Return `results` by trial number, in their order. Untrained baselines are omitted."""
    groups = defaultdict(list)
    for result in results:
        if result.trial is not None:
            groups[result.trial].append(result)
    return dict(groups)


def summarize_trials(study: StudyStorage, results: Iterable[Result]) -> dict[int, TrialSummary]:
    """Return the summary of each trial of `study` that is among `results`, by ascending number."""
    records, summaries = study.read_trials(), {}
    for number, (result, *_) in sorted(group_by_trial(results).items()):
        parent = records[number].parent
        summaries[number] = TrialSummary(
            number=number,
            row=result.row,
            description=describe_candidate(replace(result, input_size=None)),
            parent=parent,
            is_continuation=parent is not None and not records[number].choices,
            epochs=result.epochs or 0,
            inherited_epochs=0 if parent is None else study.count_lineage_epochs(parent),
            params=result.params,
        )
    return summaries


def has_excluded_precision(result: Result, plan: Plan) -> bool:
    """Return whether `result` is infeasible because `plan` requires another precision."""
    is_other_precision = plan.precision not in (None, result.dtype) and result.provider == "cpu"
    return is_other_precision and result.within_limits is False


def assign_trial_colors(results: Sequence[Result]) -> dict[int, str]:
    """Return a color for each trial that has variants and a front point, by ascending number.

    If `TRIAL_COLORS` has too few, the trials with the fewest front points get none.
    """
    with_variants = {result.trial for result in results if result.point and result.is_variant}
    counts = Counter(r.trial or 0 for r in results if r.pareto and r.trial in with_variants)
    numbers = sorted(number for number, _ in counts.most_common(len(TRIAL_COLORS)))
    return dict(zip(numbers, TRIAL_COLORS, strict=False))

"""An ablation's best rows, by their means over seeds. The best single trial may be chance."""

from collections.abc import Sequence
from typing import NamedTuple

from msgspec.structs import replace

from ...pipelines.utils.formatting import pluralize
from ..ablation.rows import AblationRow
from ..analysis.descriptions import describe_ratio
from ..analysis.recommendation import has_learned
from ..analysis.results import Result, select_nondominated
from .formatting import format_points

SIGNIFICANCE_PHRASES = {
    True: "which is significant across seeds",
    False: "which is within noise",
    None: "and one seed cannot separate that from noise",
}


class RowSummary(NamedTuple):
    """One card of the report. `reasons` are whole sentences."""

    title: str
    result: Result
    reasons: list[str]


def compute_mean_results(rows: Sequence[AblationRow]) -> list[Result]:
    """Return a result for each scored row of `rows`, with its mean and interval over seeds."""
    results = []
    for row in rows:
        if row.finished and row.finished[0].point:
            fields = {}
            for key in "map50_95", "test_map50_95":
                mean = row.estimate_mean(key)
                fields |= {key: mean and mean.value, f"{key}_interval": mean and mean.interval}
            results.append(replace(row.finished[0], model=row.name, **fields))
    front = {result.model for result in select_nondominated(results)}
    return [replace(result, pareto=result.model in front) for result in results]


def summarize_best_rows(rows: Sequence[AblationRow]) -> list[RowSummary]:
    """Summarize the two ends of the Pareto front of `rows`, against the baseline and each other."""
    if not (front := select_nondominated(list(filter(has_learned, compute_mean_results(rows))))):
        return []
    ends = {"Most accurate on average": front[-1], "Least energy": front[0]}
    if len(front) == 1:
        ends = {"Most accurate on average, at the least energy": front[0]}
    by_name = {row.name: row for row in rows}
    compared_names = dict.fromkeys([rows[0].name, *(result.model for result in ends.values())])

    def list_reasons(row: AblationRow) -> list[str]:
        others = [by_name[name] for name in compared_names if name != row.name]
        comparisons = filter(None, (_compare_rows(row, other) for other in others))
        return [f"Its score is from {pluralize(len(row.finished), 'seed')}.", *comparisons]

    return [RowSummary(title, r, list_reasons(by_name[r.model])) for title, r in ends.items()]


def _compare_rows(row: AblationRow, other: AblationRow) -> str | None:
    ratio, difference = (
        row.estimate_ratio(other, "energy_mj"),
        row.estimate_difference(other, "map50_95"),
    )
    if not (ratio and difference):
        return None
    significance = SIGNIFICANCE_PHRASES[difference.differs_from(0)]
    return (
        f"It takes {describe_ratio(ratio.value)} the energy of {other.name}. "
        f"Its accuracy differs by {format_points(difference.value)} points, {significance}."
    )

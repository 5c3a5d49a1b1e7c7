"""The content and geometry of a Pareto chart, independent of the library that draws it."""

import math
from collections.abc import Collection, Sequence
from enum import StrEnum
from itertools import compress

from ..analysis.pareto import Point, compute_pareto_mask
from ..analysis.results import Result
from ..storage.schema import Plan
from .style import ACCENT_COLOR, FRONT_COLOR, LIMIT_COLOR, MUTED_COLOR, OTHER_COLOR
from .trials import assign_trial_colors, group_by_trial, has_excluded_precision

LABEL_SPACING = 0.09, 0.07  # as fractions of the chart's width and height
MAX_CURVE_LABELS = 8
CURVE_MARKER_SCALE = 0.8  # of the diameters in `MARKERS`, in a chart that has curves


class Series(StrEnum):
    """The legend's entries, in drawing order."""

    DOMINATED = "Dominated"
    OTHER_PRECISION = "Other precision"
    OVER_LIMIT = "Over a limit"
    BASELINE = "Baseline"
    FRONT = "Pareto front"


# Fill color, edge color and diameter in pixels.
MARKERS = {
    Series.DOMINATED: (OTHER_COLOR, "white", 8),
    Series.OTHER_PRECISION: ("white", MUTED_COLOR, 7),
    Series.OVER_LIMIT: ("white", LIMIT_COLOR, 7),
    Series.BASELINE: (ACCENT_COLOR, "white", 10),
    Series.FRONT: (FRONT_COLOR, "white", 11),
}


class ParetoLayout:
    """mAP50-95 against one cost on a logarithmic axis.

    A trial with variants is one curve through its input sizes, each in its cheaper precision. If
    the trial has no front point, only the most accurate point of its curve has a marker.

    Args:
        results: At least one must be fully trained. Pruned and failed trials are omitted.
        cost_key: The field of `Result` on the x axis.
        plan: The plan of their study.
        limit: The user's limit on this cost.
        recommended: The MODEL names that always have a marker, and are labeled first.

    Attributes:
        trained: The results that are drawn as markers.
        curves: By trial number, the results on each curve of two or more points, by input size.
        colors: By trial number, the colors of the trials that have variants and a front point.
        untrained: Baselines that have a cost but no score.
    """

    def __init__(
        self,
        results: Sequence[Result],
        cost_key: str,
        plan: Plan,
        limit: float | None = None,
        recommended: Collection[str] = (),
    ) -> None:
        self.cost_key, self.limit = cost_key, limit
        self._plan, self._recommended = plan, recommended
        self._finished = [result for result in results if result.point]
        self.colors = assign_trial_colors(self._finished)
        self.curves: dict[int, list[Result]] = {}
        marked = {r.model for r in self._finished if r.pareto or self._is_named(r)}
        for trial, variants in group_by_trial(self._finished).items():
            if len(curve := self._select_curve(variants)) > 1:
                self.curves[trial] = curve
            if not any(result.pareto for result in variants):
                curve = [max(curve, key=lambda result: result.map50_95 or 0)]
            marked.update(result.model for result in curve)
        self.trained = [r for r in self._finished if r.model in marked or r.model in recommended]
        self.untrained = [r for r in results if r.status == "measured" and r.trial is None]
        drawn = [*self.trained, *(result for curve in self.curves.values() for result in curve)]
        costs = [self.get_point(result)[0] for result in drawn + self.untrained]
        costs += [limit] if limit else []
        scores = [y for r in drawn for y in r.map50_95_interval or [r.map50_95 or 0]]
        margin = 0.1 * max(max(scores) - min(scores), 0.05)
        # A variant's label needs about a tenth of the width to the left of its point.
        left_factor = 1.6 * (max(costs) / min(costs)) ** (0.07 if self.colors else 0)
        self.x_range = min(costs) / left_factor, max(costs) * 1.4
        self.y_range = max(min(scores) - margin, -0.005), max(scores) + margin

    def get_point(self, result: Result) -> Point:
        return getattr(result, self.cost_key), result.map50_95 or 0.0

    def get_curve(self, trial: int) -> list[Result]:
        """Return the curve of `trial`, or its markers if it has only one input size."""
        return self.curves.get(trial) or [r for r in self.trained if r.trial == trial]

    def get_marker(self, result: Result) -> tuple[str, str, float]:
        """Return the fill color, edge color and diameter of `result`. Colors identify trials."""
        series = self._get_series(result)
        color, edge_color, size = MARKERS[series]
        if trial_color := self.colors.get(result.trial or 0):
            if series is Series.FRONT:
                color = trial_color
            elif series is Series.DOMINATED:
                color, edge_color, size = "white", trial_color, size - 2
        return color, edge_color, size * CURVE_MARKER_SCALE if self.curves else size

    def get_label_color(self, result: Result) -> str:
        return self.colors.get(result.trial or 0, FRONT_COLOR) if result.pareto else MUTED_COLOR

    def group_by_series(self) -> dict[Series, list[Result]]:
        """Return the trained results of each series that has any."""
        groups = {s: [r for r in self.trained if self._get_series(r) is s] for s in Series}
        return {series: group for series, group in groups.items() if group}

    def compute_steps(self) -> list[Point]:
        """Return the corners of the step line that gives the best feasible score at each cost."""
        feasible = (r for r in self._finished if r.within_limits is not False)
        points = sorted(self.get_point(r) for r in feasible if not r.is_user_baseline)
        steps = list(compress(points, compute_pareto_mask(points)))
        return steps + [(self.limit or self.x_range[1], score) for _, score in steps[-1:]]

    def compute_ticks(self) -> list[float]:
        left, right = self.x_range
        ratio = right / left
        mantissas = (1, 3) if ratio > 300 else (1, 2, 5) if ratio > 12 else (1, 1.5, 2, 3, 5, 7)
        exponents = range(math.floor(math.log10(left)), math.ceil(math.log10(right)))
        return [mantissa * 10.0**exponent for exponent in exponents for mantissa in mantissas]

    def select_labeled(self) -> list[Result]:
        """Return the results to label, without overlapping labels.

        The user's baselines come first, then recommended models, named rows, and front members by
        descending score. Of a curve, only the most accurate front member and the front's cheapest
        are labeled.
        """
        (left, right), (bottom, top) = self.x_range, self.y_range
        front = sorted((r for r in self.trained if r.pareto), key=lambda r: -(r.map50_95 or 0))
        if self.curves:
            front = [*front[-1:], *(members[0] for members in group_by_trial(front).values())]
        candidates = [result for result in self.trained if result.is_user_baseline]
        candidates += [result for result in self.trained if result.model in self._recommended]
        candidates += sorted(filter(self._is_named, self.trained), key=lambda r: -(r.map50_95 or 0))
        selected, positions = [], []
        for result in candidates + front:
            cost, score = self.get_point(result)
            x, y = math.log(cost) / math.log(right / left), score / (top - bottom)
            dx, dy = LABEL_SPACING
            if all(abs(x - a) > dx or abs(y - b) > dy for a, b in positions):
                selected.append(result)
                positions.append((x, y))
        return selected[:MAX_CURVE_LABELS] if self.curves else selected

    def _select_curve(self, variants: Sequence[Result]) -> list[Result]:
        """Return one of `variants` per input size: the cheapest in a precision of the plan."""
        allowed = [r for r in variants if not has_excluded_precision(r, self._plan)] or variants
        ranked = sorted(allowed, key=lambda r: (r.input_size or 0, -(r.energy_mj or 0)))
        return list({result.input_size: result for result in ranked}.values())

    @staticmethod
    def _is_named(result: Result) -> bool:
        return bool(result.row) and not result.is_variant

    def _get_series(self, result: Result) -> Series:
        if result.pareto:
            return Series.FRONT
        if has_excluded_precision(result, self._plan):
            return Series.OTHER_PRECISION
        if result.within_limits is False:
            return Series.OVER_LIMIT
        is_baseline = self._is_named(result) and self._plan.policy.has_baselines
        return Series.BASELINE if is_baseline else Series.DOMINATED

"""The report's interactive Pareto charts, one for each cost."""

import math
from collections.abc import Collection, Sequence

from ...pipelines.energy import TargetInfo
from ...pipelines.models.precision import Precision
from ..analysis.descriptions import get_energy_label
from ..analysis.results import Result
from ..config.constraints import UNITS, Limits
from ..storage.schema import Plan
from .formatting import (
    format_choices,
    format_deployment,
    format_number,
    format_short_name,
    format_trial_name,
)
from .pareto_layout import MARKERS, ParetoLayout, Series
from .plotly_figures import Figure, Trace, build_axis, build_figure, build_line, escape_text
from .style import ACCENT_COLOR, FRONT_COLOR, LIMIT_COLOR, OTHER_COLOR

ERROR_BAR_STYLE = {"color": "rgba(93, 104, 117, 0.45)", "thickness": 1, "width": 0}
LABEL_STYLE = {"xanchor": "right", "yanchor": "bottom", "xshift": -2, "showarrow": False}
LEGEND = {"orientation": "h", "x": 0, "y": 1, "yanchor": "bottom", "traceorder": "reversed"}


def build_front_charts(
    results: Sequence[Result],
    plan: Plan,
    target: TargetInfo,
    limits: Limits,
    y_title: str,
    recommended: Collection[str] = (),
) -> dict[str, Figure]:
    """Return a chart for each cost that all of `results` have, by the name of its tab.

    `recommended` are the MODEL names to label first.
    """
    shown = [result for result in results if result.point or result.status == "measured"]
    if not any(result.point for result in shown):
        return {}
    tooltips = {result.model: _format_tooltip(result, plan) for result in shown}
    energy = get_energy_label(target.energy_source)
    frame_size = next((result.frame_size for result in shown if result.frame_size), None)
    # For each field of `Result`: its tab, its axis title, and the field of `Limits` that applies.
    axes = {
        "energy_mj": ("Energy", f"{energy} of the network, mJ", not frame_size and "energy_mj"),
        "latency_ms": ("Latency", "Latency of the network, ms", not frame_size and "latency_ms"),
        "frame_mj": ("Frame energy", f"{energy}, mJ per {frame_size} frame", "energy_mj"),
        "frame_ms": ("Frame latency", f"Latency, ms per {frame_size} frame", "latency_ms"),
        "params": ("Parameters", "Parameters", "params"),
        "gflops": ("GFLOPs", "GFLOPs", False),
    }
    charts = {}
    for key, (tab, x_title, limit_key) in axes.items():
        if all(getattr(result, key) for result in shown):
            layout = ParetoLayout(shown, key, plan, limits.active.get(limit_key), recommended)
            traces = _build_traces(layout, tooltips, UNITS.get(limit_key))
            x_axis = build_axis(
                f"{x_title} (log scale)",
                type="log",
                range=list(map(math.log10, layout.x_range)),
                tickvals=layout.compute_ticks(),
                tickformat="~s" if key == "params" else "~r",
            )
            y_axis, labels = build_axis(y_title, range=layout.y_range), _build_labels(layout)
            charts[tab] = build_figure(traces, x_axis, y_axis, legend=LEGEND, annotations=labels)
    return charts


def _format_tooltip(result: Result, plan: Plan) -> str:
    lines = ["Measured, but not fully trained"]
    if result.map50_95 is not None:
        interval = result.map50_95_interval
        interval_text = " ({:.3f} to {:.3f})".format(*interval) if interval else ""
        lines = [f"mAP50-95 {result.map50_95:.3f}{interval_text}"]
    energy, latency = (format_number(x or 0) for x in (result.energy_mj, result.latency_ms))
    lines.append(f"{energy} mJ ({result.energy_source}), {latency} ms")
    if result.frame_mj and result.frame_ms:
        energy, latency = map(format_number, (result.frame_mj, result.frame_ms))
        lines.append(f"{energy} mJ, {latency} ms per {result.frame_size} frame")
    if plan.kind == "study" and result.trial is not None:
        origin = f", from the weights of {result.parent}" if result.parent else ""
        lines[:0] = result.model, f"{format_deployment(result)}{origin}"
    lines += [f"{key}: {value}" for key, value in format_choices(result, plan).items()]
    return f"<b>{escape_text(format_trial_name(result))}</b><br>{escape_text(*lines)}"


def _build_traces(layout: ParetoLayout, tooltips: dict[str, str], unit: str | None) -> list[Trace]:
    (_, right), (bottom, top) = layout.x_range, layout.y_range
    step_width = 0 if layout.curves else 1.5  # its steps would hide the curves
    traces = [
        build_line(layout.compute_steps(), color=FRONT_COLOR, width=step_width, shape="hv")
        | {"fill": "tozeroy", "fillcolor": f"{FRONT_COLOR}0d", "showlegend": False}
    ]
    # An untrained baseline has no score, so it is a vertical line, with points to hover on.
    for index, result in enumerate(layout.untrained):
        points = [(layout.get_point(result)[0], bottom + i / 8 * (top - bottom)) for i in range(9)]
        traces.append(
            build_line(points, tooltips[result.model], color=ACCENT_COLOR, width=1, dash="dot")
            | {"name": "Baseline, not trained", "legendgroup": "untrained", "showlegend": not index}
        )
    if limit := layout.limit:
        corners = [(limit, -1), (limit, 2), (2 * right, 2), (2 * right, -1)]
        traces.append(
            build_line(corners, color=LIMIT_COLOR, width=1, dash="dash")
            | {"name": f"Limit: {format_number(limit)} {unit}"}
            | {"fill": "toself", "fillcolor": f"{LIMIT_COLOR}0a"}
        )
    traces += _build_curves(layout)
    # Among curves, only labeled points have error bars.
    with_bars = {r.model for r in (layout.select_labeled() if layout.curves else layout.trained)}
    for series, results in layout.group_by_series().items():
        costs, scores = zip(*map(layout.get_point, results), strict=True)
        colors, edge_colors, sizes = zip(*map(layout.get_marker, results), strict=True)
        if not layout.curves and not layout.colors:
            colors, edge_colors, sizes = MARKERS[series]
        symbols = ["diamond" if r.dtype == Precision.INT8 else "circle" for r in results]
        edge = {"color": edge_colors, "width": 1}
        trace = {"name": series, "x": costs, "y": scores, "mode": "markers", "hoverinfo": "text"}
        trace["marker"] = {"symbol": symbols, "color": colors, "size": sizes, "line": edge}
        if layout.colors:
            trace["marker"]["opacity"] = 1  # Plotly's default with a list of sizes is 0.7
            # Their markers have the colors of the curves' legend entries.
            trace["showlegend"] = series not in (Series.FRONT, Series.DOMINATED)
        trace["hovertext"] = [tooltips[result.model] for result in results]
        intervals = [r.map50_95_interval if r.model in with_bars else None for r in results]
        if any(intervals):
            trace["error_y"] = _build_error_bars(scores, intervals)
        if layout.cost_key == "energy_mj" and series is Series.FRONT:
            intervals = [r.energy_interval_mj if r.model in with_bars else None for r in results]
            trace["error_x"] = _build_error_bars(costs, intervals)
        traces.append(trace)
    return traces


def _build_curves(layout: ParetoLayout) -> list[Trace]:
    """Return one trace for all gray curves, then one for each trial that has a color."""
    points = [
        point
        for trial, curve in layout.curves.items()
        if trial not in layout.colors
        for point in (*map(layout.get_point, curve), (None, None))  # None ends a line
    ]
    traces = []
    if points:
        costs, scores = (
            [v and float(f"{v:.4g}") for v in axis] for axis in zip(*points, strict=True)
        )
        trace = build_line([], color=f"{OTHER_COLOR}90", width=1)
        traces.append(trace | {"name": "Other trials", "x": costs, "y": scores})
    for trial, color in reversed(layout.colors.items()):  # the legend reverses them again
        points = map(layout.get_point, layout.get_curve(trial))
        traces.append(build_line(points, color=color, width=1.8) | {"name": f"Trial {trial}"})
    return traces


def _build_error_bars(
    values: Sequence[float], intervals: Sequence[tuple[float, float] | None]
) -> Trace:
    pairs = list(zip(values, intervals, strict=True))
    return ERROR_BAR_STYLE | {
        "array": [interval and interval[1] - value for value, interval in pairs],
        "arrayminus": [interval and value - interval[0] for value, interval in pairs],
    }


def _build_labels(layout: ParetoLayout) -> list[Trace]:
    def build_label(result: Result, color: str, **overrides: float) -> Trace:
        (cost, score), text = layout.get_point(result), escape_text(format_short_name(result))
        label = {"text": text, "x": math.log10(cost), "y": score}
        return LABEL_STYLE | label | {"font": {"size": 11, "color": color}} | overrides

    vertical = {"y": layout.y_range[0], "textangle": -90, "yshift": 4}
    return [
        *(build_label(result, ACCENT_COLOR, **vertical) for result in layout.untrained),
        *(build_label(r, layout.get_label_color(r)) for r in layout.select_labeled()),
    ]

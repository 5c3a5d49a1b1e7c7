"""Building blocks for the report's charts, as plain data that plotly.js draws in the page."""

import html
from collections.abc import Iterable
from typing import Any

from .style import GRID_COLOR, MUTED_COLOR, OTHER_COLOR, TEXT_COLOR

type Figure = dict[str, Any]
type Trace = dict[str, Any]

FONT = {"family": "system-ui, -apple-system, 'Segoe UI', Roboto, sans-serif", "size": 12}
HOVER_STYLE = {"bgcolor": "white", "bordercolor": OTHER_COLOR, "align": "left"}


def escape_text(*lines: str) -> str:
    """Join `lines` as one label. Plotly interprets tags and entities, so all text needs this."""
    return "<br>".join(html.escape(line, quote=False) for line in lines)


def build_axis(title: str, **settings: Any) -> dict[str, Any]:
    """Return an axis with the plain text `title`. `settings` are Plotly's axis attributes."""
    return {
        "title": {"text": escape_text(title), "standoff": 8, "font": {"size": 12}},
        "gridcolor": GRID_COLOR,
        "linecolor": OTHER_COLOR,
        "zeroline": False,
        "automargin": True,
        "fixedrange": True,  # so that a touch on a chart scrolls the page
        **settings,
    }


def build_line(points: Iterable[tuple[float, float]], tooltip: str = "", **style: Any) -> Trace:
    """Return a line through `points`, with an escaped `tooltip`. `style` is Plotly's `line`."""
    points = list(points)
    trace = {"x": [x for x, _ in points], "y": [y for _, y in points], "mode": "lines"}
    return trace | {"line": style, "hovertext": tooltip, "hoverinfo": "text" if tooltip else "skip"}


def build_figure(
    traces: list[Trace], x_axis: dict[str, Any], y_axis: dict[str, Any], **layout: Any
) -> Figure:
    """Return a figure. `layout` adds Plotly's layout attributes, and `legend` shows the legend."""
    defaults = {
        "font": FONT | {"color": MUTED_COLOR},
        "margin": {"l": 48, "r": 10, "t": 8, "b": 42},
        "showlegend": "legend" in layout,
        "hovermode": "closest",
        "hoverlabel": HOVER_STYLE | {"font": FONT | {"color": TEXT_COLOR}},
    }
    return {"data": traces, "layout": defaults | {"xaxis": x_axis, "yaxis": y_axis} | layout}

"""`front.png`: the Pareto chart of accuracy against energy, as an image."""

from itertools import accumulate
from pathlib import Path
from typing import TYPE_CHECKING

from PIL import Image

from ...pipelines.models.precision import Precision
from ...pipelines.utils.filesystem import atomic_write
from ...pipelines.utils.formatting import pluralize
from ...pipelines.utils.serialization import compute_digest
from ..analysis.descriptions import describe_meter, describe_target, get_energy_label
from ..analysis.results import Result, load_user_baselines, select_nondominated
from ..storage.study_storage import StudyStorage
from .formatting import format_short_name, get_score_label
from .pareto_layout import ParetoLayout, Series
from .style import FRONT_COLOR, MUTED_COLOR, OTHER_COLOR, use_chart_style

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

CHART_VERSION = 2  # a change redraws the stored images
MARGIN_INCHES, ROW_INCHES = 0.95, 0.145  # the plot grows by one row for each label
MIN_ROW_COUNT, MAX_LABEL_COUNT = 32, 80
LABEL_OFFSET_FACTOR = 1.12  # on the logarithmic cost axis


def get_chart_path(study: StudyStorage) -> Path:
    return study.directory / "front.png"


def update_chart(study: StudyStorage, results: list[Result], every_point: bool) -> None:
    """Redraw the image if the front of `results` has changed, or with `every_point`, any point."""
    path = get_chart_path(study)
    if not (front := select_nondominated(results)):
        path.unlink(missing_ok=True)  # new limits may have emptied the front
        return
    results = results + (baselines := load_user_baselines(study, study.plan.target))
    members = [(result.model, result.point) for result in front + baselines]
    front_digest = compute_digest([CHART_VERSION, study.name, study.plan.created_at, members])
    digest = f"{front_digest}-{compute_digest([r.point for r in results if r.point])}"
    if not _read_comment(path).startswith(digest if every_point else front_digest):
        with use_chart_style(), atomic_write(path) as temporary_path:
            figure = draw_chart(study, results)
            figure.savefig(temporary_path, format="png", metadata={"Comment": digest})


def _read_comment(path: Path) -> str:
    try:
        with Image.open(path) as image:
            return image.info.get("Comment", "")
    except OSError:
        return ""


def draw_chart(study: StudyStorage, results: list[Result]) -> Figure:
    """Return the chart of `results`, whose front must not be empty, with its title and caption."""
    from matplotlib.figure import Figure

    plan, target = study.plan, study.plan.target
    layout = ParetoLayout(results, "energy_mj", plan)
    front_count = len(select_nondominated(results))
    row_count = max(MIN_ROW_COUNT, front_count + 2 if front_count <= MAX_LABEL_COUNT else 0)
    height = MARGIN_INCHES * 2 + ROW_INCHES * row_count
    figure, margin = Figure(figsize=(10, height), dpi=160), MARGIN_INCHES / height
    axes = figure.add_axes((0.09, margin, 0.885, 1 - 2 * margin))
    _draw_layout(axes, layout)
    _draw_labels(axes, layout, row_count)
    x_label = f"{get_energy_label(target.energy_source)} per image (mJ, log scale)"
    axes.set(xlabel=x_label, ylabel=get_score_label(plan, "mAP50-95"))

    parents = {
        result.trial: result.parent for result in layout.trained if not result.is_user_baseline
    }
    subtitle = pluralize(len(parents), "trial")
    if inherited_count := sum(map(bool, parents.values())):
        subtitle += f" ({inherited_count} from inherited weights)"
    else:
        subtitle += f" of {pluralize(plan.space.epochs, 'epoch')}"
    subtitle += " on synthetic scenes" if plan.synthetic else ""
    subtitle += (
        f", {pluralize(front_count, 'model') if layout.colors else front_count} on the front"
    )
    caption = f"Energy on {describe_target(target)} is {describe_meter(target.energy_source)}."
    figure.text(0.09, 1 - 0.38 * margin, study.name, size=15, weight="bold")
    figure.text(0.09, 1 - 0.64 * margin, subtitle, color=MUTED_COLOR)
    figure.text(0.53, 0.15 * margin, caption, color=MUTED_COLOR, size=9, ha="center")
    if layout.colors:
        key = "A curve is one trial at several input sizes. Filled colors are on the front."
        figure.text(0.09, 1 - 0.88 * margin, f"{key} Diamonds are INT8.", color=MUTED_COLOR, size=9)
        axes.legend(loc="lower right", ncols=2, fontsize=9, frameon=True, edgecolor="none")
    else:
        spacing = {"handletextpad": 0.1, "columnspacing": 0.8}
        figure.legend(loc="lower right", bbox_to_anchor=(0.98, 1 - margin), ncols=3, **spacing)
    return figure


def _draw_layout(axes: Axes, layout: ParetoLayout) -> None:
    for trial, color in layout.colors.items():
        curve = layout.get_curve(trial)
        origin = f", from {parent.rpartition('/')[2]}" if (parent := curve[0].parent) else ""
        x, y = zip(*map(layout.get_point, curve), strict=True)
        axes.plot(x, y, color=color, linewidth=1.5, zorder=2.5, label=f"Trial {trial}{origin}")
    gray_curves = [curve for trial, curve in layout.curves.items() if trial not in layout.colors]
    for index, curve in enumerate(gray_curves):
        x, y = zip(*map(layout.get_point, curve), strict=True)
        label = "" if index else "Other trials"
        axes.plot(x, y, color=OTHER_COLOR, linewidth=0.7, alpha=0.6, zorder=1.5, label=label)
    for series, results in layout.group_by_series().items():
        # These markers have the colors of the curves' legend entries.
        has_label = not (layout.colors and series in (Series.FRONT, Series.DOMINATED))
        for precision, marker, suffix in (Precision.FP32, "o", ""), (Precision.INT8, "D", ", INT8"):
            if group := [result for result in results if result.dtype == precision]:
                x, y = zip(*map(layout.get_point, group), strict=True)
                colors, edge_colors, sizes = zip(*map(layout.get_marker, group), strict=True)
                style = {"c": colors, "edgecolors": edge_colors, "marker": marker, "zorder": 3}
                label = series + suffix if has_label else ""
                axes.scatter(x, y, [size**2 / 2 for size in sizes], label=label, **style)
    x, y = zip(*layout.compute_steps(), strict=True)
    linewidth = 0.6 if layout.curves else 1.6  # so that its steps do not hide the curves
    axes.step(x, y, where="post", color=FRONT_COLOR, linewidth=linewidth, zorder=2)
    axes.fill_between(x, y, -1, step="post", color=FRONT_COLOR, alpha=0.05, linewidth=0)
    axes.set(xscale="log", xticks=layout.compute_ticks())
    axes.set(xlim=layout.x_range, ylim=layout.y_range)
    axes.xaxis.set_major_formatter("{x:g}")
    axes.minorticks_off()
    axes.grid()


def _draw_labels(axes: Axes, layout: ParetoLayout, row_count: int) -> None:
    """Name each front member on a row of its own, left of the front, where no point lies."""
    labeled = layout.select_labeled()
    front = sorted((result for result in layout.trained if result.pareto), key=layout.get_point)
    if len(front) > MAX_LABEL_COUNT:
        front = [result for result in front if result in labeled]
    (bottom, top), points = layout.y_range, [layout.get_point(result) for result in front]
    spacing = (top - bottom) / row_count
    rows = _spread_positions([y + spacing / 2 for _, y in points], spacing, top - spacing)
    for result, point, row in zip(front, points, rows, strict=True):
        x = min(x for x, y in [point, *points] if y >= row - spacing or x == point[0])
        color = layout.get_label_color(result)
        line = {"arrowstyle": "-", "color": color, "linewidth": 0.4, "relpos": (1, 0.5)}
        style = {"ha": "right", "va": "center", "size": 8.5, "color": color, "arrowprops": line}
        axes.annotate(format_short_name(result), point, (x / LABEL_OFFSET_FACTOR, row), **style)
    for result in (result for result in labeled if not result.pareto):
        style = {"size": 8.5, "color": layout.get_label_color(result), "ha": "right", "va": "top"}
        label, point = format_short_name(result), layout.get_point(result)
        axes.annotate(label, point, (0, -6), textcoords="offset points", **style)


def _spread_positions(positions: list[float], spacing: float, maximum: float) -> list[float]:
    """Raise the ascending `positions` until they are `spacing` apart, up to `maximum`."""
    raised = accumulate(positions, lambda previous, position: max(position, previous + spacing))
    return [min(y, maximum - spacing * (len(positions) - 1 - i)) for i, y in enumerate(raised)]

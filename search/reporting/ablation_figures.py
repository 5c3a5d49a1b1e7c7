"""Drawing the paper's figures 4 to 7 from an ablation's records."""

import io
import textwrap
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from statistics import fmean
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from matplotlib.ticker import MaxNLocator, PercentFormatter
from PIL import Image, ImageOps

from ...pipelines.data.dataset import Dataset
from ...pipelines.data.visualization import draw_boxes_in_place
from ...pipelines.evaluation.results import (
    GroundTruthBox,
    PredictedBox,
    SampleDetections,
    SampleImage,
)
from ...pipelines.evaluation.sample_images import THUMBNAIL_SIZE, load_sample_images
from ...pipelines.models.metadata import EpochRecord
from ...pipelines.utils.filesystem import atomic_write
from ..ablation import notes
from ..ablation.rows import AblationRow, read_rows
from ..analysis.intervals import MeanEstimate
from ..storage.study_storage import StudyStorage
from .figure_files import CAPTIONS, get_figure_path
from .style import MUTED_COLOR, use_chart_style

WIDTH_INCHES = 12
NOTE_LINE_LENGTH = 170
BAR_COLORS = "#7fb0d9", "#d5e3ef"
BAR_LABEL: dict[str, Any] = {"va": "center", "size": 9, "bbox": {"fc": "white", "lw": 0, "pad": 1}}
DPI, PHOTO_DPI = 130, 100


def draw_figures(study: StudyStorage, dataset: Dataset) -> None:
    """Write figures 4 to 7 into the directory of `study`, with sample images from `dataset`."""
    rows = read_rows(study)
    with use_chart_style():
        figures = {
            4: draw_training_ratios(study, rows),
            5: draw_inference_ratios(study, rows),
            6: draw_learning_curves(study, rows),
            7: draw_sample_detections(study, rows, load_sample_images(dataset, "val")),
        }
        for number, figure in figures.items():
            with atomic_write(get_figure_path(study, number).with_suffix(".pdf")) as temporary_path:
                figure.savefig(temporary_path, format="pdf", dpi=DPI)  # a paper has its own caption
            figure.suptitle(f"{CAPTIONS[number]}: {study.name}", fontweight="bold", wrap=True)
            with atomic_write(get_figure_path(study, number)) as temporary_path:
                figure.savefig(temporary_path, format="png", dpi=PHOTO_DPI if number == 7 else DPI)


def draw_training_ratios(study: StudyStorage, rows: Sequence[AblationRow]) -> Figure:
    keys = {"Training": ("train_seconds", "train_w", "train_energy_j")}
    sources = {trial.train_energy_source or "" for row in rows for trial in row.finished}
    reported = [row.paper.train_energy_ratio for row in rows]
    return _draw_ratios(rows, keys, sources, reported, notes.describe_training_cost(study, rows))


def draw_inference_ratios(study: StudyStorage, rows: Sequence[AblationRow]) -> Figure:
    keys = {
        "End to end": ("end_to_end_ms", "end_to_end_w", "end_to_end_mj"),
        "Network alone": ("latency_ms", "network_w", "energy_mj"),
    }
    measured = {
        name: each for name, each in keys.items() if any(r.estimate_mean(each[0]) for r in rows)
    }
    reported = [row.paper.inference_energy_ratio for row in rows]
    footnotes = [*notes.describe_inference_energy(study, rows), *notes.describe_scope(study, rows)]
    return _draw_ratios(rows, measured, [study.plan.target.energy_source], reported, footnotes)


def draw_learning_curves(study: StudyStorage, rows: Sequence[AblationRow]) -> Figure:
    figure = Figure((WIDTH_INCHES, 4.4), layout="constrained")
    panels = figure.subplots(1, 3, sharex=True)
    histories = {
        score.trial: score.training.history for score in study.read_scores() if score.is_final
    }
    handles = {}
    for index, row in enumerate(row for row in rows if row.finished):
        row_histories = [histories[trial.trial or 0] for trial in row.finished]
        color, line_style = f"C{index % 10}", ("-", "--", ":")[index // 10 % 3]
        for panel, key in zip(panels, ("loss", "map50", "map50_95"), strict=True):
            points = _group_by_epoch(row_histories, key)
            epochs, values = list(points), list(points.values())
            lows, means, highs = ([reduce(v) for v in values] for reduce in (min, fmean, max))
            [handles[row.name]] = panel.plot(epochs, means, f".{line_style}", color=color, ms=4)
            panel.fill_between(epochs, lows, highs, color=color, alpha=0.15, lw=0)
    for panel, title in zip(panels, ("Training loss", "Val mAP50", "Val mAP50-95"), strict=True):
        panel.set(title=title, xlabel="Epoch")
        panel.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        panel.grid()
    figure.legend(handles.values(), handles, loc="outside right center")
    footnotes = [
        "Lines are means over seeds, and bands span their minimum to their maximum.",
        "Losses compare only between rows with the same head, strides and box loss.",
    ]
    return _add_notes(figure, footnotes)


def draw_sample_detections(
    study: StudyStorage, rows: Sequence[AblationRow], images: Sequence[SampleImage]
) -> Figure:
    samples_by_trial = {
        a.trial: a.assessment.samples for a in study.read_assessments() if a.split == "val"
    }
    image_rows: list[tuple[str, Sequence[SampleImage | SampleDetections]]] = [("Labels", images)]
    for row in rows:
        if trial := next(
            (trial for trial in row.finished if trial.trial in samples_by_trial), None
        ):
            image_rows.append(
                (f"{row.name}, seed {trial.seed}", samples_by_trial[trial.trial or 0])
            )
    max_aspect_ratio = min(
        max(sample_image.height / sample_image.width for sample_image in images), 1.5
    )
    side = THUMBNAIL_SIZE / PHOTO_DPI * 0.8
    width = max(side * len(images), WIDTH_INCHES / 2)
    figure = Figure(
        (width, (side * max_aspect_ratio + 0.3) * len(image_rows) + 0.7), layout="constrained"
    )
    grid = figure.subplots(len(image_rows), len(images), squeeze=False)
    for panels, (name, samples) in zip(grid, image_rows, strict=True):
        panels[0].set_title(name, loc="left")
        for panel, sample_image, sample in zip(panels, images, samples, strict=True):
            panel.imshow(_render_boxes(sample_image, sample.boxes, study.plan.classes))
            panel.set_axis_off()
    return _add_notes(figure, ["Validation images, with each model's threshold at its best F1."])


def _draw_ratios(
    rows: Sequence[AblationRow],
    series: Mapping[str, tuple[str, str, str]],
    sources: Iterable[str],
    reported: Sequence[float | None],
    footnotes: Iterable[str],
) -> Figure:
    """Plot each row relative to the baseline. `series` maps a legend entry to its three keys."""
    height = 2 + (0.2 + 0.15 * len(series)) * len(rows)
    figure = Figure((WIDTH_INCHES, height), layout="constrained")
    time, _, energy = panels = figure.subplots(1, 3, sharey=True)
    bar_height = 0.8 / max(len(series), 1)
    for index, (name, keys) in enumerate(series.items()):
        positions = np.arange(len(rows)) - 0.4 + bar_height * (index + 0.5)
        for panel, key in zip(panels, keys, strict=True):
            ratios = [row.estimate_ratio(rows[0], key) for row in rows]
            _draw_bars(
                panel, positions, ratios, height=bar_height, color=BAR_COLORS[index], label=name
            )
    if paper_points := [
        (ratio, position) for position, ratio in enumerate(reported) if ratio and position
    ]:
        energy.plot(
            *zip(*paper_points, strict=True), "|", color="crimson", ms=26, mew=2, label="Paper"
        )
    titles = "Time", "Power", f"Energy ({', '.join(sorted(sources))})"
    for panel, title in zip(panels, titles, strict=True):
        _finish_panel(panel, title, rows[0])
    time.set_yticks(range(len(rows)), [row.name for row in rows])
    time.set_ylim(len(rows) - 0.5, -0.5)
    entries = energy.get_legend_handles_labels()
    figure.legend(*entries, loc="outside right center", markerscale=0.5)
    error_bar_note = "Error bars are 95% intervals over paired seeds. One measurement gives none."
    return _add_notes(figure, [error_bar_note, *footnotes])


def _draw_bars(
    panel: Axes, positions: Iterable[float], ratios: Iterable[MeanEstimate | None], **style: Any
) -> None:
    present = {position: ratio for position, ratio in zip(positions, ratios, strict=True) if ratio}
    if not present:
        return
    values = np.array([ratio.value for ratio in present.values()])
    bounds = np.array([ratio.interval or (np.nan, np.nan) for ratio in present.values()]).T
    panel.barh(list(present), values, xerr=abs(bounds - values), **style)
    for position, value in zip(present, values, strict=True):
        label = f"{value:.0%}"
        panel.annotate(label, (0, position), (4, 0), textcoords="offset points", **BAR_LABEL)


def _finish_panel(panel: Axes, title: str, baseline: AblationRow) -> None:
    panel.set_title(title)
    if not (bars := [patch for patch in panel.patches if isinstance(patch, Rectangle)]):
        message = "Not measured" if baseline.finished else "The baseline has no finished trial"
        panel.text(0.5, 0.5, message, transform=panel.transAxes, ha="center", color="grey")
        panel.set_axis_off()
        return
    # Ignore the error bars: with two seeds they can be long enough to dwarf the bars.
    panel.set_xlim(0, 1.3 * max(bar.get_width() for bar in bars))
    panel.axvline(1, color="grey", lw=0.8, ls=":")
    panel.xaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    panel.set_xlabel(f"Relative to {baseline.name}")


def _group_by_epoch(histories: Iterable[Sequence[EpochRecord]], key: str) -> dict[int, list[float]]:
    points = defaultdict(list)
    for history in histories:
        for number, epoch in enumerate(history, 1):
            if source := epoch if key == "loss" else epoch.accuracy:
                points[number].append(getattr(source, key))
    return dict(sorted(points.items()))


def _render_boxes(
    sample_image: SampleImage,
    boxes: Sequence[GroundTruthBox | PredictedBox],
    classes: Sequence[str],
) -> Image.Image:
    image = Image.open(io.BytesIO(sample_image.jpeg)).convert("RGB")
    image = ImageOps.contain(image, (THUMBNAIL_SIZE, THUMBNAIL_SIZE))
    corners = np.array([box.xyxy for box in boxes]) * image.width / sample_image.width
    captions = [
        classes[box.label] + (f" {box.score:.2f}" if isinstance(box, PredictedBox) else "")
        for box in boxes
    ]
    draw_boxes_in_place(image, corners, [box.label for box in boxes], captions)
    return image


def _add_notes(figure: Figure, footnotes: Iterable[str]) -> Figure:
    text = textwrap.fill(" ".join(dict.fromkeys(footnotes)), NOTE_LINE_LENGTH)
    figure.supxlabel(text, x=0.01, ha="left", fontsize=9, color=MUTED_COLOR)
    return figure

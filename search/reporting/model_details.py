"""The report's section for each trial: its curves, its assessments and its commands."""

import functools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from ...pipelines.evaluation.results import CURVE_RECALLS, Assessment, DetectionError, SampleImage
from ...pipelines.models.metadata import EpochRecord
from ...pipelines.models.precision import Precision
from ..analysis.recommendation import format_export_command, format_train_command
from ..analysis.results import Result
from ..storage.study_storage import StudyStorage
from .confusion import build_confusion_table
from .formatting import get_score_name
from .plotly_figures import Figure, Trace, build_axis, build_figure, build_line, escape_text
from .style import ACCENT_COLOR, FRONT_COLOR, OTHER_COLOR, TRIAL_COLORS
from .table import Table
from .trials import TrialSummary, group_by_trial, summarize_trials

SPLIT_STYLES = {"val": ("Validation", FRONT_COLOR), "test": ("Test", ACCENT_COLOR)}
MAX_CLASS_CURVES = 20  # more would hide each other
PRECISION_COLORS = {Precision.FP32: FRONT_COLOR, Precision.INT8: TRIAL_COLORS[0]}
MAX_TRIALS = 20  # of a study, which bounds the size of its page
LEGEND = {"x": 0.02, "y": 0.02, "bgcolor": "#ffffffc0", "font": {"size": 11}, "tracegroupgap": 0}


class ModelDetails(NamedTuple):
    """One variant. `assessments` are by split, and empty until a run has ended."""

    result: Result
    assessments: dict[str, Assessment]
    pr_chart: Figure | None
    export_command: str
    confusion: Table | None  # on validation; None in format version 1
    errors: list[tuple[DetectionError, SampleImage]]  # the worst on validation


class TrialDetails(NamedTuple):
    """One trial. `charts` are by title, and `models` are the variants that are shown in full."""

    summary: TrialSummary
    has_variants: bool
    front_count: int
    charts: dict[str, Figure]
    models: list[ModelDetails]
    train_command: str


def select_detailed_models(front: Sequence[Result], recommended: Sequence[Result]) -> list[Result]:
    """Return `recommended`, and the most accurate member of each other trial on `front`.

    They are of at most `MAX_TRIALS` trials, and in descending order of accuracy.
    """
    groups = group_by_trial(recommended)
    for trial, members in group_by_trial(reversed(front)).items():
        if len(groups) < MAX_TRIALS:
            groups.setdefault(trial, members[:1])
    selected = (result for group in groups.values() for result in group)
    return sorted(selected, key=lambda result: -(result.map50_95 or 0))


def load_trial_details(
    study: StudyStorage, selected: Sequence[Result], results: Sequence[Result]
) -> list[TrialDetails]:
    """Return the details of the trials of `selected`, which must be fully trained.

    `results` are all those of `study`.
    """
    stored = {(a.trial, a.deployment, a.split): a.assessment for a in study.read_assessments()}
    histories = {s.trial: s.training.history for s in study.read_trial_scores() if s.is_final}
    summaries, variants_by_trial = summarize_trials(study, selected), group_by_trial(results)
    read_image, title = (
        functools.cache(study.read_image),
        f"Validation {get_score_name(study.plan)}",
    )

    def build_model_details(result: Result) -> ModelDetails:
        keys = [(result.trial or 0, result.deployment, split) for split in SPLIT_STYLES]
        assessments = {key[2]: stored[key] for key in keys if key in stored}
        pr_chart = _build_pr_curves(assessments) if assessments else None
        val, command = assessments.get("val"), format_export_command(study, result)
        confusion = build_confusion_table(val) if val and val.confusion else None
        errors = [(e, image) for e in (val.errors if val else ()) if (image := read_image(e.index))]
        return ModelDetails(result, assessments, pr_chart, command, confusion, errors)

    details = []
    for trial, group in group_by_trial(selected).items():
        variants = variants_by_trial[trial]
        has_variants = len(variants) > 1
        charts = _build_learning_curves(
            histories[trial], f"{title} as trained" if has_variants else title
        )
        if has_variants:
            charts[f"{title} by input size"] = _build_size_curves(variants)
        details.append(
            TrialDetails(
                summary=summaries[trial],
                has_variants=has_variants,
                front_count=sum(bool(result.pareto) for result in variants),
                charts=charts,
                models=list(map(build_model_details, group)),
                train_command=format_train_command(study, variants[0]),
            )
        )
    return details


def _build_size_curves(variants: Sequence[Result]) -> Figure:
    traces = []
    for precision, color in PRECISION_COLORS.items():
        group = [result for result in variants if result.dtype == precision]
        if points := [(result.input_size or 0, result.map50_95 or 0) for result in group]:
            trace = _build_curve(points, precision.upper(), color)
            symbol = "diamond-open" if precision == Precision.INT8 else "circle"
            traces.append(trace | {"mode": "lines+markers", "marker": {"symbol": symbol}})
    axes = (
        build_axis("Input size, px"),
        build_axis("mAP50-95", rangemode="tozero", hoverformat=".3f"),
    )
    return build_figure(traces, *axes, legend=LEGEND | {"x": 0.98, "xanchor": "right"})


def _build_learning_curves(history: Sequence[EpochRecord], title: str) -> dict[str, Figure]:
    def build_chart(name: str, values: dict[int, float]) -> Figure:
        trace = _build_curve(values.items(), name, FRONT_COLOR)
        trace |= {"mode": "lines+markers", "marker": {"size": 4}} if len(values) < 30 else {}
        x_axis = build_axis("Epoch", rangemode="tozero", dtick=1 if len(history) < 6 else None)
        y_axis = build_axis(name, rangemode="tozero", hoverformat=".3f")
        return build_figure([trace], x_axis, y_axis)

    epochs = list(enumerate(history, 1))
    scores = {number: epoch.accuracy.map50_95 for number, epoch in epochs if epoch.accuracy}
    return {
        title: build_chart("mAP50-95", scores),
        "Training loss": build_chart("Loss", {number: epoch.loss for number, epoch in epochs}),
    }


def _build_pr_curves(assessments: dict[str, Assessment]) -> Figure:
    def build_trace(precisions: Sequence[float], name: str, color: str, width: float = 2) -> Trace:
        return _build_curve(zip(CURVE_RECALLS, precisions, strict=True), name, color, width)

    split, first = next(iter(assessments.items()))
    classes = [accuracy for accuracy in first.classes if accuracy.precisions]
    traces = [
        build_trace(accuracy.precisions, f"{accuracy.name} ({split})", OTHER_COLOR, width=1)
        | {"name": "Classes", "legendgroup": "classes", "showlegend": not index}
        for index, accuracy in enumerate(classes if 1 < len(classes) <= MAX_CLASS_CURVES else [])
    ]
    traces += [build_trace(a.precisions, *SPLIT_STYLES[name]) for name, a in assessments.items()]
    axes = (build_axis(n, range=[0, 1.02], hoverformat=".2f") for n in ("Recall", "Precision"))
    return build_figure(traces, *axes, legend=LEGEND)


def _build_curve(
    points: Iterable[tuple[float, float]], name: str, color: str, width: float = 2
) -> Trace:
    trace = build_line(points, escape_text(name), color=color, width=width)
    return trace | {"name": escape_text(name), "hoverinfo": "x+y+text"}

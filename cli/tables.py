"""The tables of `Result`s that commands print. Their notes give the source of the energy values."""

from collections.abc import Sequence

from msgspec.structs import replace

from ..search.analysis.descriptions import describe_frame, describe_meter
from ..search.analysis.results import Result
from ..search.reporting.table import Cell, Row, Table, build_table
from ..search.reporting.trials import has_excluded_precision, summarize_trials
from ..search.storage.schema import Plan
from ..search.storage.study_storage import StudyStorage

# In the order in which a narrow terminal omits them.
OPTIONAL_FRONT_HEADINGS = "GFLOPs", "End-to-end mJ", "Val mAP50", "ms", "Recall", "Tied with"
OPTIONAL_MEASUREMENT_HEADINGS = "GFLOPs", "Params", "W", "mJ above idle", "End-to-end mJ"


def build_front_tables(
    study: StudyStorage, results: Sequence[Result], fps: float | None
) -> list[Table]:
    """Return the tables of `study` and `front`: one of `results`, and one of their trials.

    The first has a column for the mean power at `fps`. An ablation has only the first.
    """
    if study.plan.kind == "ablation":
        return [_build_ablation_front_table(study, results, fps)]
    has_status = not all(result.pareto for result in results)

    def build_row(result: Result) -> Row:
        status = _describe_status(result, study.plan) if has_status else None
        cheapest_tie = _strip_study_name(result.tied_with[0]) if result.tied_with else ""
        return {
            **_build_variant_cells(result),
            "Status": Cell(status, is_text=True),
            "Val mAP50": _build_cell(result, "map50", ".3f"),
            "Val mAP50-95": _build_margin_cell(result.map50_95, result.map50_95_interval),
            "Test mAP50-95": _build_cell(result, "test_map50_95", ".3f"),
            "Recall": _build_cell(result, "recall"),
            "Tied with": Cell(cheapest_tie, is_text=True),
            **_build_cost_cells(result),
            **_build_fps_cells(result, fps),
            "GFLOPs": _build_cell(result, "gflops", ".3f"),
        }

    notes = _describe_model_names(study, results) + _describe_labels(results)
    if any(result.map50_95_interval for result in results):
        notes.append("± is half the 95% interval. Tied with names the cheapest model within it.")
    table = build_table(map(build_row, results), notes + _describe_energy_sources(results))
    table = replace(table, optional_headings=OPTIONAL_FRONT_HEADINGS)
    return [table, *_build_trial_tables(study, results)]


def _build_ablation_front_table(
    study: StudyStorage, results: Sequence[Result], fps: float | None
) -> Table:
    has_status = not all(result.pareto for result in results)

    def build_row(result: Result) -> Row:
        trial = None if result.trial is None else str(result.trial)
        status = _describe_status(result, study.plan) if has_status else None
        return {
            "Trial": Cell(trial, is_text=True),
            "Status": Cell(status, is_text=True),
            "Val mAP50": _build_cell(result, "map50", ".3f"),
            "Val mAP50-95": _build_score_cell(result.map50_95, result.map50_95_interval),
            "Test mAP50-95": _build_score_cell(result.test_map50_95, result.test_map50_95_interval),
            "Tied with": Cell(" ".join(map(_strip_study_name, result.tied_with))),
            **_build_cost_cells(result),
            **_build_fps_cells(result, fps),
            **_build_size_cells(result),
            "Configuration": Cell(result.row, is_text=True),
        }

    return build_table(map(build_row, results), _describe_energy_sources(results))


def _build_trial_tables(study: StudyStorage, results: Sequence[Result]) -> list[Table]:
    """Return a table that describes each trial of `results` once, or none if they have no trial."""
    trials = summarize_trials(study, results).values()
    rows = [
        {
            "Trial": Cell(str(trial.number)),
            "Parent": Cell(trial.origin or ""),  # a text column would wrap
            "Epochs": Cell(f"{trial.inherited_epochs}+{trial.epochs}".removeprefix("0+")),
            "Params": Cell.from_number("params", trial.params, ","),
            "Configuration": Cell(
                ": ".join(filter(None, (trial.row, trial.description))), is_text=True
            ),
        }
        for trial in trials
    ]
    has_parents = any(trial.origin for trial in trials)
    notes = ["Epochs are those of a trial's ancestors + its own."] if has_parents else []
    return [build_table(rows, notes)] if rows else []


def build_measurement_table(results: Sequence[Result], fps: float | None) -> Table:
    """Return the table of `measure`. It has a column for the mean power at `fps`."""
    has_runtimes = any(not result.deployment.is_onnx for result in results)
    rows = (
        {
            "Model": Cell(result.model, is_text=True),
            "Runtime": Cell(result.runtime if has_runtimes else None, is_text=True),
        }
        | _build_measurement_cells(result, fps)
        for result in results
    )
    return build_table(rows, _describe_energy_sources(results))


def build_study_measurement_table(
    study: StudyStorage, results: Sequence[Result], fps: float | None
) -> Table:
    """Return the table of `measure STUDY`: each trial as trained, and the variants on the front."""
    if study.plan.kind == "ablation":
        return build_measurement_table(results, fps)
    shown = [result for result in results if result.pareto or not result.is_variant]
    notes = _describe_model_names(study, shown)
    if omitted_count := len(results) - len(shown):
        notes.append(f"Variants that are not on the front ({omitted_count}) are only in --json.")
    rows = (
        _build_variant_cells(r)
        | {"Val mAP50-95": _build_cell(r, "map50_95", ".3f")}
        | _build_measurement_cells(r, fps)
        for r in shown
    )
    table = build_table(rows, notes + _describe_energy_sources(shown))
    return replace(table, optional_headings=OPTIONAL_MEASUREMENT_HEADINGS)


def build_training_table(result: Result) -> Table:
    """Return the one-row table of `train`."""
    row = {
        "Model": Cell(result.model, is_text=True),
        "mAP50": _build_cell(result, "map50", ".3f"),
        "mAP50-95": _build_cell(result, "map50_95", ".3f"),
    }
    row |= _build_cost_cells(result) | _build_size_cells(result)
    return build_table([row], _describe_labels([result]) + _describe_energy_sources([result]))


def _describe_labels(results: Sequence[Result]) -> list[str]:
    is_agreement = any(result.score_kind == "agreement" for result in results)
    return ["Scores are agreement with the teacher, on model-labelled images."] * is_agreement


def _describe_energy_sources(results: Sequence[Result]) -> list[str]:
    measured = [result for result in results if result.energy_source]
    notes = [
        f"Energy per image on {r.target} ({r.energy_device}) is {describe_meter(r.energy_source)}."
        for r in measured
    ]
    if frame_sizes := dict.fromkeys(result.frame_size for result in measured if result.frame_size):
        notes.append(describe_frame(" or ".join(frame_sizes)))
    if any(result.disturbed for result in measured):
        notes.append("? The device was under other load during this measurement.")
    return notes


def _describe_model_names(study: StudyStorage, results: Sequence[Result]) -> list[str]:
    trained = [result for result in results if result.trial is not None]
    example = max(trained, key=lambda result: len(result.deployment.suffix), default=None)
    return [f"As a MODEL argument, prefix {study.name}/ as in {example.model}."] if example else []


def _strip_study_name(model: str) -> str:
    return model.rpartition("/")[2]


def _describe_status(result: Result, plan: Plan) -> str:
    if result.pareto:
        return "front"
    if result.is_user_baseline:
        return "baseline"
    if result.status == "screened":
        return "pruned" if plan.kind == "study" else f"pruned at epoch {result.epochs}"
    if has_excluded_precision(result, plan):
        return f"not {plan.precision}"
    if result.within_limits is False:
        return "over limit"
    return "reference" if result.row and not result.is_variant else "dominated"


def _build_variant_cells(result: Result) -> Row:
    return {
        "Model": Cell(
            result.row if result.is_user_baseline else _strip_study_name(result.model), is_text=True
        ),
        "px": _build_cell(result, "input_size", "d"),
        "Type": Cell(result.dtype),
    }


def _build_measurement_cells(result: Result, fps: float | None) -> Row:
    interval = result.energy_interval_mj
    return {
        "Front": Cell("yes" if result.pareto else ""),
        **_build_size_cells(result),
        **_build_cost_cells(result),
        "95% interval of mJ": Cell(interval and "{:.2f}-{:.2f}".format(*interval)),
        "mJ above idle": _build_cell(result, "energy_above_idle_mj"),
        "W": _build_cell(result, "power_w"),
        **_build_fps_cells(result, fps),
    }


def _build_cell(result: Result, key: str, spec: str = ".2f") -> Cell:
    return Cell.from_number(key, getattr(result, key), spec)


def _build_score_cell(score: float | None, interval: tuple[float, float] | None) -> Cell:
    suffix = " ({:.3f}-{:.3f})".format(*interval) if interval else ""
    return Cell(None if score is None else f"{score:.3f}{suffix}")


def _build_margin_cell(score: float | None, interval: tuple[float, float] | None) -> Cell:
    suffix = f"±{(interval[1] - interval[0]) / 2:.3f}" if interval else ""
    return Cell(None if score is None else f"{score:.3f}{suffix}", is_text=True)  # aligns scores


def _build_size_cells(result: Result) -> Row:
    params, gflops = _build_cell(result, "params", ","), _build_cell(result, "gflops", ".3f")
    return {"Params": params, "GFLOPs": gflops}


def _build_cost_cells(result: Result) -> Row:
    energy = _build_cell(result, "energy_mj")
    return {
        "ms": _build_cell(result, "latency_ms"),
        "mJ": Cell(f"{energy.text}?") if energy.text and result.disturbed else energy,
        "Frame ms": _build_cell(result, "frame_ms"),
        "Frame mJ": _build_cell(result, "frame_mj"),
        "End-to-end mJ": _build_cell(result, "end_to_end_mj"),
    }


def _build_fps_cells(result: Result, fps: float | None) -> Row:
    text = "too slow" if result.power_at_fps_w is None else f"{result.power_at_fps_w:.3f}"
    watts = Cell(None if result.effective_ms is None else text)
    return (
        {f"W at {fps:g} fps": watts, "Days": _build_cell(result, "battery_days", ",.1f")}
        if fps
        else {}
    )

"""`lpsearch front`, and the printing of a study's results that other commands share."""

from pathlib import Path

import click

from ... import search
from ...pipelines.data.frame_spec import FrameSize
from ...pipelines.energy import TargetSettings
from ...search.analysis.battery import add_battery_life, describe_idle_power
from ...search.analysis.recommendation import Recommendation, build_recommendation
from ...search.analysis.results import Result
from ...search.config.constraints import Limits
from ...search.reporting.callback import get_report_path
from ...search.storage.study_storage import StudyStorage
from .. import model_options, options
from ..output import print_json, print_message, print_tables
from ..tables import build_front_tables


@click.command("front", epilog="Example: lpsearch front --all --fps 10")
@click.argument("name", metavar="[STUDY]", required=False)
@click.option("--all", "all_", is_flag=True, help="Every scored model, not only the front.")
@options.fps
@options.battery_wh
@options.sleep_watts
@options.add_limit_options
@model_options.min_recall
@options.add_target_options
@options.frame_size
@options.as_json
@click.option("--csv", "as_csv", is_flag=True, help="Print the result as CSV.")
def show_front(
    name: str | None,
    all_: bool,
    fps: float | None,
    battery_wh: float | None,
    sleep_watts: float | None,
    limits: Limits,
    min_recall: dict[str, float] | None,
    target: TargetSettings | None,
    frame_size: FrameSize | None,
    as_json: bool,
    as_csv: bool,
) -> None:
    """Show a study's Pareto front and which model to deploy. STUDY defaults to the newest."""
    options.check_one_format(as_json, as_csv)
    study = StudyStorage.find(Path(), name)
    results = search.front(
        study.name,
        everything=all_,
        target=target,
        limits=limits,
        fps=fps,
        battery_wh=battery_wh,
        sleep_watts=sleep_watts,
        frame_size=frame_size,
    )
    recommendation = build_recommendation(study, target, limits, frame_size, fps, min_recall)
    if as_csv:
        click.echo(search.to_csv(results), nl=False)
    else:
        if all_ and not as_json and study.plan.kind == "study":
            results.sort(key=lambda result: result.trial or 0)  # each trial's variants by energy
        print_front(study, results, recommendation, as_json, fps, battery_wh, sleep_watts)
    print_idle_power(results, sleep_watts)
    print_recommendation(recommendation)
    if target:
        print_promising_trials(search.find_promising_trials(study.name, target=target))
    print_report_path(study)


def print_front(
    study: StudyStorage,
    results: list[Result],
    recommendation: Recommendation,
    as_json: bool,
    fps: float | None = None,
    battery_wh: float | None = None,
    sleep_watts: float | None = None,
) -> None:
    """Print `results` of `study` as JSON, or as tables with the models of `recommendation`."""
    if as_json:
        print_json(results)
    elif results:
        rows_by_model = {result.model: result for result in results}
        for result in *recommendation.references, *(pick.result for pick in recommendation.picks):
            rows_by_model.setdefault(result.model, result)
        rows = add_battery_life(rows_by_model.values(), fps, battery_wh, sleep_watts)
        print_tables(*build_front_tables(study, rows, fps))


def print_idle_power(results: list[Result], sleep_watts: float | None) -> None:
    """Print which power was taken between frames, if `results` have a power at a frame rate."""
    if note := describe_idle_power(results, sleep_watts):
        print_message(note)


def print_recommendation(recommendation: Recommendation) -> None:
    """Print each model of `recommendation` to stderr, with its reasons and next commands."""
    for pick in recommendation.picks:
        print_message("\n  ".join([f"\n{pick.title}: {pick.result.model}", *pick.reasons]))
        print_message(f"  Export it:  {pick.export_command}")
        if pick.longer_command:
            print_message(f"  It was still improving. Train it for longer:  {pick.longer_command}")
    print_message("\n" + " ".join(recommendation.notes))


def print_report_path(study: StudyStorage) -> None:
    """Print the path of the report of `study` to stderr, if there is a report."""
    if (path := get_report_path(study)).exists():
        print_message(f"Report: {path}")


def print_promising_trials(trials: list[Result]) -> None:
    """Name the pruned `trials` that may reach another target's front, if there are any."""
    if names := ", ".join(trial.model for trial in trials):
        hint = "`lpsearch train` trains one for the full schedule."
        print_message(f"Pruned, but promising on this target: {names}. {hint}")

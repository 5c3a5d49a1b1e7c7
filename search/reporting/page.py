"""Renders the report: one HTML page that needs no network and no other file."""

import base64
import functools
import time
from collections.abc import Collection
from pathlib import Path
from typing import Any, NamedTuple

import jinja2
from plotly.offline import get_plotlyjs

from ...pipelines.energy import TargetInfo
from ...pipelines.utils.formatting import pluralize
from ..ablation.rows import read_rows
from ..analysis import descriptions
from ..analysis.hyperparameter_effects import estimate_hyperparameter_effects
from ..analysis.recommendation import build_recommendation, has_learned
from ..analysis.results import (
    Result,
    load_baseline_results,
    load_results,
    resolve_limits,
    select_nondominated,
)
from ..config.constraints import Limits, format_duration
from ..storage.study_metadata import SAMPLE_SPLIT, read_study_metadata
from ..storage.study_storage import StudyStorage
from . import formatting
from .ablation_summary import compute_mean_results, summarize_best_rows
from .ablation_tables import build_ablation_tables
from .figure_files import list_saved_figures
from .front_chart import build_front_charts
from .model_details import SPLIT_STYLES, load_trial_details, select_detailed_models
from .plotly_figures import Figure
from .resource_usage import compute_resource_usage
from .trials import TrialSummary, assign_trial_colors, has_excluded_precision, summarize_trials

TEMPLATE_DIRECTORY = Path(__file__).with_name("templates")


class FrontSection(NamedTuple):
    """The front on one target. `rows` are its members by descending cost, then the baselines."""

    target: TargetInfo
    limits: Limits
    charts: dict[str, Figure]
    rows: list[Result]
    trials: dict[int, TrialSummary]  # of `rows`
    colors: dict[int, str]  # by trial number


def render_page(study: StudyStorage, in_progress: bool) -> str:
    """Return the HTML for `study`. `in_progress` marks it as a snapshot of a running study."""
    plan, results = study.plan, load_results(study)
    load_context = _load_study_context if plan.kind == "study" else _load_ablation_context
    template = _create_environment().get_template(f"{plan.kind}.html")
    return template.render(
        name=study.name,
        plan=plan,
        score_name=formatting.get_score_name(plan),
        in_progress=in_progress,
        now=time.time(),
        metadata=read_study_metadata(study),
        usage=compute_resource_usage(study, results),
        failed=[result for result in results if result.status == "failed"],
        **load_context(study, results),
    )


def _load_study_context(study: StudyStorage, results: list[Result]) -> dict[str, Any]:
    targets = dict.fromkeys(record.measurement.target for record in study.read_measurements())
    targets.pop(study.plan.target, None)
    recommendation = build_recommendation(study)
    recommended = [pick.result for pick in recommendation.picks]
    detailed = select_detailed_models(select_nondominated(results), recommended)
    return {
        "recommendation": recommendation,
        "front": _build_front_section(
            study, study.plan.target, results, {r.model for r in recommended}
        ),
        "other_fronts": [_build_front_section(study, t, load_results(study, t)) for t in targets],
        "analysis": estimate_hyperparameter_effects(study),
        "inherited_count": sum(trial.parent is not None for trial in study.read_trials()),
        "trials": load_trial_details(study, detailed, results),
    }


def _build_front_section(
    study: StudyStorage,
    target: TargetInfo,
    results: list[Result],
    recommended: Collection[str] = (),
) -> FrontSection:
    limits, baselines = resolve_limits(study, target), load_baseline_results(study, results, target)
    by_model = {result.model: result for result in results + baselines}
    listed = dict.fromkeys(r.model for r in select_nondominated(results)[::-1] + baselines)
    y_title = formatting.get_score_label(study.plan, "Validation mAP50-95")
    charts = build_front_charts(
        list(by_model.values()), study.plan, target, limits, y_title, recommended
    )
    rows = [by_model[model] for model in listed]
    return FrontSection(
        target, limits, charts, rows, summarize_trials(study, rows), assign_trial_colors(results)
    )


def _load_ablation_context(study: StudyStorage, results: list[Result]) -> dict[str, Any]:
    rows, plan, limits = read_rows(study), study.plan, study.limits
    y_title = "Validation mAP50-95, mean over seeds"
    return {
        "best_rows": summarize_best_rows(rows),
        "limits": limits,
        "charts": build_front_charts(
            compute_mean_results(rows), plan, plan.target, limits, y_title
        ),
        "tables": build_ablation_tables(study),
        "figures": {
            caption: path.read_bytes() for path, caption in list_saved_figures(study).items()
        },
        "trials": load_trial_details(
            study, [row.finished[0] for row in rows if row.finished], results
        ),
    }


@functools.cache
def _create_environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(TEMPLATE_DIRECTORY),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    environment.globals.update(
        get_plotlyjs=get_plotlyjs, SPLIT_STYLES=SPLIT_STYLES, SAMPLE_SPLIT=SAMPLE_SPLIT
    )
    environment.globals["formatting"] = formatting
    environment.filters.update(
        number=formatting.format_number,
        base64=lambda content: base64.b64encode(content).decode(),
        candidate=descriptions.describe_candidate,
        pluralize=pluralize,
        duration=format_duration,
        energy_label=descriptions.get_energy_label,
        has_excluded_precision=has_excluded_precision,
        has_learned=has_learned,
        meter=descriptions.describe_meter,
        scope=descriptions.describe_scope,
        target=descriptions.describe_target,
    )
    return environment

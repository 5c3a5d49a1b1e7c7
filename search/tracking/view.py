"""The pages of a study in MLflow's UI. A browser test checks their internal formats."""

import json

from ..storage.schema import Plan
from .entries import SIZE_CURVE_METRIC, to_milliseconds

VIEW_TAG = "mlflow.sharedViewState.pareto"
WORKFLOW_QUERY = "workflowType=machine_learning"  # the default is MLflow's layout for LLMs


def build_start_route(experiment_id: str, chart_run_id: str | None) -> str:
    """Return the URL fragment of the front's image, or without one that of the saved view.

    MLflow's own charts cannot label a point, and its scatter plot has no logarithmic axis.
    """
    if chart_run_id:
        return _build_artifact_route(experiment_id, chart_run_id, "front.png")
    return _build_view_route(experiment_id)


def build_description(experiment_id: str, chart_run_id: str) -> str:
    """Return the Markdown links that MLflow shows above the experiment's runs."""
    routes = {
        "Pareto front": build_start_route(experiment_id, chart_run_id),
        "Report": _build_artifact_route(experiment_id, chart_run_id, "report.html"),
        "Compare the finished runs": _build_view_route(experiment_id),
    }
    return " · ".join(f"[{title}]({route})" for title, route in routes.items())


def _build_artifact_route(experiment_id: str, run_id: str, name: str) -> str:
    return f"#/experiments/{experiment_id}/runs/{run_id}/artifacts/{name}?{WORKFLOW_QUERY}"


def _build_view_route(experiment_id: str) -> str:
    query = f"viewStateShareKey=pareto&compareRunsMode=CHART&{WORKFLOW_QUERY}"
    return f"#/experiments/{experiment_id}/runs?{query}"


def build_pareto_view(plan: Plan) -> str:
    """Return the JSON value of `VIEW_TAG`: accuracy against energy on the target of `plan`."""
    source = plan.target.energy_source
    energy = "Estimated energy" if source == "estimate" else f"Energy by {source}"
    title = f"{energy} on {plan.target.device}"  # the page shows only about 45 characters
    section = {
        "uuid": "pareto",
        "name": f"Synthetic. {title}" if plan.synthetic else title,
        "display": True,
        "isReordered": True,
        "columns": 1,
        "cardHeight": 460,
    }
    chart = {
        "uuid": "accuracy-against-energy",
        "type": "SCATTER",
        "metricSectionId": section["uuid"],
        "deleted": False,
        "isGenerated": False,
        "runsCountToCompare": 100,
        "xaxis": {"key": "energy_mj", "type": "METRIC"},
        "yaxis": {"key": "map50_95", "type": "METRIC"},
    }
    size_chart = {
        "uuid": "accuracy-against-input-size",
        "type": "LINE",
        "metricSectionId": section["uuid"],
        "deleted": False,
        "isGenerated": False,
        "runsCountToCompare": 100,
        "metricKey": SIZE_CURVE_METRIC,
        "selectedMetricKeys": [SIZE_CURVE_METRIC],
        "xAxisKey": "step",
        "xAxisScaleType": "linear",
        "scaleType": "linear",
        "lineSmoothness": 0,
    }
    state = {
        "searchFilter": "tags.status = 'finished'",
        # The page loads only the first 100 runs, so sort the front first.
        "orderByKey": "tags.`pareto`",
        "orderByAsc": False,
        "runsHiddenMode": "SHOW_ALL",
        "runListHidden": False,
        "selectedColumns": [
            "metrics.`map50_95`",
            "metrics.`energy_mj`",
            "params.`input_size`",
            "params.`dtype`",
            "tags.`parent`",
            "tags.`energy_source`",
            "tags.`pareto`",
            "tags.`candidate`",
        ],
        "isAccordionReordered": True,
        "compareRunSections": [section],
        "compareRunCharts": [chart, size_chart] if plan.space.input_sizes else [chart],
    }
    created_at = to_milliseconds(plan.created_at)
    return json.dumps({"name": "Pareto front", "createdAt": created_at, "state": json.dumps(state)})

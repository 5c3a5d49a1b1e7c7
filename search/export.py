"""The entry point for exporting a MODEL argument, with what its study knows about it."""

from collections.abc import Mapping
from pathlib import Path

from msgspec.structs import replace

from ..blocks.errors import get_registered
from ..pipelines.data.config import DataChoice
from ..pipelines.export import bundle
from ..pipelines.export.costs import ExportCost
from ..pipelines.export.formats import EXPORT_FORMATS
from ..pipelines.runtimes.registry import Runtime
from .analysis.results import get_cost_fields, select_measurements
from .storage.model_resolver import TrialModel, resolve_model


def export_model(
    model: str | Path,
    out: Path,
    data: DataChoice | None = None,
    *,
    format: str | None = None,
    min_recall: Mapping[str, float] | None = None,
    root: Path = Path(),
) -> bundle.Export:
    """Like `pipelines.export_model`, for any MODEL argument under `root`.

    A trial takes its study's `min_recall` unless one is given, and its model card has the study's
    measurement of the same variant, if there is one.
    """
    reference = resolve_model(model, root, allow_preset=not Path(model).exists())
    cost = notice = None
    if isinstance(reference, TrialModel):
        min_recall = reference.study.min_recall if min_recall is None else min_recall
        runtime = get_registered("--format", format, EXPORT_FORMATS) if format else None
        cost = _find_cost(reference, runtime or reference.deployment.runtime)
        notice = None if format else _describe_other_runtime(reference)
    export = bundle.export_model(
        reference.path, out, data, format=format, min_recall=min_recall, cost=cost
    )
    return replace(export, warning=" ".join(filter(None, [export.warning, notice])) or None)


def _describe_other_runtime(model: TrialModel) -> str | None:
    """Return a notice if `model` is exported as ONNX, but its study measured another runtime."""
    measured = model.study.plan.target.runtime
    if measured and measured != model.deployment.runtime == Runtime.ONNX_RUNTIME:
        return (
            f"This is ONNX, but the study measured {measured}: pass --format {measured} for that."
        )
    return None


def _find_cost(model: TrialModel, runtime: Runtime) -> ExportCost | None:
    """Return the measurement of `model` in `runtime` on its study's own device, if there is one."""
    study = model.study
    costs = select_measurements(study, replace(study.plan.target, runtime=runtime))
    key = study.get_measurement_key(model.trial, model.deployment)
    if not (fields := get_cost_fields(costs, key, study.frame)):
        return None
    return ExportCost(*(fields[name] for name in ExportCost.__struct_fields__))

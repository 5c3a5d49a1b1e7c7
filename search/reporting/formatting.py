"""Numbers, names and hyperparameters as the report and its charts print them."""

import math
import time

from ...blocks.config import Architecture, Choice
from ..analysis.results import Result
from ..storage.schema import Plan


def format_number(value: float) -> str:
    """Format `value` to at least three significant digits, without an exponent."""
    decimals = max(2 - math.floor(math.log10(abs(value))), 0) if value else 0
    return f"{value:,.{decimals}f}"


def format_signed(value: float, decimals: int) -> str:
    return f"{value:+z,.{decimals}f}".replace("-", "\N{MINUS SIGN}")


def format_points(difference: float) -> str:
    """Format a `difference` of scores from 0 to 1 in signed percentage points."""
    return format_signed(100 * difference, 1)


def format_percent_change(log_ratio: float) -> str:
    return f"{format_signed(100 * math.expm1(log_ratio), 0)}%"


def format_timestamp(timestamp: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M %Z", time.localtime(timestamp))


def format_energy(joules: float) -> str:
    return f"{format_number(joules / 1e3)} kJ ({format_number(joules / 3600)} Wh)"


def format_choice(value: Choice) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    return "default" if value is None else str(value)


def format_short_name(result: Result) -> str:
    """Return the row's name, or else the MODEL name without the study, such as `12:160px:int8`."""
    if result.row and not result.is_variant:
        return result.row
    return f"{result.trial}{result.deployment.suffix}"


def format_trial_name(result: Result) -> str:
    """Return the name of the row of `result`, or else one such as `Trial 12`."""
    return result.row or f"Trial {result.trial}"


def format_deployment(result: Result) -> str:
    """Return the input size and precision of `result`, such as `160 px, INT8`."""
    runtime = "" if result.deployment.is_onnx else f", {result.runtime}"
    return f"{result.input_size} px, {result.deployment.precision.upper()}{runtime}"


def get_score_name(plan: Plan) -> str:
    """Return "accuracy", or "agreement" if the validation images of `plan` are model-labelled."""
    return "agreement" if plan.data.is_model_labeled else "accuracy"


def get_score_label(plan: Plan, label: str) -> str:
    """Return the axis or column `label` of a score, with a qualifier if it is not accuracy."""
    return f"{label}, agreement with the teacher" if plan.data.is_model_labeled else label


def format_choices(result: Result, plan: Plan) -> dict[str, str]:
    """Return the architecture and loss of `result`, and the recipe keys that `plan` searches."""
    searched_keys = [key for key, axis in plan.space.axes.items() if len(axis) > 1]
    keys = [*Architecture.__struct_fields__, "loss", *searched_keys]
    return {key: format_choice(result.config[key]) for key in keys} if result.config else {}

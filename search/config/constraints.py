"""Constraints on a model's cost, and the time and trial budget of a study."""

import math
import re
import time
from typing import Protocol

from msgspec import Struct, structs

from ...blocks.errors import InputError

UNITS = {"energy_mj": "mJ", "latency_ms": "ms", "params": "parameters"}

# Fractions of the time budget by which a study may overrun before it stops running trials, and
# before it skips the optional finalization steps.
TRAINING_OVERRUN, FINALIZATION_OVERRUN = 0.03, 0.05

UNIT_SECONDS = {"d": 86400, "h": 3600, "m": 60, "s": 1}
_TERM = re.compile(r"(\d+(?:\.\d+)?) ?([dhms])(?:ays?|(?:ou)?rs?|in(?:ute)?s?|ec(?:ond)?s?)? ?")


class ModelCosts(Protocol):
    """The costs that `Limits` constrains. None is an unknown cost."""

    @property
    def effective_mj(self) -> float | None: ...
    @property
    def effective_ms(self) -> float | None: ...
    @property
    def params(self) -> int | None: ...


class Limits(Struct, frozen=True):
    """Upper bounds on a model's cost.

    When a study resumes, None keeps the stored limit and `math.inf` clears it.

    Attributes:
        energy_mj: Maximum energy per frame on the target, from decoded pixels to boxes.
        latency_ms: Maximum latency per frame, with the same scope.
        params: Maximum parameter count.
    """

    energy_mj: float | None = None
    latency_ms: float | None = None
    params: int | float | None = None

    @property
    def active(self) -> dict[str, float]:
        """The finite limits, by field name."""
        values = structs.asdict(self)
        return {key: value for key, value in values.items() if value not in (None, math.inf)}

    @property
    def needs_measurement(self) -> bool:
        """Whether there is a limit on energy or latency."""
        return bool(self.active.keys() - {"params"})

    def apply_overrides(self, overrides: Limits) -> Limits:
        """Return these limits with each one that `overrides` sets or clears replaced."""
        changes = {k: v for k, v in structs.asdict(overrides).items() if v is not None}
        return Limits(**structs.replace(self, **changes).active)

    def __bool__(self) -> bool:
        return bool(self.active)

    def __str__(self) -> str:
        return _format_quantities(self.active)

    def compute_violation(self, model: ModelCosts) -> float:
        """Return the largest relative violation of a limit by `model`, or 0 if there is none.

        For example, 6 mJ against a limit of 5 mJ gives 0.2. An unknown cost violates no limit.
        """
        return max([1.0, *(_get_cost(model, k) / limit for k, limit in self.active.items())]) - 1

    def format_costs(self, model: ModelCosts) -> str:
        """Return the costs of `model` that have a limit, such as `4 mJ and 1.14 ms`."""
        return _format_quantities({key: _get_cost(model, key) for key in self.active})


def _get_cost(model: ModelCosts, limit_name: str) -> float:
    costs = {"energy_mj": model.effective_mj, "latency_ms": model.effective_ms}
    return costs.get(limit_name, model.params) or 0


def _format_quantities(quantities: dict[str, float]) -> str:
    return " and ".join(
        f"{value:,.0f} {UNITS[key]}" if value >= 1000 else f"{value:.3g} {UNITS[key]}"
        for key, value in quantities.items()
    )


def parse_duration(text: str) -> float:
    """Return the number of seconds in `text`, such as `90s`, `40m` or `1h30m`.

    Raises:
        InputError: `text` is not a positive duration with units.
    """
    terms = _TERM.findall(text.lower())
    seconds = sum(float(count) * UNIT_SECONDS[unit] for count, unit in terms)
    if _TERM.sub("", text.lower()) or not seconds:
        raise InputError(f"--time {text} is not a duration. Write it as 90s, 40m or 1h30m.")
    return seconds


def format_duration(seconds: float) -> str:
    """Format `seconds` with at most two units, in the syntax of `--time`."""
    minutes, seconds = divmod(max(round(seconds), 0), 60)
    if minutes >= 60:
        return f"{minutes // 60}h{minutes % 60:02}m".removesuffix("00m")
    return f"{minutes}m{seconds:02}s".removesuffix("00s") if minutes else f"{seconds}s"


class Budget:
    """The time and trial budget of a study, over all of its runs.

    Args:
        seconds: Time budget, or None for no limit.
        trials: Maximum number of trials that start training, or None for no limit.
        origin: `time.monotonic()` at the start of this run, minus the time of earlier runs.
    """

    def __init__(self, seconds: float | None, trials: int | None, origin: float) -> None:
        self.seconds = seconds or math.inf
        self.trials = trials or math.inf
        self._origin = origin

    @property
    def has_time_limit(self) -> bool:
        return math.isfinite(self.seconds)

    @property
    def elapsed_seconds(self) -> float:
        return time.monotonic() - self._origin

    def get_remaining_seconds(self, overrun: float = 0.0) -> float:
        """Return the seconds left in the time budget, extended by the fraction `overrun`."""
        return self.seconds * (1 + overrun) - self.elapsed_seconds

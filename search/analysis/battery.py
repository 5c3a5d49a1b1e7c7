"""Mean power and battery life at a frame rate."""

from collections.abc import Iterable, Sequence

from msgspec.structs import replace

from ...blocks.errors import InputError
from .results import Result

HOURS_PER_DAY = 24


def add_battery_life(
    results: Iterable[Result],
    fps: float | None,
    battery_wh: float | None = None,
    sleep_watts: float | None = None,
) -> list[Result]:
    """Return `results` with `power_at_fps_w` and `battery_days`, unless they are too slow.

    Args:
        results: The models, with their costs.
        fps: The frame rate. If it is None, `results` are returned as they are.
        battery_wh: The battery's usable energy, in watt-hours.
        sleep_watts: The power between two frames. The default is each result's `idle_w`.

    Raises:
        InputError: A value is out of range, or is given without `fps`.
    """
    check_battery_settings(fps, battery_wh, sleep_watts)

    def add_fields(result: Result) -> Result:
        if not (fps and result.power_at_fps_w and result.effective_mj and result.effective_ms):
            return result
        watts = result.power_at_fps_w
        if sleep_watts is not None:
            watts = fps * result.effective_mj / 1e3 + sleep_watts * (
                1 - fps * result.effective_ms / 1e3
            )
        days = battery_wh and battery_wh / watts / HOURS_PER_DAY
        return replace(result, power_at_fps_w=watts, battery_days=days)

    return list(map(add_fields, results))


def check_battery_settings(
    fps: float | None, battery_wh: float | None, sleep_watts: float | None
) -> None:
    """Raise the errors of `add_battery_life`."""
    if not fps and (battery_wh, sleep_watts) != (None, None):
        raise InputError("--battery-wh and --sleep-watts need the frame rate. Pass --fps.")
    if battery_wh is not None and not 0 < battery_wh < float("inf"):
        raise InputError(f"--battery-wh must be above 0, not {battery_wh:g}.")
    if sleep_watts is not None and not 0 <= sleep_watts < float("inf"):
        raise InputError(f"--sleep-watts must be 0 or more, not {sleep_watts:g}.")


def describe_idle_power(results: Sequence[Result], sleep_watts: float | None) -> str | None:
    """Return which power `add_battery_life` took between frames, or None if it took none."""
    if not (result := next((r for r in results if r.power_at_fps_w), None)):
        return None
    if sleep_watts is not None:
        return f"Between frames the device draws {sleep_watts:g} W. Waking it is not counted."
    if result.energy_source == "estimate":
        return (
            f"The idle power of {result.idle_w:.2f} W is assumed, not measured, and dominates at a "
            "low frame rate. Pass your device's as --sleep-watts."
        )
    return f"Between frames the device idles at the measured {result.idle_w:.2f} W."

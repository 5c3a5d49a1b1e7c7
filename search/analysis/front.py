"""Queries a study's Pareto front, on its own target or on another that it was measured on."""

from pathlib import Path

from msgspec.structs import replace

from ...blocks.errors import InputError
from ...pipelines.data.frame_spec import FrameSize, FrameSpec, override_frame_size
from ...pipelines.energy import AUTO_RUNTIME, TargetInfo, TargetSettings
from ...pipelines.utils.formatting import format_command
from ..config.constraints import Limits
from ..storage.study_storage import StudyStorage
from .battery import add_battery_life
from .results import Result, expand_runtimes, load_results, select_measurements


def find_measured_target(study: StudyStorage, settings: TargetSettings | None) -> TargetInfo:
    """Return the most recently measured target of `study` that matches `settings`.

    If `settings` is None, return the study's own target.

    Raises:
        InputError: No measurement matches `settings`.
    """
    if settings is None:
        return study.plan.target
    targets = [study.plan.target, *(r.measurement.target for r in study.read_measurements())]
    for info in reversed(targets):
        if (
            (info.name, info.threads) == (settings.name, settings.threads)
            and settings.provider in (None, info.provider)
            and settings.runtime in (None, AUTO_RUNTIME, info.runtime)
            and (info.energy_source == "power-log" or not settings.power_log)
        ):
            if settings.runtime == AUTO_RUNTIME:
                return replace(info, runtime=None)
            is_own = not settings.runtime and info.is_same_device(study.plan.target)
            return study.plan.target if is_own else info
    raise InputError(
        f"{study.name} has no measurements on --target {settings.name} with these settings. "
        f"Run `lpsearch measure {study.name}` with the same flags first."
    )


def find_measured_frame(
    study: StudyStorage, target: TargetInfo, frame_size: FrameSize | None
) -> FrameSpec | None:
    """Return the frame of `study`, resized to `frame_size` if that is given.

    Raises:
        InputError: `frame_size` is given and was not measured on `target`.
    """
    frame = override_frame_size(study.frame, frame_size)
    keys = (key for t in expand_runtimes(study, target) for key in select_measurements(study, t))
    if frame and frame_size and all(key.frame != frame for key in keys):
        command = ["lpsearch", "measure", study.name, "--frame-size", frame.size_label]
        raise InputError(
            f"{study.name} has no measurements of a {frame.size_label} frame on {target.name}. "
            f"Run `{format_command(command)}` with the same target flags first."
        )
    return frame


def front(
    name: str | None = None,
    *,
    everything: bool = False,
    target: TargetSettings | None = None,
    limits: Limits | None = None,
    fps: float | None = None,
    battery_wh: float | None = None,
    sleep_watts: float | None = None,
    frame_size: FrameSize | None = None,
    root: Path = Path(),
) -> list[Result]:
    """Return a study's Pareto front, in ascending order of energy.

    Args:
        name: The study. Defaults to the most recently run.
        everything: Also include the scored trials that are not on the front.
        target: Selects the measurements to use. Defaults to the study's own target.
        limits: Replace all of the study's stored limits.
        fps: The frame rate for `Result.power_at_fps_w`.
        battery_wh: The battery's energy, for `Result.battery_days`.
        sleep_watts: The power between frames. The default is the idle power.
        frame_size: Replaces the study's frame size.
        root: The directory that contains `studies/`.

    Raises:
        InputError: The study does not exist, or was not measured on `target` at `frame_size`.
    """
    study = StudyStorage.find(root, name)
    info = find_measured_target(study, target)
    results = load_results(study, info, fps, limits, find_measured_frame(study, info, frame_size))
    selected = [r for r in results if r.pareto or (everything and r.map50_95 is not None)]
    selected = add_battery_life(selected, fps, battery_wh, sleep_watts)
    return sorted(selected, key=lambda result: (result.energy_mj or 0, result.map50_95))

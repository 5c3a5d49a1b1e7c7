"""The meter that measures the energy of training."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from .device.machine import get_machine_name
from .device.meters.base import Meter, MeterUnavailableError, SampledMeter
from .device.meters.discovery import find_meter, is_estimate_forced
from .device.meters.estimate import CpuTimeEstimator
from .power_log import PowerLog


def _create_meter(device: str, power_log: str | None, power_column: str | None) -> Meter:
    if power_log:
        log = PowerLog(Path(power_log), power_column, device)
        name = f"{get_machine_name()}, {log.column}"
        meter = SampledMeter(log.source, name, log.read_watts, log.period_s / 4, log.settle_s)
        meter.error_hint = f"Check that column of --power-log {power_log}."
        return meter
    try:
        return find_meter(device, is_estimate_forced())
    except MeterUnavailableError as error:
        return CpuTimeEstimator(str(error))


@contextmanager
def open_meter(
    device: str, power_log: str | None = None, power_column: str | None = None
) -> Iterator[Meter]:
    """Open the meter of `device`. Without one, estimate energy from this process's CPU time.

    Args:
        device: "cpu", "mps", "cuda:N" or "GPU-<uuid>".
        power_log: A CSV log of this device's power, which replaces its meter. See
            `TargetSettings.get_training_power_log`.
        power_column: The column of `power_log`, as in `--power-column`.

    Raises:
        InputError: The meter or the log is faulty.
    """
    with closing(_create_meter(device, power_log, power_column)) as meter:
        meter.read_joules()
        yield meter

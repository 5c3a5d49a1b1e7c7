"""NVIDIA Jetson modules, through their INA3221 and INA238 power monitors."""

from __future__ import annotations

from functools import partial
from pathlib import Path
from typing import Callable, Iterator

from ..machine import get_machine_name
from .base import Meter, MeterUnavailableError, SampledMeter

DRIVER_DIRECTORY = Path("/sys/bus/i2c/drivers")
# Each set of rails sums to the total power. The first that is present is used.
RAIL_SETS = (
    ["VDD_IN"],  # Orin Nano and NX, Xavier NX, TX1 and TX2
    ["POM_5V_IN"],  # Nano
    ["VDD_GPU_SOC", "VDD_CPU_CV", "VIN_SYS_5V0"],  # AGX Orin
    ["GPU", "CPU", "SOC", "CV", "VDDRQ", "SYS5V"],  # AGX Xavier
    ["VIN", "VDD_CPU_SOC_MSS"],  # Thor's developer kit, whose input includes its other rails
    ["VDD_GPU", "VDD_CPU_SOC_MSS", "VIN_SYS_5V0"],  # Thor
)
INPUT_RAIL = "VIN"


def _read_product(*paths: Path, scale: float) -> float:
    for path in paths:
        scale *= int(path.read_text().split()[0])  # JetPack 4 may append a unit
    return scale


def _iter_rails() -> Iterator[tuple[str, Callable[[], float]]]:
    """Yield the name of each rail, and a function that returns its watts."""
    for label in DRIVER_DIRECTORY.glob("ina3221/*/hwmon/*/in*_label"):
        channel = label.name[len("in") : -len("_label")]
        paths = (label.with_name(f"{kind}{channel}_input") for kind in ("in", "curr"))  # mV, mA
        yield label.read_text().strip(), partial(_read_product, *paths, scale=1e-6)
    for label in DRIVER_DIRECTORY.glob("ina3221x/*/iio:device*/rail_name_*"):  # JetPack 4
        milliwatts = label.with_name(f"in_power{label.name.rpartition('_')[2]}_input")
        yield label.read_text().strip(), partial(_read_product, milliwatts, scale=1e-3)
    for microwatts in DRIVER_DIRECTORY.glob("ina238/*/hwmon/*/power1_input"):
        yield INPUT_RAIL, partial(_read_product, microwatts, scale=1e-6)


def find_jetson_meter() -> Meter | None:
    """Return the meter of the whole module, or None if this is not a supported Jetson."""
    try:
        rails = dict(_iter_rails())
        names = next((names for names in RAIL_SETS if rails.keys() >= set(names)), None)
        if names is None:
            return None
        readers = [rails[INPUT_RAIL]] if INPUT_RAIL in names else [rails[name] for name in names]

        def read_watts() -> float:
            return sum(read_rail() for read_rail in readers)

        read_watts()
    except PermissionError:
        raise MeterUnavailableError(
            "Reading the power rails requires root. To grant access until the next boot: "
            f"sudo chown -R $USER {DRIVER_DIRECTORY}/ina*/*-00*/"
        ) from None
    return SampledMeter("jetson", get_machine_name(), read_watts, poll_s=0.05, settle_s=0.3)

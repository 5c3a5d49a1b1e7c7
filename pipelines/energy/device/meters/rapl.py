"""Intel and AMD processors on Linux, through the RAPL counters of the powercap interface."""

from __future__ import annotations

from itertools import chain
from pathlib import Path

from ..machine import get_machine_name, is_bare_metal_x86
from .base import Meter, MeterUnavailableError, PolledMeter

POWERCAP_DIRECTORY = Path("/sys/class/powercap")
# Docker and Podman mask that directory, so a container needs the host's zones at another path.
MOUNTED_DIRECTORY = Path("/host/intel-rapl")
CONTAINER_MARKERS = Path("/.dockerenv"), Path("/run/.containerenv")
CONTAINER_ADVICE = (
    "A container hides RAPL. Start it with -v /sys/class/powercap/intel-rapl:/host/intel-rapl:ro"
)


class RaplMeter(PolledMeter):
    """Sums the counters in the powercap directories `zones`, and corrects for wraparound."""

    source = "rapl"
    window_s = 0.2
    settle_s = 0.05
    poll_s = 30.0  # a counter wraps after minutes, and must not wrap twice between polls

    def __init__(self, zones: list[Path]) -> None:
        super().__init__(get_machine_name())
        self._ranges_uj = {zone: int((zone / "max_energy_range_uj").read_text()) for zone in zones}
        self._last_uj = self._read_zones_uj()
        self._total_uj = 0

    def _read_zones_uj(self) -> dict[Path, int]:
        return {zone: int((zone / "energy_uj").read_text()) for zone in self._ranges_uj}

    def _poll_sensor(self) -> None:
        with self._lock:
            for zone, count_uj in self._read_zones_uj().items():
                self._total_uj += (count_uj - self._last_uj[zone]) % self._ranges_uj[zone]
                self._last_uj[zone] = count_uj

    def _compute_total_joules(self) -> float:
        self._poll_sensor()
        return self._total_uj / 1e6


def find_rapl_meter() -> Meter | None:
    """Return the meter of all CPU packages and DRAM, or None if this machine has no RAPL."""
    mounted = (MOUNTED_DIRECTORY.glob(f"{'intel-rapl:*/' * depth}name") for depth in (1, 2))
    paths = [*POWERCAP_DIRECTORY.glob("intel-rapl:*/name")] or [*chain(*mounted)]
    # The other zones are part of a package (core, uncore), or include or repeat it (psys, mmio).
    zones = [path.parent for path in paths if path.read_text().startswith(("package-", "dram"))]
    if not zones:
        if is_bare_metal_x86() and any(marker.exists() for marker in CONTAINER_MARKERS):
            raise MeterUnavailableError(CONTAINER_ADVICE)
        if is_bare_metal_x86():
            raise MeterUnavailableError("Load the RAPL driver: sudo modprobe intel_rapl_msr")
        return None
    try:
        return RaplMeter(zones)
    except PermissionError:
        raise MeterUnavailableError(
            "Reading RAPL requires root. To grant access until the next boot, run on the host: "
            f"sudo chown $USER {POWERCAP_DIRECTORY}/intel-rapl:*/energy_uj"
        ) from None

"""The Raspberry Pi 5, through its PMIC, which does not supply USB devices and HATs.

The PMIC's outputs omit its own losses and all that runs on 5 V, about a quarter of the board's
power. A published fit against a USB meter adds them: https://github.com/jfikar/RPi5-power.
"""

from __future__ import annotations

import re
import subprocess

from ..machine import get_machine_name
from .base import Meter, MeterUnavailableError, SampledMeter

BOARD_SLOPE, BOARD_OFFSET_W = 1.1451, 0.5879


def _read_watts() -> float:
    # Lines read "VDD_CORE_A current(7)=1.91102000A" and "VDD_CORE_V volt(15)=0.87355220V".
    text = subprocess.check_output(
        ["vcgencmd", "pmic_read_adc"], text=True, stderr=subprocess.DEVNULL, timeout=10
    )
    volts = dict(re.findall(r"(\w+)_V volt\(\d+\)=([\d.]+)V", text))
    amps = re.findall(r"(\w+)_A current\(\d+\)=([\d.]+)A", text)
    pmic_w = sum(float(current) * float(volts[rail]) for rail, current in amps)
    return pmic_w and BOARD_SLOPE * pmic_w + BOARD_OFFSET_W  # zero stays a detectable fault


def find_raspberry_pi_meter() -> Meter | None:
    """Return the meter of the board, or None if this is not a Raspberry Pi 5."""
    board = get_machine_name()
    if not board.startswith(("Raspberry Pi 5", "Raspberry Pi Compute Module 5")):
        return None
    try:
        _read_watts()
    except FileNotFoundError:
        raise MeterUnavailableError("Install vcgencmd: sudo apt install raspi-utils") from None
    except subprocess.CalledProcessError:
        raise MeterUnavailableError(
            "vcgencmd needs the video group: sudo usermod -aG video $USER, then log in again."
        ) from None
    return SampledMeter("pi-pmic", board, _read_watts, poll_s=0.1, settle_s=0.2)

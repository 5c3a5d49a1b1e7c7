"""Where benchmarks keep their figures."""

import json
from datetime import date
from pathlib import Path

from lpsearch.pipelines.energy.device.machine import get_machine_name
from lpsearch.pipelines.utils.system import get_core_count

RESULTS = Path(__file__).parent / "results"


def load(name: str) -> dict:
    path = RESULTS / f"{name}.json"
    return json.loads(path.read_text()) if path.exists() else {}


def record(name: str, leg: str, figures: dict) -> None:
    """Print one leg's figures, and keep them beside those of the benchmark's other legs."""
    figures = {
        "date": str(date.today()),
        "cpu": get_machine_name(),
        "cores": get_core_count(),
        **figures,
    }
    print(leg, json.dumps(figures, indent=2))
    RESULTS.mkdir(exist_ok=True)
    (RESULTS / f"{name}.json").write_text(json.dumps(load(name) | {leg: figures}, indent=2) + "\n")

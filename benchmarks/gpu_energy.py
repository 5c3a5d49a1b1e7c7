"""Measures how well GFLOPs and latency predict the energy that a GPU's meter reports.

python benchmarks/gpu_energy.py [--target cuda]
"""

import argparse
import tempfile
from pathlib import Path

import figures
import numpy as np
from scipy import stats

from lpsearch.blocks import PRESETS, apply_overrides
from lpsearch.pipelines.data.input_shape import SQUARE
from lpsearch.pipelines.energy import TargetSettings, open_target
from lpsearch.pipelines.profiling.measurement import GraphSpec
from lpsearch.pipelines.profiling.profiler import build_artifact, measure_artifacts

MODELS = [
    (preset, size)
    for preset in ("plain", "mobile", "shuffle-dw", "yolov5s")
    for size in (128, 640, 1280)
]

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--target", default="cuda")
    settings = TargetSettings(parser.parse_args().target)
    candidates = (apply_overrides(PRESETS[preset], {"image_size": size}) for preset, size in MODELS)
    with tempfile.TemporaryDirectory() as directory, open_target(settings) as target:
        graphs = (GraphSpec(candidate.architecture, 6, SQUARE) for candidate in candidates)
        artifacts = [build_artifact(graph, Path(directory)) for graph in graphs]
        measurements = measure_artifacts(artifacts, target, precise=False)
    keys = "latency_ms", "energy_mj", "power_w"
    models = {
        f"{preset} {size}": {
            "gflops": round(measurement.gflops, 3),
            "disturbed": measurement.reading.disturbed,
            **{key: round(getattr(measurement.reading, key), 3) for key in keys},
        }
        for (preset, size), measurement in zip(MODELS, measurements, strict=True)
    }
    result = {"device": target.info.device, "energy_source": target.info.energy_source}
    result |= {"idle_w": round(measurements[0].reading.idle_w, 1), "models": models}
    energy = np.log([model["energy_mj"] for model in models.values()])
    for predictor in "gflops", "latency_ms":
        values = np.log([model[predictor] for model in models.values()])
        residuals = np.abs(np.polyval(np.polyfit(values, energy, 1), values) - energy)
        result[predictor] = {
            "kendall_tau": round(stats.kendalltau(values, energy).statistic, 2),
            "median_error_of_power_law": round(np.expm1(np.median(residuals)), 3),
        }
    figures.record("gpu_energy", target.info.provider, result)

"""Latency and accuracy by runtime and precision, for front models that are measured in one run.

python benchmarks/runtimes.py STUDY/3:96px STUDY/7:160px STUDY/7 --root DIR
"""

import argparse
from itertools import product
from pathlib import Path

import figures

from lpsearch import pipelines, search
from lpsearch.pipelines.export.onnx_model import open_model_file, resolve_model_file
from lpsearch.pipelines.runtimes.registry import import_runtime

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", help="fp32 variants")
    parser.add_argument("--root", type=Path, default=Path())
    arguments = parser.parse_args()
    cases = [*product(arguments.models, pipelines.Runtime, ("", ":int8"))]
    paths = [
        resolve_model_file(search.find_model(f"{model}{precision}:{runtime}", arguments.root))
        for model, runtime, precision in cases
    ]
    rows: dict[str, dict] = {model: {} for model in arguments.models}
    results = search.measure_models(paths)
    for (model, runtime, _), path, result in zip(cases, paths, results, strict=True):
        metadata = open_model_file(path)[1]
        rows[model] |= {
            "config": metadata.candidate.config,
            "input_size": metadata.shape.image_size,
        }
        rows[model][f"{runtime} {metadata.dtype}"] = {
            "version": import_runtime(runtime).VERSION,
            "latency_ms": round(result.latency_ms, 3),
            "map50_95": round(metadata.accuracy.map50_95, 4),
            "disturbed": result.disturbed,
        }
    for model, row in rows.items():
        figures.record("runtimes", model, row)

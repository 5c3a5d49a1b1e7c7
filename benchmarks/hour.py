"""A one-hour study's front beside Ultralytics' YOLO26n, trained to convergence at three sizes.

    python benchmarks/front_quality.py DATA --work DIR current-60m
    python benchmarks/hour.py DATA --work DIR --peer-python PYTHON [--legs ...]

`peer.py` says how to install the peer. Its legs resume if they are interrupted. `compare` adds its
ONNX files to the study as baselines, measures both sides in one pass, and draws the chart. Models
are selected on the validation split and reported on the test split.
"""

import argparse
import json
import time
import timeit
from collections import defaultdict
from functools import partial
from itertools import compress
from pathlib import Path

import figures
import matplotlib.pyplot as plt
import numpy as np
from dataset_copies import ensure_test_split
from matplotlib.ticker import LogLocator
from peer import EXPORT_OPTIONS, Peer

from lpsearch import pipelines, search
from lpsearch.pipelines.energy.device.meters.estimate import BUSY_W
from lpsearch.pipelines.runtimes import onnx_runtime, openvino_runtime
from lpsearch.pipelines.runtimes.session import create_sample_inputs
from lpsearch.search.analysis.pareto import compute_pareto_mask
from lpsearch.search.reporting.style import ACCENT_COLOR, FRONT_COLOR, MUTED_COLOR, use_chart_style
from lpsearch.search.storage.study_storage import StudyStorage

PEER_SIZES = {f"peer-{size}": size for size in (128, 192, 320)}
DETR, DETR_CLASS_MAP = "hf:facebook/detr-resnet-50", {"motorcycle": "motorbike"}
ROUND_COUNT, REPEAT_COUNT = 15, 10


def score_detr(data: Path) -> dict:
    """Score the COCO-trained DETR. Its energy is the estimate's, from the CPU time of scoring."""
    dataset, split = pipelines.load_split(pipelines.DataChoice(str(data)), "test")
    options, start = pipelines.ModelOptions(class_map=DETR_CLASS_MAP), time.process_time()
    assessment = pipelines.score_model(Path(DETR), dataset, split, "cpu", options=options)
    seconds = (time.process_time() - start) / assessment.image_count
    return {
        "test": round(assessment.accuracy.map50_95, 4),
        "frame_mj": round(1e3 * BUSY_W * seconds),
    }


def measure_runtime_ratios(peer: Peer) -> dict[str, float]:
    """Return the latency of each export in each runtime, over that of fp32 in ONNX Runtime."""
    calls, paths = {}, {kind: peer.export(kind) for kind in EXPORT_OPTIONS}
    for kind, path in paths.items():
        if path.is_file():
            session = onnx_runtime.open_session(str(path), "cpu", 0, 1)
            inputs = create_sample_inputs(session)
            calls[f"{kind} in onnxruntime"] = partial(session.run, None, inputs)
    for kind, path in paths.items():
        file = path if path.is_file() else next(path.glob("*.xml"))
        request = openvino_runtime.compile_model(str(file), 1).create_infer_request()
        calls[f"{kind} in openvino"] = partial(
            request.infer, [*inputs.values()], share_outputs=True
        )
    rounds = [
        [min(timeit.repeat(call, number=1, repeat=REPEAT_COUNT)) for call in calls.values()]
        for _ in range(ROUND_COUNT)
    ]
    seconds = np.median(rounds, axis=0)
    return dict(zip(calls, (seconds / seconds[0]).round(3).tolist(), strict=True))


def describe_model(cost: search.Result, scores: dict[str, float], runtime_ratio: float) -> dict:
    """Return the scores by split and the energies, with the network's scaled by `runtime_ratio`."""
    saving = (1 - runtime_ratio) * cost.energy_mj
    return {
        "model": Path(cost.model).name,
        **{split: round(score, 4) for split, score in scores.items()},
        "network_mj": round(cost.energy_mj - saving, 2),
        "frame_mj": round(cost.frame_mj - saving, 2),
    }


def read_scores(study: StudyStorage, files: list[Path]) -> dict[str, dict[str, float]]:
    """Return mAP50-95 by split for each model that has been on the front, and for `files`."""
    scores = defaultdict(dict)
    for record in study.read_assessments():
        name = f"{study.name}/{record.trial}{record.deployment.suffix}"
        scores[name][record.split] = record.assessment.accuracy.map50_95
    baselines = {record.name: record.assessments for record in study.read_baselines()}
    for file in files:
        scores[str(file)] = {
            split: a.accuracy.map50_95 for split, a in baselines[file.name].items()
        }
    return scores


def compare_fronts(peers: list[Peer], root: Path) -> dict:
    """For each of `peers`, find the cheapest model that reaches its validation score.

    The peer gets the score of its fp32 file and the energy of its fastest runtime and precision.
    """
    files, study = [peer.export() for peer in peers], StudyStorage.find(root)
    if {file.name for file in files} - {record.name for record in study.read_baselines()}:
        search.measure_study(study.name, search.Settings(root=root, baselines=(*files,)))
    # The study's last pass covers only its present contenders, and a VM's speed drifts.
    scores, frame_size = read_scores(study, files), (study.frame.width, study.frame.height)
    costs = search.measure_models([*scores], search.Settings(root=root, frame_size=frame_size))
    models = [describe_model(cost, scores[cost.model], 1) for cost in costs[: -len(peers)]]
    mask = compute_pareto_mask([(model["frame_mj"], model["val"]) for model in models])
    front, points = sorted(compress(models, mask), key=lambda model: model["frame_mj"]), []
    for peer, cost in zip(peers, costs[-len(peers) :], strict=True):
        runtimes = measure_runtime_ratios(peer)
        point = describe_model(cost, scores[cost.model], min(runtimes.values()))
        point |= {"input_size": peer.image_size, "runtime_ratios": runtimes}
        if match := next((model for model in front if model["val"] >= point["val"]), None):
            ratios = {key: round(match[key] / point[key], 3) for key in ("network_mj", "frame_mj")}
            point |= {"match": match, "ratios": ratios}
        points.append(point)
    return {"energy_source": costs[0].energy_source, "front": front, "peer": points}


def draw_fronts(legs: dict, title: str, path: Path) -> None:
    """Plot test scores against the energy from frame to boxes."""
    front, peer = legs["compare"]["front"], legs["compare"]["peer"]
    series = [("lpsearch, one hour on one core", front, FRONT_COLOR)]
    series += [("YOLO26n, without COCO weights", peer, ACCENT_COLOR)]
    series += [("DETR, trained on COCO", [legs["detr"]], MUTED_COLOR)] if "detr" in legs else []
    with use_chart_style():
        figure, axes = plt.subplots(figsize=(7, 3.6), layout="constrained")
        for label, models, color in series:
            x, y = ([model[key] for model in models] for key in ("frame_mj", "test"))
            axes.plot(x, y, "o-", label=label, color=color, markersize=4)
        x_label = f"Energy from frame to boxes (mJ, {legs['compare']['energy_source']})"
        axes.set(xscale="log", xlabel=x_label, ylabel=f"Test mAP50-95 on {title}")
        axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
        axes.xaxis.set_major_formatter("{x:g}")
        axes.minorticks_off()
        for model in peer:
            label, point = f"{model['input_size']} px", (model["frame_mj"], model["test"])
            axes.annotate(label, point, (6, -12), textcoords="offset points", color=ACCENT_COLOR)
        axes.grid()
        axes.legend(loc="lower right")
        figure.savefig(path, dpi=150)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=lambda text: Path(text).absolute())
    parser.add_argument("--work", type=lambda text: Path(text).absolute(), required=True)
    parser.add_argument("--peer-python")
    parser.add_argument("--peer-options", type=json.loads, default={"epochs": 300}, help="as JSON")
    parser.add_argument("--chart", type=Path, help="the image to write")
    parser.add_argument("--legs", nargs="+", choices=[*PEER_SIZES, "detr", "compare"])
    arguments = parser.parse_args()
    name, work = f"hour-{arguments.data.name}", arguments.work / arguments.data.name
    data = ensure_test_split(arguments.data, work / arguments.data.name)
    dataset = pipelines.load_dataset(data)

    def get_peer(leg: str) -> Peer:
        return Peer(arguments.peer_python, dataset, work / leg, PEER_SIZES[leg])

    for leg in arguments.legs or [*PEER_SIZES, "compare"]:
        if leg in PEER_SIZES:
            result = get_peer(leg).train(cache="ram", **arguments.peer_options)
        elif leg == "detr":
            result = score_detr(data)
        else:
            trained = [get_peer(each) for each in PEER_SIZES if each in figures.load(name)]
            result = compare_fronts(trained, work / "current-60m")
        figures.record(name, leg, result)
    if arguments.chart:
        draw_fronts(figures.load(name), arguments.data.name, arguments.chart)

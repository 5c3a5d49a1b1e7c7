"""The front that a time budget buys, beside that of the released commit.

    python benchmarks/front_quality.py highway --work DIR released-60m current-20m current-60m
    python benchmarks/front_quality.py highway --work DIR --max-energy 4 released-60m current-60m
    python benchmarks/front_quality.py highway --work DIR --extend current-60m current-4h
    python benchmarks/front_quality.py highway --work DIR compare

Each leg is a default study by one side, for that time, and keeps its front's ONNX files in DIR.
Legs can run one after another, or at once with one `--core` each, and an interrupted leg resumes.
`compare` measures the files of all finished legs together, and compares them by their test scores,
which select nothing. A dataset without a test split has its validation split halved.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tarfile
from contextlib import chdir
from io import BytesIO
from itertools import compress, pairwise
from pathlib import Path

import figures
from dataset_copies import ensure_test_split
from stopwatch import time_command

from lpsearch import pipelines, search
from lpsearch.search.analysis.pareto import Point, compute_hypervolume, compute_pareto_mask

RELEASED_COMMIT = "9da3420"
PACKAGES = "blocks", "pipelines", "search", "cli"
REPOSITORY = Path(__file__).parents[1]
# torch 2.16 lacks `torch.jit.script`, which fvcore calls on import.
FVCORE_FIX = '\n__import__("torch").jit.script = lambda function: function\n'
LEG_FILE = "leg.json"
MIN_USEFUL_SCORE = 0.1  # gaps between less accurate models are not counted
# Runs in either side's environment, so it uses only their documented functions.
COLLECT_FRONT = """
import json
from lpsearch import pipelines, search
picks = [pick.result.model for pick in search.recommend().picks]
models = []
for index, result in enumerate(search.front()):
    out = __import__("pathlib").Path("exports", str(index))
    pipelines.export_model(search.find_model(result.model), out)
    scores = {"val": result.map50_95, "test": result.test_map50_95}
    models.append({"name": result.model, "path": str(out / "model.onnx"), **scores})
print(json.dumps({"most_accurate": picks[0], "models": models}))
"""


def install_side(side: str, site: Path) -> None:
    """Copy the code of `side` to `site`, so that later edits do not affect a running leg."""
    if side == "current":
        for package in PACKAGES:
            shutil.copytree(REPOSITORY / package, site / "lpsearch" / package)
        return
    command = ["git", "-C", REPOSITORY, "archive", RELEASED_COMMIT, *PACKAGES]
    with tarfile.open(fileobj=BytesIO(subprocess.check_output(command))) as archive:
        archive.extractall(site / "lpsearch", filter="data")
    counting = site / "lpsearch/pipelines/counting.py"
    docstring, _, code = counting.read_text().partition("\n")
    counting.write_text(docstring + FVCORE_FIX + code)


def run_and_collect(arguments: list[str], directory: Path) -> tuple[dict, dict]:
    """Run the lpsearch of `directory` with `arguments`. Return the timing and the study's front."""
    env = os.environ | {"PYTHONPATH": str(directory / "site")}
    env["LPSEARCH_CACHE"] = str(directory / "cache")
    with chdir(directory):
        command = [sys.executable, "-P", "-m", "lpsearch.cli", *arguments]
        timing = time_command(command, directory / f"{arguments[0]}.log", env)
        output = subprocess.check_output([sys.executable, "-c", COLLECT_FRONT], env=env)
    return timing, json.loads(output)


def remeasure_leg(data: Path, directory: Path) -> dict:
    """Measure a finished leg's study again, as drift can move a model across its limit."""
    leg, [study] = json.loads((directory / LEG_FILE).read_text()), directory.glob("studies/*/")
    [recommended] = (model for model in leg["models"] if model["name"] == leg["most_accurate"])
    leg.setdefault("first_recommended_test", recommended["test"])
    leg |= run_and_collect(["measure", study.name], directory)[1]
    test_split = pipelines.load_split(pipelines.DataChoice(str(data)), "test")
    for model in (model for model in leg["models"] if model["test"] is None):  # new on the front
        assessment = pipelines.score_model(directory / model["path"], *test_split)
        model["test"] = assessment.accuracy.map50_95
    (directory / LEG_FILE).write_text(json.dumps(leg))
    return leg


def run_leg(
    leg: str, data: Path, directory: Path, max_energy: float | None, extended: str | None
) -> dict:
    """Run `leg` in `directory`, from a copy of the study of the leg `extended` if there is one."""
    side, duration = leg.split("-")
    if (directory / LEG_FILE).exists():
        return json.loads((directory / LEG_FILE).read_text())
    is_resumed = directory.exists()
    if not is_resumed:
        install_side(side, directory / "site")
        if extended:
            shutil.copytree(directory.with_name(extended) / "studies", directory / "studies")
    flags = [f"--data={data}", f"--time={duration}", "--device=cpu"]
    flags += [f"--max-energy={max_energy}"] if max_energy else []
    timing, front = run_and_collect(["study", *flags], directory)
    conditions = {"cores": len(os.sched_getaffinity(0)), "max_energy": max_energy}
    conditions["extended"] = extended
    result = timing | conditions | {"resumed": is_resumed} | front
    (directory / LEG_FILE).write_text(json.dumps(result))
    return result


def select_front(points: list[Point]) -> list[Point]:
    return sorted(compress(points, compute_pareto_mask(points)))


def compare_legs(work: Path) -> dict:
    legs = {path.parent.name: json.loads(path.read_text()) for path in work.glob(f"*/{LEG_FILE}")}
    models = [(name, model) for name, leg in legs.items() for model in leg["models"]]
    costs = search.measure_models([work / name / model["path"] for name, model in models])
    for (_, model), cost in zip(models, costs, strict=True):
        model |= {"mj": round(cost.energy_mj, 3), "disturbed": cost.disturbed}
    max_energy = 2 * max(model["mj"] for _, model in models)
    reference = max(legs["released-60m"]["models"], key=lambda model: model["val"])

    def summarize_leg(leg: dict) -> dict:
        by_name = {model["name"]: model for model in leg["models"]}
        points = [(model["mj"], model["test"]) for model in leg["models"]]
        scores = sorted(m["val"] for m in leg["models"] if m["val"] >= MIN_USEFUL_SCORE)
        matching = [energy for energy, score in points if score >= reference["test"]]
        within_fifth = [m for m in leg["models"] if m["mj"] <= reference["mj"] / 5]
        ratio = round(min(matching) / reference["mj"], 3) if matching else None
        return leg | {
            "hypervolume": round(compute_hypervolume(points, max_energy), 4),
            "largest_val_gap": max((b - a for a, b in pairwise(scores)), default=None),
            "largest_test_gap": max(
                (
                    b - a
                    for (_, a), (_, b) in pairwise(select_front(points))
                    if a >= MIN_USEFUL_SCORE
                ),
                default=None,
            ),
            "recommended_test": by_name.get(leg["most_accurate"], {}).get("test"),
            "highest_val_test": max(leg["models"], key=lambda model: model["val"])["test"],
            "energy_ratio_to_match": ratio,
            "test_within_fifth": max(within_fifth, key=lambda m: m["val"], default={}).get("test"),
        }

    summaries = {name: summarize_leg(legs[name]) for name in sorted(legs)}
    return {"energy_source": costs[0].energy_source, "reference": reference, "legs": summaries}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=lambda text: Path(text).absolute())
    parser.add_argument("legs", nargs="+", help="released-TIME, current-TIME or compare")
    parser.add_argument("--work", type=lambda text: Path(text).absolute(), required=True)
    parser.add_argument("--max-energy", type=float, help="a limit for the legs, in mJ")
    parser.add_argument("--extend", help="a finished leg, whose --time the legs raise")
    parser.add_argument("--remeasure", action="store_true", help="measure finished legs again")
    parser.add_argument("--core", type=int, help="confine the legs to this core")
    arguments = parser.parse_args()
    if arguments.core is not None:
        os.sched_setaffinity(0, {arguments.core})
    work, limit = arguments.work / arguments.data.name, arguments.max_energy
    data = ensure_test_split(arguments.data, work / arguments.data.name)
    for leg in arguments.legs:
        if leg == "compare":
            figures.record("front_quality", arguments.data.name, compare_legs(work))
        else:
            directory = work / (f"{leg}-limited" if limit else leg)
            print(run_leg(leg, data, directory, limit, arguments.extend))
            if arguments.remeasure:
                print(remeasure_leg(data, directory))

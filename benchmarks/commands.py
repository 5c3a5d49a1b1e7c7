"""Every command's wall time, and its Python function's, on a quiet machine.

    python benchmarks/commands.py DATA STUDY_ROOT

STUDY_ROOT contains a finished study of DATA. `front` and `ui` are also timed on that
study's records, replicated to 1,000 trials.
"""

import argparse
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import chdir, contextmanager
from pathlib import Path

import figures
from msgspec.structs import replace
from playwright.sync_api import sync_playwright

from lpsearch import pipelines, search
from lpsearch.search.storage.study_storage import StudyStorage

LPSEARCH = Path(sys.executable).with_name("lpsearch")
LARGE_TRIAL_COUNT = 1000
CHART_READY_SCRIPT = "[...document.images].some(image => image.naturalWidth > 1000)"


def time_call(action: Callable[[], object], repeats: int = 1) -> float:
    def time_once() -> float:
        start = time.perf_counter()
        action()
        return time.perf_counter() - start

    return round(statistics.median(time_once() for _ in range(repeats)), 2)


def time_cli(*arguments: object, repeats: int = 1) -> float:
    command = [LPSEARCH, *map(str, arguments)]
    return time_call(lambda: subprocess.run(command, check=True, capture_output=True), repeats)


@contextmanager
def start_cli(*arguments: object) -> Iterator[subprocess.Popen]:
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([LPSEARCH, *map(str, arguments)], **pipes) as process:
        try:
            yield process
        finally:
            process.terminate()


def time_first_line(data: Path) -> float:
    with start_cli("study", "--data", data, "--name", "first line") as process:
        return time_call(process.stderr.readline)


def time_ui(name: str) -> dict[str, float]:
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        with start_cli("ui", name, "--port", 0) as process:
            link = []
            link_seconds = time_call(lambda: link.append(process.stdout.readline().strip()))
            chart_seconds = time_call(
                lambda: (page.goto(link[0]), page.wait_for_function(CHART_READY_SCRIPT))
            )
    return {"link": link_seconds, "chart": round(link_seconds + chart_seconds, 2)}


def replicate_study(study: StudyStorage) -> StudyStorage:
    """Copy the trials of `study` cyclically, each with a unique graph and measurement."""
    large_study, scores = StudyStorage(study.root, "many"), study.read_scores()
    costs = {cost.key: cost for cost in study.read_measurements()}
    trials = [trial for trial in study.read_trials() if study.get_measurement_key(trial) in costs]
    with large_study.acquire_lock():
        large_study.write_plan(study.plan)
        for number in range(LARGE_TRIAL_COUNT):
            trial = trials[number % len(trials)]
            architecture = replace(trial.candidate.architecture, image_size=64 + number)
            copy = large_study.add_trial(replace(trial.candidate, architecture=architecture), {})
            cost = costs[study.get_measurement_key(trial)]
            reading = cost.measurement.reading
            reading = replace(
                reading, energy_mj=reading.energy_mj * (1 + number / LARGE_TRIAL_COUNT)
            )
            measurement = replace(cost.measurement, reading=reading)
            large_study.add_measurement(
                replace(cost, key=large_study.get_measurement_key(copy), measurement=measurement)
            )
            for score in scores:
                if (score.trial, score.dtype) == (trial.number, "fp32"):
                    large_study.add_score(replace(score, trial=number))
    return large_study


def time_all(data: Path) -> dict:
    study = StudyStorage.find(Path())
    name, best = study.name, search.recommend().picks[0].result
    trial, choice = f"{name}/{best.trial}", pipelines.DataChoice(str(data))
    model, images = search.find_model(trial), choice.load().splits["val"][0].image.parent
    large_study = replicate_study(study).name
    cli = {
        "--help": time_cli("--help", repeats=7),
        "doctor": time_cli("doctor"),
        "data": time_cli("data", data),
        "study, first line": time_first_line(data),
        "front": time_cli("front", name, repeats=3),
        f"front, {LARGE_TRIAL_COUNT} trials": time_cli("front", large_study, repeats=3),
        "eval": time_cli("eval", trial, "--data", data),
        "measure": time_cli("measure", trial),
        "export": time_cli("export", trial, "--out", "exported"),
        "predict, one image": time_cli("predict", trial, next(images.glob("*.jpg")), "--json"),
        "predict, a directory": time_cli("predict", trial, images, "--json"),
        "ui": time_ui(name),
        f"ui, {LARGE_TRIAL_COUNT} trials that are not yet logged": time_ui(large_study),
    }
    calls = {
        "data": choice.load,
        "front": lambda: search.front(name),
        f"front, {LARGE_TRIAL_COUNT} trials": lambda: search.front(large_study),
        "report": lambda: search.write_report(name),
        f"report, {LARGE_TRIAL_COUNT} trials": lambda: search.write_report(large_study),
        "eval": lambda: pipelines.score_model(model, *pipelines.load_split(choice)),
        "measure": lambda: search.measure_models([trial]),
        "export": lambda: pipelines.export_model(model, Path(tempfile.mkdtemp(dir="."))),
        "predict, a directory": lambda: list(pipelines.predict(model, images)),
    }
    python = {
        key: min(time_call(call), time_call(call)) for key, call in calls.items()
    }  # without imports
    return {"model": best.config, "command_s": cli, "function_s": python}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=lambda text: Path(text).absolute())
    parser.add_argument("root", type=Path)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        with chdir(shutil.copytree(arguments.root, Path(scratch, "copy"))):
            result = time_all(arguments.data)
        figures.record("commands", arguments.data.name, result)

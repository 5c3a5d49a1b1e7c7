"""Kill a real study with SIGKILL at random moments, and check its directory after each kill.

A study that reaches its end is compared with uninterrupted trainings, and the next one begins.
This can be stopped between kills, and the same command resumes. It needs process groups.

python benchmarks/kills.py DIRECTORY [--kills 50]
"""

import argparse
import json
import os
import random
import signal
import sqlite3
import subprocess
import sys
import time
from collections import Counter, defaultdict
from contextlib import closing, suppress
from pathlib import Path

import figures
import psutil
import torch

from lpsearch.pipelines import load_dataset
from lpsearch.pipelines.data.image_cache import cache_images
from lpsearch.pipelines.data.synthetic import get_synthetic_dataset
from lpsearch.pipelines.models.device import configure_training_process
from lpsearch.pipelines.models.metadata import WEIGHTS_FILE
from lpsearch.pipelines.models.serialization import read_tensors
from lpsearch.pipelines.training.checkpoint import (
    CHECKPOINT_FILE,
    MAX_UNSAVED_SECONDS,
    read_training_record,
)
from lpsearch.pipelines.training.job import TrainingJob, run_training_job
from lpsearch.pipelines.utils.filesystem import TEMPORARY_FILE_PATTERN
from lpsearch.pipelines.utils.serialization import compute_digest
from lpsearch.search.storage.study_storage import RECORD_DIRECTORIES, StudyStorage

TRIAL_COUNT, EPOCHS, IMAGE_SIZES, SEED = 4, 9, (64, 96), 100
IMAGE_COUNTS = 640, 48
MAX_KILL_CPU_SECONDS = 30  # summed over all processes, so that other load has no effect
MAX_FINALIZATION_KILLS = 2  # per study, as its finalization outlasts MAX_KILL_CPU_SECONDS
CONFIG = """
plugins: [epoch_logger.py]
space: {learning_rate: [0.0002, 0.02], loss: [ciou, wiou], image_size: [64, 96]}
set: {backbone: plain, width: 0.25, sppf: no, attention: none, neck: light, neck_width: 16,
      head: free, finest_stride: 8}
"""
EPOCH_LOGGER_PLUGIN = f"""
import time
from lpsearch.pipelines.utils.serialization import compute_digest
from lpsearch.pipelines.training.trainer import Trainer

def run_epoch(self, number, original=Trainer.run_epoch):
    if self.seed == {SEED}:  # a trial, and not a timing job
        with open("epochs.log", "a") as log:
            key = compute_digest([self.data_loader.recipe, self.shape.image_size])
            print(key, number + 1, time.time(), file=log)
    return original(self, number)

Trainer.run_epoch = run_epoch
"""


def launch_study(study: StudyStorage) -> subprocess.Popen[bytes]:
    flags = {
        "data": get_synthetic_dataset(*IMAGE_COUNTS),
        "name": study.name,
        "config": "space.yaml",
    }
    flags |= {
        "trials": TRIAL_COUNT,
        "epochs": EPOCHS,
        "seed": SEED,
        "device": "cpu",
    }
    command = [sys.executable, "-P", "-m", "lpsearch.cli", "study"]
    environment = os.environ | {"LOKY_MAX_CPU_COUNT": "1", "TMPDIR": str(study.root / "tmp")}
    (study.root / "epochs.log").write_text("")
    with (study.root / "run.log").open("w") as log:
        return subprocess.Popen(
            command + [f"--{key}={value}" for key, value in flags.items()],
            cwd=study.root,
            env=environment,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )


def kill_after_cpu_time(
    cpu_seconds: float, run: subprocess.Popen[bytes], whole_group: bool
) -> bool:
    """Return False if `run` exited before it used `cpu_seconds`."""
    coordinator = psutil.Process(run.pid)
    while run.poll() is None:
        with suppress(psutil.Error):
            processes = [coordinator, *coordinator.children(recursive=True)]
            if sum(sum(process.cpu_times()[:4]) for process in processes) >= cpu_seconds:
                (os.killpg if whole_group else os.kill)(run.pid, signal.SIGKILL)
                run.wait()
                check_no_orphans(processes)
                return True
        time.sleep(0.1)
    assert run.returncode == 0, f"the study ended with {run.returncode}"
    return False


def check_no_orphans(processes: list[psutil.Process]) -> None:
    deadline = time.monotonic() + 30
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            while process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                assert time.monotonic() < deadline, f"{process.cmdline()} outlived the coordinator"
                time.sleep(0.05)


class Snapshot:
    """The content of a study's directory. Creating it reads every record and checkpoint."""

    def __init__(self, root: Path, name: str) -> None:
        study = StudyStorage(root, name)
        assert not study.read_failures(), study.read_failures()
        study.read_measurements(), study.read_assessments()
        patterns = [
            "models/*/model.json",
            "models/*/*.onnx",
            *(f"{d}/[0-9]*.json" for d in RECORD_DIRECTORIES),
        ]
        files = [file for pattern in patterns for file in study.directory.glob(pattern)]
        self.temporary_files = set(study.directory.rglob(TEMPORARY_FILE_PATTERN))
        self.epochs: Counter[str] = Counter()  # that are stored, by recipe and image size
        for trial in study.read_trials():
            saved = read_training_record(study.get_model_path(trial.number))
            scored = [score.epochs for score in study.read_scores() if score.trial == trial.number]
            stored = max([len(saved.history) if saved else 0, *scored])
            key = compute_digest([trial.candidate.recipe, trial.candidate.architecture.image_size])
            self.epochs[key] = stored
        trained = self.epochs.total()  # until then, the next run makes a new plan
        self.written = {file: file.stat().st_mtime_ns for file in files if trained}


def check_run(root: Path, before: Snapshot, after: Snapshot) -> int:
    """Return the largest number of epochs that one trial started and must repeat."""
    assert before.written.items() <= after.written.items(), "a record was lost or written again"
    assert before.epochs <= after.epochs, "a checkpoint was lost"
    if "Plan of" in (root / "run.log").read_text():
        assert not before.temporary_files & after.temporary_files, "a temporary file was left"
    unsaved = defaultdict(list)
    for recipe, epoch, start_time in map(str.split, (root / "epochs.log").read_text().splitlines()):
        assert int(epoch) > before.epochs[recipe], "a saved epoch was trained again"
        if int(epoch) > after.epochs[recipe]:
            unsaved[recipe].append(float(start_time))
    assert all(times[-1] - times[0] < MAX_UNSAVED_SECONDS for times in unsaved.values())
    return max(map(len, unsaved.values()), default=0)


def check_complete_study(study: StudyStorage) -> int:
    """Check that each model equals that of an uninterrupted training, and return their count."""
    trials = study.read_trials()
    assert len({trial.candidate for trial in trials}) == len(trials) == TRIAL_COUNT
    assert {score.trial for score in study.read_scores()} == set(range(TRIAL_COUNT))
    assert not [*study.directory.rglob(".*"), *study.directory.rglob(CHECKPOINT_FILE)], (
        "files were left"
    )
    with closing(sqlite3.connect(study.root / "mlflow.db")) as database:
        assert not database.execute("SELECT name FROM runs WHERE status = 'RUNNING'").fetchall()
    data = cache_images(load_dataset(get_synthetic_dataset(*IMAGE_COUNTS)), IMAGE_SIZES)
    finished = [score for score in study.read_trial_scores() if score.is_final]
    for score in finished:
        candidate, parent = score.training.candidate, trials[score.trial].parent
        parent_weights = None if parent is None else study.get_model_path(parent) / WEIGHTS_FILE
        uninterrupted = study.root / "uninterrupted" / f"{study.name}-{score.trial}"
        job = TrainingJob(
            candidate, SEED, data, uninterrupted, "cpu", parent_weights=parent_weights
        )
        run_training_job(job)
        weights = (
            read_tensors(f / WEIGHTS_FILE)
            for f in (study.get_model_path(score.trial), uninterrupted)
        )
        torch.testing.assert_close(*weights, rtol=0, atol=0)
    return len(finished)


def get_phase(root: Path) -> str:
    log = (root / "run.log").read_text()
    if any(marker in log for marker in ("Measuring energy ", "Scoring ")):
        return "finalizing"
    if (root / "epochs.log").read_text():
        return "training"
    return "starting or profiling" if "Plan of" in log else "opening or planning"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--kills", type=int, default=50)
    arguments = parser.parse_args()
    root = arguments.directory.absolute()
    (root / "tmp").mkdir(parents=True, exist_ok=True)
    (root / "space.yaml").write_text(CONFIG)
    (root / "epoch_logger.py").write_text(EPOCH_LOGGER_PLUGIN)
    configure_training_process(1)
    journal = root / "journal.json"
    kills, model_counts = json.loads(journal.read_text()) if journal.exists() else ([], [])

    while len(kills) < arguments.kills or StudyStorage(root, f"s{len(model_counts)}").exists:
        name, rng = f"s{len(model_counts)}", random.Random(f"{len(kills)} {len(model_counts)}")
        finalization_kill_count = sum(
            (kill["study"], kill["phase"]) == (name, "finalizing") for kill in kills
        )
        is_killed = (
            len(kills) < arguments.kills and finalization_kill_count < MAX_FINALIZATION_KILLS
        )
        cpu_seconds = rng.uniform(0, MAX_KILL_CPU_SECONDS) if is_killed else float("inf")
        before = Snapshot(root, name)
        killed = kill_after_cpu_time(
            cpu_seconds, launch_study(StudyStorage(root, name)), whole_group=rng.random() < 0.5
        )
        redone = check_run(root, before, after := Snapshot(root, name))
        if killed:
            kills.append(
                {
                    "study": name,
                    "phase": get_phase(root),
                    "redone": redone,
                    "temporary_files": len(after.temporary_files),
                }
            )
            print(
                f"kill {len(kills)}, of {name} after {cpu_seconds:.1f} s: {kills[-1]}", flush=True
            )
        else:
            model_counts.append(check_complete_study(StudyStorage(root, name)))
            print(
                f"{name} ended with {model_counts[-1]} models, all equal to uninterrupted ones",
                flush=True,
            )
        journal.write_text(json.dumps([kills, model_counts]))

    results = {
        "kills": len(kills),
        "kills_by_phase": Counter(kill["phase"] for kill in kills),
        "kills_by_epochs_redone": Counter(str(kill["redone"]) for kill in kills),
        "kills_that_left_temporary_files": sum(kill["temporary_files"] > 0 for kill in kills),
        "studies": len(model_counts),
        "models_equal_to_uninterrupted": sum(model_counts),
        "left_in_system_temp": len(list((root / "tmp").glob("tmp*"))),
    }
    figures.record("kills", "sigkill", results)


if __name__ == "__main__":
    main()

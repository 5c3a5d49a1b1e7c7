"""A study survives SIGKILL, SIGTERM, a full disk and a move, with unchanged results."""

import json
import os
import shutil
import signal
import subprocess
import sys
import threading
from contextlib import contextmanager, suppress
from types import SimpleNamespace

import psutil
import pytest
import torch
from click.testing import CliRunner
from msgspec.structs import replace

from lpsearch.cli.main import main
from lpsearch.pipelines import load_dataset
from lpsearch.pipelines.data.image_cache import cache_images
from lpsearch.pipelines.data.synthetic import get_synthetic_dataset
from lpsearch.pipelines.models.device import configure_training_process
from lpsearch.pipelines.models.serialization import read_tensors
from lpsearch.pipelines.training.job import TrainingJob, run_training_job
from lpsearch.search.storage.study_storage import StudyStorage

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(sys.platform == "win32", reason="needs process groups"),
]

SEED, EPOCHS = 100, 9
FLAGS = ["study", "--data=data", "--name=s", "--config=space.yaml", "--device=cpu", "--trials=2"]
FLAGS += [f"--seed={SEED}", f"--epochs={EPOCHS}", "--image-size=64"]
CONFIG = """
plugins: [waiting.py]
space: {loss: [ciou, wiou]}
set: {backbone: plain, width: 0.25, sppf: no, attention: none, neck: light, neck_width: 16,
      head: free, finest_stride: 8}
"""
BLOCKING_PLUGIN = f"""
import os, sys, time
from lpsearch.pipelines.training.trainer import Trainer

def run_epoch(self, number, original=Trainer.run_epoch):
    for step in original(self, number):
        if self.seed == {SEED} and str(number + 1) == os.environ.get("WAIT_IN_EPOCH"):
            print("waiting", file=sys.stderr, flush=True)
            time.sleep(600)
        yield step

Trainer.run_epoch = run_epoch
"""


@contextmanager
def start_study(directory, wait_in_epoch=None, max_file_bytes=None):
    """Start the study with one single-threaded worker, and a timeout of five minutes."""
    limit = f"import resource as r; r.setrlimit(r.RLIMIT_FSIZE, [{max_file_bytes}] * 2); "
    script = (limit if max_file_bytes else "") + "from lpsearch.cli.main import main; main()"
    with subprocess.Popen(
        [sys.executable, "-P", "-c", script, *FLAGS],
        cwd=directory,
        env=os.environ | {"WAIT_IN_EPOCH": str(wait_in_epoch), "LOKY_MAX_CPU_COUNT": "1"},
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    ) as process:
        timer = threading.Timer(300, os.killpg, (process.pid, signal.SIGKILL))
        timer.start()
        try:
            yield process
        finally:
            timer.cancel()
            with suppress(OSError):
                os.killpg(process.pid, signal.SIGKILL)


def wait_for_exit(process, directory):
    """Read stderr to its end, which comes only after the workers have exited too."""
    stderr, study = process.stderr.read(), StudyStorage(directory, "s")
    scores = {file.name: file.stat().st_mtime_ns for file in study.directory.glob("scores/*.json")}
    return SimpleNamespace(
        code=process.wait(), stderr=stderr, scores=scores, failures=study.read_failures()
    )


def invoke_cli(directory, *arguments):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(directory)
        return CliRunner().invoke(main, arguments, catch_exceptions=False)


@pytest.fixture(scope="module")
def runs(tmp_path_factory, private_cache):
    directory = tmp_path_factory.mktemp("faults") / "first"
    shutil.copytree(get_synthetic_dataset(train=32, val=8), directory / "data")
    (directory / "space.yaml").write_text(CONFIG)
    (directory / "waiting.py").write_text(BLOCKING_PLUGIN)
    runs = SimpleNamespace(directory=directory.with_name("moved"))

    with start_study(directory, wait_in_epoch=3) as process:
        next(line for line in process.stderr if line == "waiting\n")
        runs.second = invoke_cli(directory, *FLAGS)
        children = psutil.Process(process.pid).children()
        process.kill()
        runs.killed = wait_for_exit(process, directory)
        assert children and not psutil.wait_procs(children, timeout=30)[1]
    (directory / "studies/s/scores/.00000-epoch3-fp32.json.0123abcd.draft").write_text("{")

    with start_study(directory, wait_in_epoch=6) as process:
        next(line for line in process.stderr if line == "waiting\n")
        os.killpg(process.pid, signal.SIGTERM)
        runs.terminated = wait_for_exit(process, directory)

    with start_study(
        directory, max_file_bytes=100_000
    ) as process:  # enough for records, but not for weights
        runs.full = wait_for_exit(process, directory)

    with start_study(directory.rename(runs.directory)) as process:
        runs.last = wait_for_exit(process, runs.directory)
    assert runs.last.code == 0, runs.last.stderr
    return runs


def test_second_process_is_rejected(runs):
    assert (runs.second.exit_code, "Another process" in runs.second.stderr) == (2, True)


def test_sigterm_to_process_group_exits_cleanly(runs):
    assert (runs.terminated.code, runs.terminated.failures) == (143, [])
    assert runs.terminated.stderr.endswith("Run the same command to resume.\n")


def test_full_disk_prints_one_error_and_fails_no_trial(runs):
    assert (runs.full.code, runs.full.failures) == (2, [])
    assert "Traceback" not in runs.full.stderr
    assert "Free space" in runs.full.stderr.splitlines()[-1]


def test_no_score_is_lost_or_rewritten(runs):
    killed, terminated, full, last = (
        run.scores.items() for run in (runs.killed, runs.terminated, runs.full, runs.last)
    )
    assert killed and killed < terminated <= full < last
    assert not runs.last.failures


def test_no_temporary_file_or_checkpoint_remains(runs):
    directory = StudyStorage(runs.directory, "s").directory
    assert not [*directory.rglob(".*"), *directory.rglob("checkpoint.*")]


def test_weights_equal_those_of_uninterrupted_training(runs, tmp_path):
    study, threads = StudyStorage(runs.directory, "s"), torch.get_num_threads()
    data = cache_images(load_dataset(runs.directory / "data"), [64])
    finished = [score for score in study.read_scores() if score.is_final and score.dtype == "fp32"]
    assert finished
    configure_training_process(1)
    try:
        for score in finished:
            paths = study.get_model_path(score.trial), tmp_path / str(score.trial)
            job = TrainingJob(score.training.candidate, SEED, data, paths[1], "cpu")
            if (parent := study.read_trials()[score.trial].parent) is not None:
                job = replace(
                    job, parent_weights=study.get_model_path(parent) / "model.safetensors"
                )
            run_training_job(job)
            weights = (read_tensors(path / "model.safetensors") for path in paths)
            torch.testing.assert_close(*weights, rtol=0, atol=0)
    finally:
        torch.set_num_threads(threads)


def test_moved_study_supports_front_and_export(runs):
    [best, *_] = json.loads(invoke_cli(runs.directory, "front", "--json").stdout)
    result = invoke_cli(runs.directory, "export", best["model"], "--out", "exported")
    assert result.exit_code == 0, result.output

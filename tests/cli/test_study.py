"""`lpsearch study` and related commands, with real training, measurement and MLflow."""

import json
import re
import shutil
import signal
import subprocess
from types import SimpleNamespace

import psutil
import pytest
from click.testing import CliRunner
from msgspec.structs import replace

from lpsearch.cli.main import main
from lpsearch.pipelines.data.frame_spec import FrameSpec
from lpsearch.search import Limits
from lpsearch.search.analysis.results import load_results
from lpsearch.search.storage.study_storage import StudyStorage

from ..support.cli_process import COMMAND, run_cli

pytestmark = pytest.mark.slow

RESULT_KEYS = {
    *("trial", "config", "seed", "status", "epochs", "dtype"),
    *("map50", "map50_95", "precision", "recall", "min_score"),
    *("params", "gflops", "latency_ms", "energy_mj", "energy_source", "target"),
    *("train_seconds", "train_energy_j"),
}
PLUGIN = """
import torch
from lpsearch.blocks import ATTENTION

class Gate(torch.nn.Module):
    def __init__(self, channels):
        super().__init__()
        self.gate = torch.nn.Parameter(torch.ones(channels, 1, 1))

    def forward(self, x):
        return x * self.gate

def broken(channels):
    raise ArithmeticError("no such block")

ATTENTION.update(gate=Gate, broken=broken)
"""
CONFIG = """
plugins: [mine.py]
space:
  attention: [none, gate, broken]
set: {backbone: plain, width: 0.25, sppf: no, neck: light, neck_width: 16, head: free,
      finest_stride: 8, loss: ciou}
"""


@pytest.fixture(scope="module")
def study(tmp_path_factory, tiny_data):
    """A study of three candidates that is interrupted by SIGINT and then resumed to completion."""
    directory = tmp_path_factory.mktemp("study")
    (directory / "mine.py").write_text(PLUGIN)
    (directory / "space.yaml").write_text(CONFIG)
    flags = ["--data", tiny_data, "--name", "s", "--config", "space.yaml", "--device", "cpu"]
    flags = ["study", *flags, "--epochs", "4", "--image-size", "64", "--trials", "5"]
    command = [*COMMAND, *flags, "--workers", "1"]
    with subprocess.Popen(command, cwd=directory, stderr=subprocess.PIPE, text=True) as interrupted:
        next(line for line in interrupted.stderr if " at epoch 1: " in line)
        workers = psutil.Process(interrupted.pid).children()
        interrupted.send_signal(signal.SIGINT)
        stderr = interrupted.stderr.read()
        assert interrupted.wait() == 130, stderr
    assert not any(worker.is_running() for worker in workers)
    score_path = next(directory.glob("studies/s/scores/*-epoch1-fp32.json"))
    modified_ns = score_path.stat().st_mtime_ns
    process = run_cli(directory, *flags, "--json")
    assert score_path.stat().st_mtime_ns == modified_ns
    return SimpleNamespace(directory=directory, flags=flags, process=process)


@pytest.fixture
def invoke_cli(study, monkeypatch):
    monkeypatch.chdir(study.directory)

    def invoke(*arguments, exit_code=0):
        result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
        assert result.exit_code == exit_code, result.output
        return result

    return invoke


def test_study_prints_the_plan_first_and_the_front_last(study):
    process = study.process
    expected_order = [
        "Plan of s: 5 trials, at 64 px for 4 epochs with early stopping at epoch 1",
        "Target: cpu",
        "Resuming",
        "lpsearch export s/",
    ]
    indices = [process.stderr.index(text) for text in expected_order]
    assert indices == sorted(indices)
    assert "Warning" not in process.stderr
    members = json.loads(process.stdout)
    assert members
    for member in members:
        assert all(member[key] is not None for key in RESULT_KEYS)
        assert member["map50_95_interval"][0] <= member["map50_95_interval"][1]
        assert (member["pareto"], member["epochs"], member["status"]) == (True, 4, "finished")
        assert member["frame_mj"] > 0 and member["frame_size"]
        assert member["end_to_end_mj"] > member["energy_mj"] > 0


def test_each_candidate_is_trained_once_and_a_failure_has_no_score(study, invoke_cli):
    scored = [
        r for r in json.loads(invoke_cli("front", "--all", "--json").stdout) if r["dtype"] == "fp32"
    ]
    assert sorted(result["config"]["attention"] for result in scored) == ["gate", "none"]
    [failed] = [r for r in load_results(StudyStorage.find(study.directory)) if r.status == "failed"]
    assert failed.error.startswith("ArithmeticError: no such block")
    traceback_file = study.directory / re.search(r"\[traceback: (.+)\]", failed.error)[1]
    assert 'mine.py", line 14, in broken' in traceback_file.read_text()
    assert (failed.config["attention"], failed.map50_95, failed.pareto) == ("broken", None, False)


def override_flag(arguments, flag, value):
    index = arguments.index(flag) if flag in arguments else len(arguments)
    return [*arguments[:index], flag, value, *arguments[index + 2 :]]


def test_front_matches_the_study_output_and_names_the_energy_source(study, invoke_cli):
    members = json.loads(study.process.stdout)
    assert json.loads(invoke_cli("front", "s", "--json").stdout) == members
    assert members[0]["energy_source"] in invoke_cli("front", "--fps", "5").stdout


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (["--seed", "1"], "seed was 0 and is now 1"),
        (["--epochs", "5"], "epochs was [4] and is now [5]"),
        (["--threads", "2"], "target threads was 1 and is now 2"),
        (["--classes", "disc"], "the images or labels have changed"),
    ],
)
def test_resuming_with_changed_settings_is_rejected(study, invoke_cli, change, message):
    assert message in invoke_cli(*override_flag(study.flags, *change), exit_code=2).stderr


def test_another_target_gets_its_own_front_with_no_retraining(study, invoke_cli, sshd):
    target = ["--target", sshd.target]
    assert "Run `lpsearch measure s`" in invoke_cli("front", *target, exit_code=2).stderr
    invoke_cli("measure", "s", "--config", "space.yaml", *target)
    remote_front = json.loads(invoke_cli("front", "--json", *target).stdout)
    assert remote_front and all(member["target"].startswith("ssh://") for member in remote_front)
    assert all(member["end_to_end_mj"] and member["frame_mj"] for member in remote_front)
    assert json.loads(invoke_cli("front", "--json").stdout) == json.loads(study.process.stdout)


def test_eval_reproduces_the_stored_trial_score(study, invoke_cli, tiny_data):
    trial = json.loads(invoke_cli("front", "--json").stdout)[0]
    flags = ["--data", tiny_data, "--config", "space.yaml", "--device", "cpu", "--json"]
    accuracy = json.loads(invoke_cli("eval", trial["model"], *flags).stdout)
    assert (accuracy.pop("image_count"), accuracy.pop("excluded_image_count")) == (24, 0)
    for key in "map50", "map50_95", "map50_95_interval", "precision", "recall", "min_score":
        assert accuracy[key] == pytest.approx(trial[key], abs=2e-3)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["front", "z"], "Unknown study 'z'"),
        (["study", "--time", "soon"], "Write it as 90s"),
        (["study", "--space", "papers"], "Did you mean 'paper'"),
        (["study", "--set", "neck"], "lacks a value"),
        (["study", "--config", "absent.yaml"], "Can't use absent.yaml"),
        (["measure", "yolov5"], "Did you mean 'yolov5s'"),
        (["eval", "s/99", "--data", "."], "has no trial 99"),
        (["eval", "yolov5s", "--data", "."], "has no weights yet"),
    ],
)
def test_invalid_input_exits_with_2_and_an_explanation(invoke_cli, arguments, message):
    assert message in invoke_cli(*arguments, exit_code=2).stderr


def test_name_outside_the_studies_directory_is_rejected(invoke_cli, tiny_data):
    flags = ["--data", tiny_data, "--name", "../up", "--space", "paper"]
    assert "Invalid study name" in invoke_cli("study", *flags, exit_code=2).stderr


def test_budget_too_small_for_minimum_image_size_reports_required_time(invoke_cli, tiny_data):
    flags = ["--data", tiny_data, "--space", "paper", "--time", "2s", "--workers", "1"]
    error = invoke_cli("study", *flags, exit_code=2).stderr
    assert "px to be visible" in error and "need --time" in error


def test_failed_weight_download_suggests_from_scratch(tmp_path, tiny_data, monkeypatch):
    monkeypatch.setenv("HF_HOME", str(tmp_path))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    process = run_cli(tmp_path, "train", "mobile", "--data", tiny_data, "--out", "m", exit_code=2)
    assert "--from-scratch" in process.stderr
    assert not list(tmp_path.glob("m/*"))


def test_measure_counts_a_preset_at_the_paper_image_size(invoke_cli):
    [row] = json.loads(invoke_cli("measure", "shuffle-dw", "--num-classes", "3", "--json").stdout)
    assert (row["params"], round(row["gflops"], 3)) == (1_141_002, 1.869)
    assert row["energy_mj"] > 0 and "map50" not in row


def test_eval_matches_classes_by_name_on_a_dataset_with_only_a_test_split(
    trained_model, tiny_data, tmp_path
):
    names = ["cross", "disc", "ring", "square", "star", "triangle"]
    shutil.copytree(tiny_data / "images" / "val", tmp_path / "images" / "test")
    (tmp_path / "labels" / "test").mkdir(parents=True)
    for file in (tiny_data / "labels" / "val").iterdir():
        lines = [f"{5 - int(line[0])}{line[1:]}" for line in file.read_text().splitlines()]
        (tmp_path / "labels" / "test" / file.name).write_text("\n".join(lines))
    (tmp_path / "data.yaml").write_text(f"test: images/test\nnames: {names[::-1]}")
    expected, actual = (
        json.loads(
            CliRunner()
            .invoke(main, ["eval", str(trained_model), "--data", str(data), "--json"])
            .stdout
        )
        for data in (tiny_data, tmp_path)
    )
    assert expected["map50"] > 0.1
    for key in expected.keys() - {"classes", "confusion", "errors"}:
        assert actual[key] == pytest.approx(expected[key])
    expected_aps, actual_aps = (
        {entry["name"]: entry["ap50_95"] for entry in output["classes"]}
        for output in (expected, actual)
    )
    assert actual_aps == pytest.approx(expected_aps)


def test_budget_too_small_for_one_trial_at_a_fixed_image_size_is_rejected(invoke_cli, tiny_data):
    flags = ["--image-size", "64", "--epochs", "100000", "--time", "5m", "--workers", "1"]
    error = invoke_cli("study", "--data", tiny_data, "--from-scratch", *flags, exit_code=2).stderr
    assert "One trial of 100,000 epochs at 64 px needs --time" in error


def test_train_validates_the_output_directory_before_training(invoke_cli, tiny_data):
    flags = ["--data", tiny_data, "--out", "mine.py/model"]
    error = invoke_cli("train", "plain", *flags, exit_code=2).stderr
    assert "mine.py" in error and "Training" not in error


def test_infeasible_limit_trains_nothing_and_reports_the_closest_candidate(invoke_cli, study):
    flags = override_flag(study.flags, "--name", "tight")
    error = invoke_cli(*flags, "--set", "attention=none", "--max-params", "1k", exit_code=2).stderr
    assert "within 1,000 parameters. The closest (plain backbone x0.25" in error
    assert not StudyStorage(study.directory, "tight").read_trials()
    shutil.rmtree(study.directory / "studies" / "tight")


def test_limits_and_frame_size_persist_and_a_short_extension_is_reported(tmp_path, study):
    shutil.copytree(study.directory, tmp_path, dirs_exist_ok=True)
    storage = StudyStorage(tmp_path, "s")
    storage.limits = Limits(energy_mj=900, latency_ms=800)
    next(storage.directory.glob("scores/*-epoch4-fp32.json")).unlink()  # leaves a trial to finish
    for variant_score in storage.directory.glob("scores/*-int8.json"):
        variant_score.unlink()
    storage.frame = FrameSpec(320, 200, storage.frame.object_count)
    stderr = run_cli(tmp_path, *study.flags, "--time", "1s", "--max-energy", "none").stderr
    assert "This run trained nothing: --time 1s is too short" in stderr
    assert storage.limits == Limits(latency_ms=800)
    assert {r.frame_size for r in load_results(storage) if r.status != "failed"} == {"320x200"}


def test_study_is_measured_again_after_its_meter_is_revised(tmp_path, study):
    shutil.copytree(study.directory, tmp_path, dirs_exist_ok=True)
    storage = StudyStorage(tmp_path, "s")
    storage.update_target(replace(target := storage.plan.target, revision=-1))
    for path in storage.directory.glob("measurements/*.json"):
        path.write_text(re.sub(r'"revision": ?0', '"revision": -1', path.read_text()))
    process = run_cli(tmp_path, *study.flags, "--json")
    assert "all costs are measured again" in process.stderr
    assert StudyStorage(tmp_path, "s").plan.target == target
    assert min(result["energy_mj"] for result in json.loads(process.stdout)) > 0


def test_front_shows_the_references_and_takes_limits(invoke_cli):
    result = invoke_cli("front", "s")
    assert "yolov5s" in result.stdout and "shuffle-dw-wiou" in result.stdout
    assert "the energy of yolov5s" in result.stderr
    assert json.loads(invoke_cli("front", "s", "--max-energy", "1e-6", "--json").stdout) == []

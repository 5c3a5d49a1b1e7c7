"""Studies that end because their time budget is exhausted, which is the default mode.

Which trials run depends on the machine's speed, so these assert no trial count and no duration.
"""

import json
import re
import shutil
from types import SimpleNamespace

import pytest

from lpsearch.pipelines.data.synthetic import get_synthetic_dataset
from lpsearch.search.storage.study_storage import StudyStorage

from ..support.cli_process import run_cli

pytestmark = pytest.mark.slow

FIXED_CHOICES = "set: {backbone: plain, sppf: no, attention: none, neck: light, finest_stride: 8}"
CONFIG = f"""
space:
  image_size: [64, 96, 128]
  width: [0.25, 0.5]
  neck_width: [16, 32]
  head: [anchor, free]
  loss: [ciou, wiou]
{FIXED_CHOICES}
"""
TEST_IMAGE_COUNT = 24


@pytest.fixture(scope="module")
def timed_study(tmp_path_factory, private_cache):
    """The plan chooses the epochs. The dataset has a test split."""
    directory = tmp_path_factory.mktemp("timed")
    data = shutil.copytree(get_synthetic_dataset(train=192, val=48), directory / "scenes")
    for kind in "images", "labels":
        (data / kind / "test").mkdir()
        for file in sorted((data / kind / "val").iterdir())[:TEST_IMAGE_COUNT]:
            file.move_into(data / kind / "test")
    with (data / "data.yaml").open("a") as file:
        file.write("test: images/test\n")
    (directory / "space.yaml").write_text(CONFIG)
    flags = ["--data", data, "--config", "space.yaml", "--device", "cpu", "--time", "150s"]
    process = run_cli(directory, "study", *flags, "--json")
    return SimpleNamespace(
        study=StudyStorage.find(directory),
        stderr=process.stderr,
        front=json.loads(process.stdout),
        results=json.loads(run_cli(directory, "front", "--all", "--json").stdout),
    )


def assert_is_pareto_front(front, results):
    """`front` is the finished results that no other finished result dominates."""
    points = {
        result["model"]: (result["energy_mj"], -result["map50_95"])
        for result in results
        if result["status"] == "finished"
    }
    expected = {
        model
        for model, point in points.items()
        if not any(
            other != point and other[0] <= point[0] and other[1] <= point[1]
            for other in points.values()
        )
    }
    members = {member["model"] for member in front}
    assert members and members <= expected
    assert all(model.endswith(":int8") for model in expected - members)  # beside an equal graph


def test_timed_study_recommends_the_most_accurate_front_member(timed_study):
    assert_is_pareto_front(timed_study.front, timed_study.results)
    best = max(timed_study.front, key=lambda member: member["map50_95"])
    assert best["map50_95"] > 0.05
    recommended = re.search(r"lpsearch export (\S+) ", timed_study.stderr)[1]
    assert recommended == best["model"] or f"{best['model']} scores" in timed_study.stderr
    assert not timed_study.study.read_failures()


def test_timed_study_scores_its_front_on_the_test_split(timed_study):
    for member in timed_study.front:
        low, high = member["test_map50_95_interval"]
        assert low <= member["test_map50_95"] <= high
    best = max(timed_study.front, key=lambda member: member["map50_95"])
    flags = ["--data", "scenes", "--split", "test", "--device", "cpu"]
    process = run_cli(timed_study.study.root, "eval", best["model"], *flags, "--json")
    assert json.loads(process.stdout)["map50_95"] == pytest.approx(best["test_map50_95"], abs=2e-3)


def test_longer_time_continues_the_only_candidate(tmp_path):
    """The second run has ample time on any machine, and ends at its trial limit."""
    space = "{image_size: [64], width: [0.25], neck_width: [16], head: [free], loss: [ciou]}"
    (tmp_path / "space.yaml").write_text(f"space: {space}\n{FIXED_CHOICES}")
    data = get_synthetic_dataset(train=192, val=48)
    flags = ["--data", data, "--config", "space.yaml", "--device", "cpu", "--workers", "1"]
    run_cli(tmp_path, "study", *flags, "--trials", "1", "--time", "60s")
    run_cli(tmp_path, "study", *flags, "--trials", "2", "--time", "10h")
    parent, continuation = StudyStorage.find(tmp_path).read_trials()
    assert (continuation.parent, continuation.choices) == (parent.number, {})
    assert continuation.candidate.architecture == parent.candidate.architecture
    results = json.loads(run_cli(tmp_path, "front", "--all", "--json").stdout)
    assert {result["trial"] for result in results if result["status"] == "finished"} == {0, 1}


def test_demo_runs_offline_and_recommends_an_exportable_model(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HOME", str(tmp_path / "hub"))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    process = run_cli(tmp_path, "study", "--json")
    front = json.loads(process.stdout)
    assert_is_pareto_front(front, json.loads(run_cli(tmp_path, "front", "--all", "--json").stdout))
    assert max(member["map50"] for member in front) > 0.2
    assert "synthetic scenes" in process.stderr
    assert "MLflow could not be updated" not in process.stderr
    assert (tmp_path / "mlflow.db").exists()
    assert (StudyStorage.find(tmp_path).directory / "report.html").exists()

    run_cli(tmp_path, *re.search(r"lpsearch (export .*)", process.stderr)[1].split())
    assert list(tmp_path.glob("*/model.onnx"))

"""A real study in another runtime, with a baseline, a minimum recall and a battery."""

import json
import shutil
import sqlite3
from contextlib import closing

import numpy as np
import pytest
from PIL import Image

from lpsearch import search
from lpsearch.pipelines import Runtime, load_dataset
from lpsearch.search.storage.study_storage import StudyStorage

from ..support.cli_process import invoke_cli, invoke_json
from ..support.third_party_models import write_model

pytestmark = pytest.mark.slow

SPACE = """
space: {image_size: [64, 96]}
set: {backbone: plain, width: 0.5, sppf: no, attention: none, neck: light, neck_width: 32,
      head: free, finest_stride: 8, loss: ciou}
"""


@pytest.fixture(scope="module")
def dataset(tiny_data, tmp_path_factory):
    """The scenes, with a validation box of the last class that no detector can find."""
    directory = tiny_data.copy(tmp_path_factory.mktemp("data") / "scenes")
    last_label = len(load_dataset(tiny_data).classes) - 1
    with (directory / "labels/val/0000.txt").open("a") as labels:
        labels.write(f"\n{last_label} 0.5 0.02 0.9 0.03")
    return directory


@pytest.fixture(scope="module")
def classes(dataset):
    return load_dataset(dataset).classes


@pytest.fixture(scope="module", autouse=True)
def study_output(tmp_path_factory, dataset, classes):
    directory = tmp_path_factory.mktemp("device")
    (directory / "space.yaml").write_text(SPACE)
    detections = [(np.array([50.0, 20, 110, 80]), 0.9, 0)]
    metadata = {"names": [classes[0], classes[1], "zebra"]}
    write_model(directory / "it's <b>.onnx", "yolov8", detections, metadata=metadata)
    flags = "--data", dataset, "--name", "s", "--config", "space.yaml"
    flags += "--epochs", 48, "--trials", 1
    flags += "--runtime", "ncnn", "--baseline", "it's <b>.onnx", "--min-recall", f"{classes[0]}=0.6"
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(directory)
        yield invoke_cli("study", *flags)


def test_front_is_scored_and_measured_in_the_runtime(dataset):
    front = invoke_json("front")
    assert {(result["runtime"], result["model"][-5:]) for result in front} == {("ncnn", ":ncnn")}
    scored = invoke_json("eval", front[-1]["model"], "--data", dataset)
    assert scored["map50_95"] == front[-1]["map50_95"] > 0.1
    assert all(result["frame_mj"] and result["end_to_end_mj"] for result in front)


def test_baseline_is_compared_from_frame_to_boxes_on_shared_classes(study_output, classes):
    recommendation = search.recommend()
    baseline = recommendation.references[-1]
    assert (baseline.row, baseline.runtime) == (
        f"it's <b>.onnx (2 of {len(classes)} classes)",
        "onnxruntime",
    )
    [(pick, sentence)] = ((p, r) for p in recommendation.picks for r in p.reasons if "matches" in r)
    ratio = pick.result.frame_mj / baseline.frame_mj
    assert f"{ratio:.0%} of" in sentence or f"{ratio:.1f} times" in sentence
    assert sentence.endswith(f"on {classes[0]}, {classes[1]}.")
    assert sentence in study_output.stderr
    assert not any(result["model"] == baseline.model for result in invoke_json("front"))


def test_baseline_is_on_every_chart_and_in_mlflow():
    report = search.write_report().read_text()
    charts = (
        report.partition('<section id="front">')[2]
        .partition("</section>")[0]
        .split("application/json")[1:]
    )
    assert len(charts) == 6
    assert all(".onnx (2 of" in chart for chart in charts)
    assert "it's <b>" not in report
    with closing(sqlite3.connect("mlflow.db")) as database:
        query = "SELECT key FROM runs JOIN metrics USING (run_uuid) WHERE name LIKE 'it''s%'"
        assert {"energy_mj", "frame_mj", "map50_95"} <= {key for (key,) in database.execute(query)}


def test_report_shows_the_errors():
    report = search.write_report().read_text()
    assert all(
        text in report
        for text in (
            "Confusion matrix",
            "False positive: ",
            "Missed: ",
            "Precision and recall by class",
        )
    )


def test_export_names_the_measured_runtime_if_it_writes_another(tmp_path):
    assert "pass --format ncnn" in invoke_json("export", "s/0", "--out", tmp_path)["warning"]
    assert (tmp_path / "model.onnx").exists()


def test_export_carries_the_thresholds_and_the_study_costs(dataset, classes, tmp_path):
    best = search.recommend().picks[0].result
    output = invoke_json("export", best.model, "--out", tmp_path)
    assert (tmp_path / "model.param").exists()
    assert output["cost"]["frame_mj"] == best.frame_mj
    first, second, *_ = invoke_json("eval", tmp_path, "--data", dataset)["classes"]
    assert first["recall"] >= 0.6
    assert (first["min_score"], second["min_score"]) == (
        output["description"]["class_min_scores"][classes[0]],
        best.min_score,
    )
    predictions = invoke_json("predict", tmp_path, dataset / "images/val")
    count = sum(
        box["label"] == classes[0] for prediction in predictions for box in prediction["boxes"]
    )
    assert count == round(first["recall"] * first["boxes"] / first["precision"])


def test_model_below_the_minimum_recall_is_not_recommended(classes, tmp_path):
    recommendation = search.recommend(min_recall={classes[-1]: 1.0})
    assert (recommendation.picks, recommendation.notes[0][:29]) == (
        [],
        "No model reaches --min-recall",
    )
    flags = [f"--min-recall={classes[-1]}=1"]
    assert (
        "Lower --min-recall"
        in invoke_cli("export", "s/0", "--out", tmp_path, *flags, exit_code=2).stderr
    )
    assert "Unknown class" in invoke_cli("front", "--min-recall", "unicorn=0.5", exit_code=2).stderr


def test_battery_life_follows_from_the_frame_cost():
    for result in invoke_json("front", "--fps", 2, "--battery-wh", 10, "--sleep-watts", 0.01):
        watts = 2 * result["frame_mj"] / 1e3 + 0.01 * (1 - 2 * result["frame_ms"] / 1e3)
        assert (result["power_at_fps_w"], result["battery_days"]) == pytest.approx(
            (watts, 10 / watts / 24)
        )
    output = invoke_cli("front", "--fps", 2, "--battery-wh", 10)
    assert "Days" in output.stdout
    assert ("is assumed" in output.stderr) == (result["energy_source"] == "estimate")
    assert invoke_json("front", "--fps", 1e6, "--battery-wh", 10)[0]["battery_days"] is None
    assert "--fps" in invoke_cli("front", "--battery-wh", 10, exit_code=2).stderr


def test_eval_counts_false_positives_on_empty_frames(dataset, tmp_path):
    for index, image in enumerate(sorted((dataset / "images/val").iterdir())[:3]):
        shutil.copy(image, tmp_path)
        Image.new("RGB", (96, 96), (100 + index,) * 3).save(tmp_path / f"blank{index}.png")
    counts = [len(prediction["boxes"]) for prediction in invoke_json("predict", "s/0", tmp_path)]
    output = invoke_json("eval", "s/0", "--data", tmp_path)
    assert (output["image_count"], output["images_with_false_positives"]) == (6, 3)
    assert output["false_positives_per_image"] == sum(counts) / 6
    flags = "--classes", [*output["by_class"]][-1], "--gallery", tmp_path / ".gallery.png"
    assert [*invoke_json("eval", "s/0", "--data", tmp_path, *flags)["by_class"]] == [flags[1]]
    assert Image.open(flags[-1]).width > 100
    error = invoke_cli("eval", "s/0", "--data", dataset / "images/val", exit_code=2).stderr
    assert f"Pass --data {dataset}." in error
    (tmp_path / "labels.csv").write_text("image,x,y\n")  # labels in an unknown format
    assert "No labels found" in invoke_cli("eval", "s/0", "--data", tmp_path, exit_code=2).stderr


def test_auto_gives_one_front_over_all_runtimes(tmp_path, monkeypatch):
    shutil.copytree("studies", tmp_path / "studies")
    monkeypatch.chdir(tmp_path)
    result = invoke_cli("measure", "s", "--runtime", "auto", "--json")
    assert {each["runtime"] for each in json.loads(result.stdout)} == set(Runtime)
    scored = {score.runtime for score in StudyStorage.find(tmp_path).read_scores()}
    assert scored == set(Runtime)
    fronts = {name: invoke_json("front", "--runtime", name) for name in ["auto", *Runtime]}
    for runtime in Runtime:
        assert {member["runtime"] for member in fronts[runtime]} == {runtime}
    assert fronts["auto"][0]["energy_mj"] == min(
        fronts[runtime][0]["energy_mj"] for runtime in Runtime
    )
    assert {member["runtime"] for member in invoke_json("front")} == {"ncnn"}

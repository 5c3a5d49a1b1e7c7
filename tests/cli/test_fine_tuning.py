"""`--init`, `--unlabeled` and the rest of `train`, with real training."""

import json
import os
import shutil
import sqlite3
import sys
from contextlib import closing

import pytest
from PIL import Image

from lpsearch.pipelines import DataChoice, load_dataset
from lpsearch.pipelines.data.membership import read_membership
from lpsearch.pipelines.data.model_labels import iter_label_lines
from lpsearch.search import write_report
from lpsearch.search.storage.study_storage import StudyStorage

from ..support.cli_process import invoke_cli, invoke_json
from ..support.videos import write_video

pytestmark = pytest.mark.slow

SMALL_MODEL = "--set", "width=0.5", "--set", "neck_width=32", "--image-size", 64
SPACE = """
space: {loss: [ciou, wiou]}
set: {backbone: plain, width: 0.5, sppf: no, attention: none, neck: light, neck_width: 32,
      head: free, finest_stride: 8}
"""


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "space.yaml").write_text(SPACE)


def list_images(data, split):
    return sorted((data / "images" / split).iterdir())


def copy_dataset(data, directory, **images_by_split):
    for split, images in images_by_split.items():
        for kind in "images", "labels":
            (directory / kind / split).mkdir(parents=True)
        for image in images:
            shutil.copy(image, directory / "images" / split)
            shutil.copy(
                data / "labels" / image.parent.name / f"{image.stem}.txt",
                directory / "labels" / split,
            )
    config = {split: f"images/{split}" for split in images_by_split}
    (directory / "data.yaml").write_text(json.dumps(config | {"names": load_dataset(data).classes}))
    return directory


def test_fine_tuning_matches_classes_by_name_and_logs_its_run(trained_model, tiny_data, tmp_path):
    first, second, third, *others = load_dataset(tiny_data).classes
    flags = "--data", tiny_data, "--epochs", 2
    result = invoke_cli(
        "train", "--init", trained_model, *flags, "--classes", f"{third},{first}", "--out", "two"
    )
    assert f"Dropped, as the data lacks them: {', '.join([second, *others])}." in result.stderr
    assert "Epoch 2/2: loss " in result.stderr
    result = invoke_cli(
        "train", "--init", "two", *flags, "--image-size", 80, "--out", "all", "--json"
    )
    assert f"New classes: {', '.join([second, *others])}." in result.stderr
    assert (json.loads(result.stdout)["init"], json.loads(result.stdout)["input_size"]) == (
        "two",
        80,
    )

    parent, child = (
        {
            c["name"]: c["ap50_95"]
            for c in invoke_json(
                "eval", model, "--data", tiny_data, "--classes", f"{first},{third}"
            )["classes"]
        }
        for model in (trained_model, "all")
    )
    assert all(child[name] > 0.5 * parent[name] > 0.02 for name in (first, third))
    with closing(sqlite3.connect(tmp_path / "mlflow.db")) as database:
        query = (
            "SELECT name, count(*) FROM runs JOIN metrics USING (run_uuid) "
            "WHERE key = 'loss' GROUP BY name"
        )
        assert dict(database.execute(query)) == {"two": 2, "all": 2}
    assert "--init two" in invoke_cli("train", "two", *flags, "--out", "all", exit_code=2).stderr


def test_images_of_the_parent_never_count_in_validation(trained_model, tiny_data, tmp_path):
    train, val = list_images(tiny_data, "train"), list_images(tiny_data, "val")
    seen = train[100:120]
    data = copy_dataset(tiny_data, tmp_path / "data", train=val[:12], val=val[12:] + seen)
    Image.open(seen[0]).save(data / "images/val" / seen[0].name, quality=70)
    command = "train", "--init", trained_model, "--data", data, "--epochs", 1, "--out", "child"
    result = invoke_cli(*command, "--json")
    assert (
        "Removed from val (the parent or teacher was trained on them): 20 images." in result.stderr
    )
    scored = invoke_json("eval", "child", "--data", data)
    assert (scored["image_count"], scored["excluded_image_count"]) == (12, 20)
    assert scored["map50_95"] == pytest.approx(json.loads(result.stdout)["map50_95"], abs=1e-3)
    assert invoke_json(*command)["map50_95"] == json.loads(result.stdout)["map50_95"]
    assert invoke_json("eval", "child:64px:int8", "--data", data)["image_count"] == 12

    data = copy_dataset(tiny_data, tmp_path / "seen", train=val[12:], val=train[20:40])
    result = invoke_cli(
        "train", "--init", "child", "--data", data, "--out", "grandchild", exit_code=2
    )
    assert "No labeled validation image is left" in result.stderr


def test_automatic_validation_images_of_the_parent_are_trained_on(
    trained_model, tiny_data, tmp_path
):
    images = list_images(tiny_data, "val") + list_images(tiny_data, "train")[100:130]
    data = copy_dataset(tiny_data, tmp_path / "data", train=images)
    command = "train", "--init", trained_model, "--data", data, "--epochs", 1, "--out", "child"
    result = invoke_cli(*command, "--json")
    assert "Moved to train" in result.stderr
    assert "validation images, scores and thresholds are uncertain" in result.stderr
    counts = read_membership(tmp_path / "child").image_counts
    assert counts["train"] + counts["val"] == len(images)
    assert invoke_json("eval", "child", "--data", data)["image_count"] == counts["val"]
    assert invoke_json(*command)["map50_95"] == json.loads(result.stdout)["map50_95"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("mobile --init PARENT --out a", "nothing can be inherited"),
        ("--init PARENT --out PARENT", "would be lost"),
        ("--init PARENT --from-scratch --out a", "excludes --from-scratch"),
        ("--init plain --out a", "has no weights yet"),
        ("--out a", "Name a MODEL"),
        ("plain --teacher PARENT --out a", "--unlabeled"),
        ("plain --unlabeled . --out a", "needs a --teacher"),
    ],
)
def test_invalid_combination_is_rejected(arguments, message, trained_model):
    words = [trained_model if word == "PARENT" else word for word in arguments.split()]
    assert message in invoke_cli("train", *words, exit_code=2).stderr


def test_study_starts_every_trial_from_the_parent_and_beats_a_short_retraining(
    trained_model, tiny_data, tmp_path
):
    flags = "--data", tiny_data, "--name", "s", "--epochs", 1, "--image-size", 96
    flags += "--precision", "fp32"
    front = invoke_json("study", "--init", trained_model, *flags, "--trials", 2)
    assert max(result["map50_95"] for result in front) > 0.1
    assert {result["init"] for result in front} == {str(trained_model)}
    trials = StudyStorage.find(tmp_path).read_trials()
    assert {
        (t.candidate.architecture.backbone, t.candidate.architecture.width) for t in trials
    } == {("plain", 0.5)}
    result = invoke_cli("train", "s/0", "--data", tiny_data, "--epochs", 3, "--out", "again")
    assert "of s/0 on the same images. Deploy that trial." in result.stderr
    assert "lpsearch export again" not in result.stderr


def test_teacher_is_trained_and_labels_all_but_duplicates(tiny_data, tmp_path):
    train, val = list_images(tiny_data, "train"), list_images(tiny_data, "val")
    data = copy_dataset(tiny_data, tmp_path / "data", train=train[:96], val=val)
    (frames := tmp_path / "frames").mkdir()
    for image in *train[96:130], train[0], val[0]:
        shutil.copy(image, frames / f"{image.parent.name}-{image.name}")
    Image.open(val[1]).resize((100, 100)).save(frames / "resized.jpg")
    if sys.platform == "linux":
        shutil.copy(train[1], os.fsdecode(bytes(frames) + b"/\xff.jpg"))
    write_video(frames / "clip.avi", train[130:140], fps=2)
    flags = "--data", data, "--unlabeled", frames, "--from-scratch", *SMALL_MODEL, "--epochs", 2
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("lpsearch.search.engine.teaching.TEACHER_SCHEDULE_FACTOR", 1)
        patch.setattr("lpsearch.pipelines.training.schedule.get_recommended_epochs", lambda _: 20)
        result = invoke_cli("train", "plain", *flags, "--out", "student", "--json")
    assert "Training a teacher" in result.stderr
    assert "model-labelled images" in result.stderr
    assert json.loads(result.stdout)["score_kind"] == "accuracy"

    lines = dict(iter_label_lines(labels := tmp_path / "student" / "model-labels"))
    assert len(lines) == len([*frames.iterdir()]) - 1 + 5
    assert {box.crowd for boxes in lines.values() for box in boxes} == {False, True}
    dataset = DataChoice(str(data), model_labels=str(labels)).load()
    names = {
        sample.image.name for sample in dataset.splits["train"] if data not in sample.image.parents
    }
    assert len(names) > 30
    assert not names & {f"train-{train[0].name}", f"val-{val[0].name}", "resized.jpg"}
    assert {sample.image.name for sample in dataset.splits["val"]} == {image.name for image in val}

    assert "Labeling" not in invoke_cli("train", "plain", *flags, "--out", "student").stderr
    for other in ("--teacher", labels / "teacher"), ("--unlabeled", "absent"):
        error = invoke_cli("train", "plain", *flags, *other, "--out", "student", exit_code=2).stderr
        assert f"started with --unlabeled {frames} and no --teacher" in error
    shutil.rmtree(frames)
    assert invoke_json("export", "student:int8", "--out", "exported")["verdict"]


def test_validation_labels_alone_give_accuracy(trained_model, tiny_data, tmp_path):
    data = copy_dataset(tiny_data, tmp_path / "data", val=list_images(tiny_data, "val"))
    flags = "--unlabeled", tiny_data / "images/train", "--teacher", trained_model, *SMALL_MODEL
    result = invoke_json(
        "train", "plain", "--data", data, *flags, "--epochs", 12, "--out", "student"
    )
    assert (result["score_kind"], result["teacher"]) == ("accuracy", str(trained_model))
    assert result["map50_95"] > 0.03
    assert invoke_json("eval", "student:48px", "--data", data)["image_count"] == 24
    first, *_ = load_dataset(tiny_data).classes
    flags += "--class-map", f"{first}=x"
    error = invoke_cli("train", "plain", "--data", data, *flags, "--out", "b", exit_code=2)
    assert "would be learned as background" in error.stderr


def test_study_without_labels_reports_agreement(trained_model, tiny_data, tmp_path, monkeypatch):
    flags = "--unlabeled", tiny_data / "images/train", "--teacher", trained_model
    flags += "--config", "space.yaml", "--epochs", 12, "--image-size", 64
    result = invoke_cli("study", *flags, "--precision", "fp32", "--trials", 1)
    [member] = invoke_json("front")
    (moved := tmp_path / "moved").mkdir()
    (tmp_path / "studies").move_into(moved)
    monkeypatch.chdir(moved)
    invoke_cli("export", f"{member['model']}:int8", "--out", tmp_path / "exported")
    report = write_report(root=moved).read_text().partition("<body>")[2].rpartition("</main>")[0]
    card = (tmp_path / "exported" / "README.md").read_text().replace("not accuracy", "")
    assert member["score_kind"] == "agreement"
    for text in result.stdout + result.stderr, report, card:
        assert "greement with the teacher" in text
        assert "accura" not in text.lower()

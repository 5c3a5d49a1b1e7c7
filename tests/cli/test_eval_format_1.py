"""`eval` excludes the training images of format 1 models, which stored no split membership."""

import json
import shutil
from pathlib import Path

import cv2
import numpy as np
import pytest
from click.testing import CliRunner

from lpsearch.cli.main import main

from ..fixtures import generate_format_1

STUDY = generate_format_1.STUDY
TRAIN_COUNT, VALIDATION_COUNT, NEW_COUNT = 96, 24, 10


@pytest.fixture(autouse=True)
def workspace(tmp_path, monkeypatch):
    """Change into a copy of the archive, in which `trained` records the dataset's new path."""
    shutil.unpack_archive(generate_format_1.ARCHIVE, tmp_path)
    monkeypatch.chdir(tmp_path)
    record_path = Path("trained/model.json")
    record = json.loads(record_path.read_bytes())
    record["data"]["path"] = str(tmp_path / "shapes")
    record_path.write_text(json.dumps(record))


def run_eval(model, data):
    arguments = ["eval", model, "--data", data, "--device", "cpu", "--json"]
    return CliRunner().invoke(main, arguments, catch_exceptions=False)


def get_image_counts(result):
    assert result.exit_code == 0, result.output
    scores = json.loads(result.stdout)
    return scores["image_count"], scores["excluded_image_count"]


def add_images(directory, seed):
    """Add `NEW_COUNT` labeled images, none of which is a near-duplicate of another image."""
    rng = np.random.default_rng(seed)
    for index in range(NEW_COUNT):
        image = cv2.resize(rng.integers(256, size=(9, 12, 3), dtype=np.uint8), (96, 72))
        cv2.imwrite(f"{directory}/images/new-{seed}-{index}.png", image)
        Path(directory, f"labels/new-{seed}-{index}.txt").write_text("0 0.5 0.5 0.25 0.25\n")


@pytest.mark.parametrize("model", ["trained", f"{STUDY}/0", f"{STUDY}/0:int8", "exported"])
def test_default_split_reproduces_validation_map(model):
    expected = json.loads(Path("expected.json").read_bytes())["outputs"]["eval"][model]
    result = run_eval(model, "shapes")
    assert get_image_counts(result) == (VALIDATION_COUNT, TRAIN_COUNT)
    assert f"{TRAIN_COUNT} images" in result.stderr
    tolerance = 0.025 if model.endswith(":int8") else 0.002  # between processors
    map50_95 = json.loads(result.stdout)["map50_95"]
    assert map50_95 == pytest.approx(expected["map50_95"], abs=tolerance)


def test_extended_copy_of_dataset_scores_validation_and_new_images():
    add_images(shutil.copytree("shapes", "extended"), seed=0)
    counts = get_image_counts(run_eval("trained", "extended"))
    assert counts == (VALIDATION_COUNT + NEW_COUNT, TRAIN_COUNT)


def test_modified_training_dataset_is_excluded_entirely():
    """The stored fingerprint cannot tell which images were added."""
    add_images("shapes", seed=0)
    result = run_eval("trained", "shapes")
    assert result.exit_code == 2
    assert "No labeled image is left to score" in result.stderr

    add_images(shutil.copytree("shapes", "extended"), seed=1)
    counts = get_image_counts(run_eval("trained", "extended"))
    assert counts == (NEW_COUNT, TRAIN_COUNT + VALIDATION_COUNT + NEW_COUNT)

"""`eval` scores only images that the model was not trained on."""

import json
import shutil
import subprocess
import sys

import cv2
import numpy as np
import pytest
from click.testing import CliRunner

from lpsearch.cli.main import main
from lpsearch.pipelines.data.synthetic import OUTLINES, draw_scene

pytestmark = pytest.mark.slow

IMAGE_COUNT = 100


def run_json_command(*arguments):
    result = CliRunner().invoke(main, [*map(str, arguments), "--json"], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout), result.stderr


def write_thermal_scenes(directory, seeds):
    """Write 16-bit images whose high byte takes only two values."""
    directory.mkdir(exist_ok=True)
    (directory / "classes.txt").write_text("\n".join(OUTLINES))
    for seed in seeds:
        image, lines = draw_scene(np.random.default_rng(seed))
        cv2.imwrite(directory / f"scene{seed}.png", 7680 + 2 * image.astype(np.uint16))
        (directory / f"scene{seed}.txt").write_text("\n".join(lines))
    return directory


@pytest.fixture(scope="module")
def workspace(tmp_path_factory):
    root = tmp_path_factory.mktemp("eval")
    data = write_thermal_scenes(root / "data", range(IMAGE_COUNT))
    flags = ["--image-size", 96, "--epochs", 25, "--set", "width=0.5", "--device", "cpu"]
    result, _ = run_json_command("train", "plain", "--data", data, "--out", root / "model", *flags)
    run_json_command("export", root / "model", "--out", root / "export")
    shutil.copy(root / "export/model.onnx", root / "standalone.onnx")
    assert result["map50"] > 0.05
    return root, result


@pytest.mark.parametrize("model", ["model", "export", "standalone.onnx"])
def test_default_split_reproduces_validation_map(workspace, model):
    root, result = workspace
    scores, stderr = run_json_command("eval", root / model, "--data", root / "data")
    assert scores["map50_95"] == pytest.approx(result["map50_95"], abs=0.002)
    assert scores["image_count"] + scores["excluded_image_count"] == IMAGE_COUNT
    assert f"Excluded {scores['excluded_image_count']} images" in stderr


def test_new_images_are_scored_and_renamed_training_images_are_excluded(workspace, tmp_path):
    root, _ = workspace
    before, _ = run_json_command("eval", root / "model", "--data", root / "data")
    data = shutil.copytree(root / "data", tmp_path / "data")
    for file in list(data.glob("scene*")):
        file.rename(file.with_name(file.name.replace("scene", "other")))
    write_thermal_scenes(data, range(1000, 1010))
    after, _ = run_json_command("eval", root / "model", "--data", data)
    assert after["image_count"] == before["image_count"] + 10
    assert after["excluded_image_count"] == before["excluded_image_count"]


def test_reencoded_training_images_are_excluded(workspace, tmp_path):
    root, _ = workspace
    before, _ = run_json_command("eval", root / "model", "--data", root / "data")
    data = shutil.copytree(root / "data", tmp_path / "data")
    for file in list(data.glob("*.png")):
        pixels = ((cv2.imread(file, cv2.IMREAD_UNCHANGED) - 7680) // 2).astype(np.uint8)
        cv2.imwrite(file.with_suffix(".jpg"), cv2.resize(pixels, (160, 160)))
        file.unlink()
    after, _ = run_json_command("eval", root / "model", "--data", data)
    assert after["excluded_image_count"] == before["excluded_image_count"]


def test_split_train_scores_every_image(workspace):
    root, _ = workspace
    scores, _ = run_json_command(
        "eval", root / "model", "--data", root / "data", "--split", "train"
    )
    assert scores["image_count"] == IMAGE_COUNT


def test_predict_and_detect_script_agree_on_16_bit_images(workspace):
    root, _ = workspace
    image = root / "data/scene0.png"
    [prediction], _ = run_json_command("predict", root / "model", image)
    output = subprocess.check_output([sys.executable, root / "export/detect.py", image])
    assert prediction["boxes"]
    assert json.loads(output)["boxes"] == prediction["boxes"]


@pytest.mark.parametrize(("flags", "expected_flip"), [([], 0), (["--set", "flip=0.5"], 0.5)])
def test_mirror_classes_disable_flips_unless_set(flags, expected_flip, tmp_path):
    data = write_thermal_scenes(tmp_path / "data", range(20))
    (data / "classes.txt").write_text("\n".join(["left_arrow", "right_arrow", *"abcd"]))
    flags = [*flags, "--data", data, "--image-size", 64, "--epochs", 1, "--device", "cpu"]
    result, stderr = run_json_command("train", "plain", "--out", tmp_path / "model", *flags)
    assert result["config"]["flip"] == expected_flip
    assert ("Horizontal flips are off" in stderr) == (expected_flip == 0)

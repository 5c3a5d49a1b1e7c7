import csv
import json
import shutil
import subprocess
import sys
from collections import Counter

import pytest
from click.testing import CliRunner

from lpsearch.cli.main import main
from lpsearch.pipelines import load_dataset, resolve_onnx_path


@pytest.fixture
def run_predict(trained_model, tiny_data, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(tiny_data / "images" / "val", "photos")
    return lambda *arguments: CliRunner().invoke(main, ["predict", str(trained_model), *arguments])


def test_annotated_copies_are_written_by_default(run_predict, tmp_path):
    result = run_predict("photos")
    assert result.stdout.startswith("Found ")
    assert "24/24" in result.stderr
    assert len(list(tmp_path.glob("predictions/*.png"))) == 24


def test_json_flag_prints_only_json_to_stdout(run_predict, tmp_path):
    (tmp_path / "photos" / "[bold]broken.jpg").write_text("no image")
    result = run_predict("photos", "--json", "--min-score", "0.01")
    predictions = json.loads(result.stdout)
    assert (len(predictions), list(predictions[0])) == (24, ["image", "boxes"])
    assert list(predictions[0]["boxes"][0]) == ["label", "score", "xyxy"]
    assert "[bold]broken.jpg: is not an image" in result.stderr
    assert not (tmp_path / "predictions").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["absent.jpg"], "no image, video or directory at absent.jpg"),
        (["photos", "--min-score", "25"], "from 0 to 1"),
        (["photos", "--out", "photos"], "would overwrite"),
        (["photos", "--out", "photos/0000.png/out"], "Cannot write"),
    ],
)
def test_invalid_input_exits_with_one_line_error(run_predict, arguments, message):
    result = run_predict(*arguments)
    assert result.exit_code == 2
    assert message in result.stderr
    assert len(result.stderr.splitlines()) == 1


def test_predict_does_not_import_torch_once_onnx_is_cached(trained_model, tiny_data):
    resolve_onnx_path(trained_model)
    script = "from lpsearch.cli.main import main; main()"
    command = [sys.executable, "-X", "importtime", "-c", script, "predict", "--json", trained_model]
    result = subprocess.run(
        [*command, tiny_data / "images" / "val"], capture_output=True, text=True, check=True
    )
    assert len(json.loads(result.stdout)) == 24
    assert not {"torch", "optuna", "mlflow"} & set(result.stderr.split())


def test_csv_flag_counts_each_class_in_each_image(run_predict, tiny_data, tmp_path):
    next((tmp_path / "photos").iterdir()).rename("=formula.png")
    arguments = "=formula.png", "photos", "--min-score", "0.1"
    predictions = json.loads(run_predict(*arguments, "--json").stdout)
    rows = list(csv.DictReader(run_predict(*arguments, "--csv").stdout.splitlines()))
    classes = load_dataset(tiny_data).classes
    assert list(rows[0]) == ["image", "frame", *classes]
    assert rows[0]["image"] == "'=formula.png"
    counts = [Counter(box["label"] for box in each["boxes"]) for each in predictions]
    assert any(counts)
    assert [Counter({name: int(row[name]) for name in classes}) for row in rows] == counts
    assert not (tmp_path / "predictions").exists()

import json
import shutil
import subprocess
import sys

import pytest
import torch
from click.testing import CliRunner
from msgspec.structs import replace

from lpsearch import pipelines
from lpsearch.blocks import ATTENTION
from lpsearch.cli.main import main
from lpsearch.pipelines import DataChoice, load_dataset, load_onnx_network, predict, quantize_model
from lpsearch.pipelines.data.image_cache import cache_images
from lpsearch.pipelines.models.serialization import load_model, save_model

from ..support import fake_meters


def run_export(*arguments):
    return CliRunner().invoke(main, ["export", *map(str, arguments)])


def copy_model_with(model, directory, **changes):
    detector, training = load_model(model)
    save_model(directory, detector, replace(training, **changes))
    return directory


@pytest.fixture(scope="module")
def bundle(trained_model, tmp_path_factory):
    output_directory = tmp_path_factory.mktemp("exported") / "modèle"
    result = run_export(trained_model, "--out", output_directory, "--json")
    assert result.exit_code == 0, result.output
    return output_directory, json.loads(result.stdout)


def test_export_is_verified_against_pytorch(bundle):
    output_directory, output = bundle
    assert output["files"] == [
        str(output_directory / name) for name in ("model.onnx", "README.md", "detect.py")
    ]
    assert output["check"]["images"] == 8
    assert 0 < output["check"]["box_error_px"] < 0.01
    map50 = output["description"]["accuracy"]["map50"]
    assert f"{map50:.3f}" in (output_directory / "README.md").read_text()


def test_detect_script_is_standalone_and_matches_predict(bundle, tiny_data):
    output_directory, _ = bundle
    images = sorted((tiny_data / "images" / "val").iterdir())[:4]
    command = [sys.executable, "-X", "importtime", output_directory / "detect.py", *images]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert not {"lpsearch", "torch", "onnx", "PIL"} & set(result.stderr.split())
    boxes = [box for line in result.stdout.splitlines() for box in json.loads(line)["boxes"]]
    expected = [box for prediction in predict(output_directory, images) for box in prediction.boxes]
    assert boxes
    assert [box["label"] for box in boxes] == [box.label for box in expected]
    assert [box["xyxy"] for box in boxes] == [pytest.approx(box.xyxy, abs=0.01) for box in expected]


def test_export_overwrites_only_its_own_unmodified_files(bundle, tmp_path):
    source, _ = bundle
    for _ in range(2):
        assert run_export(source, "--out", tmp_path).exit_code == 0
    (tmp_path / "README.md").write_text("My notes")
    result = run_export(source, "--out", tmp_path)
    assert (result.exit_code, (tmp_path / "README.md").read_text()) == (2, "My notes")
    assert "README.md would be overwritten" in result.stderr


def test_missing_dataset_requires_data_flag_and_class_names_are_escaped(
    trained_model, tiny_data, tmp_path
):
    names = "<script>", "[a](b)", "x\n# y", "```", "{shape}", "vélo"
    missing = DataChoice(str(tmp_path / "missing"))
    model = copy_model_with(trained_model, tmp_path / "model", data=missing, classes=names)
    result = run_export(model, "--out", output_directory := tmp_path / "out")
    assert (result.exit_code, output_directory.exists()) == (2, False)
    assert "--data" in result.stderr

    result = run_export(model, "--out", output_directory, "--data", tiny_data / "images" / "val")
    assert result.exit_code == 0
    assert load_onnx_network(output_directory / "model.onnx")[1].classes == names
    card = (output_directory / "README.md").read_text("utf-8")
    for name in names:
        assert f"\n     {json.dumps(name, ensure_ascii=False)}" in card


def test_incorrectly_traced_model_is_not_written(trained_model, tmp_path, monkeypatch):
    class DataDependentBlock(torch.nn.Identity):
        def forward(self, input):
            return input / float(input.max())

    monkeypatch.setitem(ATTENTION, "none", DataDependentBlock)
    result = run_export(trained_model, "--out", tmp_path / "out")
    assert (result.exit_code, (tmp_path / "out").exists()) == (2, False)
    assert "differs from PyTorch" in result.stderr


def test_int8_variant_is_exported_unchanged_and_rejected_by_train(
    trained_model, tiny_data, tmp_path
):
    directory = shutil.copytree(trained_model, tmp_path / "trial")
    data = cache_images(load_dataset(tiny_data), [load_model(directory)[1].shape.image_size])
    quantize_model(directory, data, variant := directory / "model.int8.onnx")
    output = json.loads(run_export(variant, "--out", tmp_path / "out", "--json").stdout)
    assert (tmp_path / "out" / "model.onnx").read_bytes() == variant.read_bytes()
    assert 0.0005 < output["check"]["score_error"] < 0.2

    arguments = ["train", str(tmp_path / "out"), "--out", str(tmp_path / "retrained")]
    result = CliRunner().invoke(main, arguments)
    assert result.exit_code == 2
    assert "is an INT8 model" in result.stderr


def test_preset_without_weights_is_rejected(tmp_path):
    result = run_export("yolov5s", "--out", tmp_path)
    assert result.exit_code == 2
    assert "no weights" in result.stderr


def test_failing_meter_does_not_prevent_an_export(trained_model, tmp_path, monkeypatch):
    fake_meters.hide_real_meters(monkeypatch, tmp_path)
    fake_meters.install_raspberry_pi(monkeypatch, tmp_path, supply := fake_meters.FakePowerSupply())
    monkeypatch.setattr("lpsearch.pipelines.energy.device.meters.base.STALL_TIMEOUT_S", 0.05)
    supply.set_watts(0)
    assert run_export(trained_model, "--out", tmp_path / "out").exit_code == 0
    assert "Not measured." in (tmp_path / "out" / "README.md").read_text()


def test_export_names_the_classes_that_it_never_detects(trained_model, tiny_data, tmp_path):
    model = trained_model.copy(tmp_path / "model")
    record = json.loads((model / "model.json").read_text())
    record["history"][-1]["accuracy"]["min_score"] = 1.0
    (model / "model.json").write_text(json.dumps(record))
    classes = pipelines.load_dataset(tiny_data).classes
    export = pipelines.export_model(model, tmp_path / "out")
    assert f"detects no object of: {', '.join(classes)}." in export.warning
    assert f'"{classes[0]}": 0.0' in (tmp_path / "out/README.md").read_text()

import json
import shutil
import sys

import onnx
import pytest

from lpsearch.blocks import InputError
from lpsearch.pipelines import load_dataset, load_onnx_network, resolve_onnx_path
from lpsearch.pipelines.data.image_cache import cache_images
from lpsearch.pipelines.evaluation.evaluator import evaluate_network
from lpsearch.pipelines.export import onnx_model
from lpsearch.pipelines.models.metadata import METADATA_FILE, WEIGHTS_FILE
from lpsearch.pipelines.models.serialization import load_model, save_model


def test_onnx_accuracy_matches_pytorch(trained_model, tiny_data):
    network, metadata = load_onnx_network(resolve_onnx_path(trained_model))
    image_size = metadata.shape.image_size
    split = cache_images(load_dataset(tiny_data), [image_size]).open_split("val", image_size)
    accuracy = evaluate_network(network, metadata.shape, split)
    assert metadata.accuracy == load_model(trained_model)[1].accuracy
    assert metadata.accuracy.map50 > 0.05
    assert accuracy.map50_95 == pytest.approx(metadata.accuracy.map50_95, abs=0.001)


def test_onnx_file_has_metadata_and_no_local_paths(trained_model, tiny_data):
    file = resolve_onnx_path(trained_model)
    model = onnx.load(file)
    onnx.checker.check_model(model, full_check=True)
    assert (model.ir_version, [opset.version for opset in model.opset_import]) == (8, [17])
    properties = {entry.key: json.loads(entry.value) for entry in model.metadata_props}
    assert properties["classes"] == ["cross", "disc", "ring", "square", "star", "triangle"]
    assert properties["min_score"] == properties["accuracy"]["min_score"]
    assert (properties["dtype"], properties["config"]["backbone"]) == ("fp32", "plain")
    for private_text in trained_model.parent, tiny_data, sys.prefix, "detector.py":
        assert str(private_text).encode() not in file.read_bytes()
    assert resolve_onnx_path(file) == file


def test_cache_key_depends_on_weights_and_not_on_path(trained_model, tmp_path):
    copy = shutil.copytree(trained_model, tmp_path / "copy")
    assert resolve_onnx_path(copy) == resolve_onnx_path(trained_model)
    detector, training = load_model(copy)
    detector.head.biases[0] += 1
    save_model(copy, detector, training)
    assert resolve_onnx_path(copy).read_bytes() != resolve_onnx_path(trained_model).read_bytes()


@pytest.mark.parametrize(
    "source_file",
    ["blocks/heads/base.py", "pipelines/energy/target.py", "pipelines/data/config.py"],
)
def test_cache_key_depends_on_source_code(tmp_path, monkeypatch, source_file):
    packages = [shutil.copytree(path, tmp_path / path.name) for path in onnx_model.SOURCE_PACKAGES]
    monkeypatch.setattr(onnx_model, "SOURCE_PACKAGES", packages)
    for name in METADATA_FILE, WEIGHTS_FILE:
        (tmp_path / name).touch()
    original_key = onnx_model._compute_cache_key(tmp_path)
    (tmp_path / source_file).write_text((tmp_path / source_file).read_text("utf-8") + "\n", "utf-8")
    assert onnx_model._compute_cache_key(tmp_path) != original_key


@pytest.mark.parametrize(
    ("producer", "properties", "message"),
    [
        ("pytorch", {}, "another tool's ONNX file"),
        ("lpsearch", {"format_version": "99"}, "Upgrade lpsearch"),
        ("lpsearch", {"format_version": "1", "classes": "{"}, "damaged|corrupt"),
    ],
)
def test_foreign_newer_and_corrupt_metadata_is_rejected(
    trained_model, tmp_path, producer, properties, message
):
    model = onnx.load(resolve_onnx_path(trained_model))
    model.producer_name = producer
    onnx.helper.set_model_props(model, properties)
    onnx.save(model, tmp_path / "other.onnx")
    with pytest.raises(InputError, match=message):
        load_onnx_network(tmp_path / "other.onnx")


def test_missing_and_invalid_onnx_files_are_rejected(tmp_path):
    with pytest.raises(InputError, match="neither"):
        resolve_onnx_path(tmp_path)
    (tmp_path / "model.onnx").write_text("not a model")
    with pytest.raises(InputError, match="cannot load"):
        load_onnx_network(resolve_onnx_path(tmp_path))

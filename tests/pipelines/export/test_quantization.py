from collections import Counter
from types import SimpleNamespace

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from torch import nn

from lpsearch.blocks import ATTENTION, BACKBONES, HEADS, NECKS, Architecture, Detector, InputError
from lpsearch.pipelines import load_dataset, load_onnx_network, quantize_model, resolve_onnx_path
from lpsearch.pipelines.data.image_cache import cache_images
from lpsearch.pipelines.data.input_shape import InputShape
from lpsearch.pipelines.evaluation.evaluator import evaluate_network
from lpsearch.pipelines.export.graph_editor import GraphEditor
from lpsearch.pipelines.export.onnx_exporter import write_onnx
from lpsearch.pipelines.export.quantization import quantizer
from lpsearch.pipelines.export.quantization.quantizer import convert_to_int8, load_simplified_model
from lpsearch.pipelines.export.quantization.stem import fold_input_normalization
from lpsearch.pipelines.models.serialization import load_model, save_model

SHAPE = InputShape(128, 64, 128)
IMAGES = np.random.default_rng(0).integers(256, size=(2, 64, 128, 3), dtype=np.uint8)
TIMM_BACKBONES = "mobilenetv3_small_050", "tf_mobilenetv3_small_minimal_100", "test_convnext"


def test_int8_variant_stores_its_own_accuracy(trained_model, tiny_data, tmp_path, capfd):
    _, fp32_metadata = load_onnx_network(resolve_onnx_path(trained_model))
    data = cache_images(load_dataset(tiny_data), [fp32_metadata.shape.image_size])
    capfd.readouterr()
    accuracy = quantize_model(trained_model, data, path := tmp_path / "model.int8.onnx")
    assert capfd.readouterr() == ("", "")

    network, metadata = load_onnx_network(path)
    assert (metadata.dtype, metadata.accuracy) == ("int8", accuracy)
    split = data.open_split("val", metadata.shape.image_size)
    assert evaluate_network(network, metadata.shape, split) == accuracy
    assert accuracy != fp32_metadata.accuracy
    assert accuracy.map50_95 == pytest.approx(fp32_metadata.accuracy.map50_95, abs=0.02)
    assert path.stat().st_size < 0.4 * resolve_onnx_path(trained_model).stat().st_size
    with pytest.raises(InputError, match="int8 already"):
        quantize_model(path, data, tmp_path / "again.onnx")


def test_stem_with_outlier_channel_keeps_accuracy(trained_model, tiny_data, tmp_path):
    detector, training = load_model(trained_model)
    first, second = detector.backbone.stages[0]
    with torch.no_grad():
        first[1].weight[0] *= 300
        first[1].bias[0] *= 300
        second[0].weight[:, 0] /= 300
    save_model(tmp_path, detector, training)
    data = cache_images(load_dataset(tiny_data), [training.shape.image_size])
    accuracy = quantize_model(tmp_path, data, tmp_path / "model.int8.onnx")
    assert accuracy.map50_95 == pytest.approx(training.accuracy.map50_95, abs=0.02)


def run_onnx_model(model, options=None):
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    return session.run(None, {"images": IMAGES[:1]})


def iter_architectures():
    for index, backbone in enumerate([*BACKBONES, *TIMM_BACKBONES]):
        attention, neck, head = (
            list(names)[index % len(names)] for names in (ATTENTION, NECKS, HEADS)
        )
        choices = {"attention": attention, "neck": neck, "head": head}
        architecture = Architecture(backbone, width=0.25, neck_width=16, **choices)
        yield pytest.param(architecture, id="-".join([backbone, *choices.values()]))


@pytest.mark.parametrize("architecture", list(iter_architectures()))
def test_every_block_fuses_to_integer_kernels(architecture, tmp_path, monkeypatch):
    monkeypatch.setattr(quantizer, "FLOAT_CONV_COUNTS", [0])
    torch.manual_seed(0)
    detector = Detector(architecture, num_classes=3)
    for layer in detector.modules():
        if isinstance(layer, nn.BatchNorm2d):
            # Keep activations in their linear range, or random weights amplify rounding errors.
            layer.momentum = 1.0
            nn.init.constant_(layer.bias, 1.5)
    with torch.no_grad():
        detector(torch.from_numpy(IMAGES))
    write_onnx(detector, SHAPE, file := tmp_path / "model.onnx")
    variant = convert_to_int8(file, IMAGES)
    onnx.checker.check_model(variant, full_check=True)
    assert {node.domain for node in variant.graph.node} == {""}

    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = str(tmp_path / "fused.onnx"), 3
    (_, scores), (_, expected_scores) = (
        run_onnx_model(variant, options),
        run_onnx_model(onnx.load(file)),
    )
    assert np.corrcoef(scores.ravel(), expected_scores.ravel())[0, 1] > 0.9
    op_counts = Counter(node.op_type for node in onnx.load(tmp_path / "fused.onnx").graph.node)
    assert op_counts["Conv"] + op_counts["FusedConv"] == len(detector.strides)  # the head's outputs
    assert not op_counts["Cast"] + op_counts["HardSigmoid"] + op_counts["HardSwish"]


class Stem(nn.Module):
    head = SimpleNamespace(describe_decoding=lambda: None)

    def __init__(self, *geometry):
        super().__init__()
        self.conv = nn.Conv2d(3, 8, *geometry)

    def forward(self, images):
        scale = torch.tensor([0.01, 0.02, 0.04]).view(1, 3, 1, 1)
        features = self.conv(images.float().permute(0, 3, 1, 2) * scale + -120 * scale)
        return features.relu(), images


@pytest.mark.parametrize("geometry", [(3, 2, 1), (6, 2, 2), (7, 2, 3), (4, 4, 0), (3, 1, 1)])
def test_folding_input_normalization_preserves_features(geometry, tmp_path):
    torch.manual_seed(0)
    write_onnx(Stem(*geometry), SHAPE, file := tmp_path / "stem.onnx")
    graph = GraphEditor(load_simplified_model(file))
    fold_input_normalization(graph, SHAPE.height, SHAPE.width)
    assert "Cast" not in [node.op_type for node in graph.nodes]
    np.testing.assert_allclose(
        run_onnx_model(graph.build_model())[0], run_onnx_model(onnx.load(file))[0], atol=1e-4
    )

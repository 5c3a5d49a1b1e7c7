import json

import cv2
import numpy as np
import onnx
import pytest

from lpsearch.blocks import InputError
from lpsearch.pipelines.data.config import Preprocessing
from lpsearch.pipelines.data.frame_spec import FrameSpec
from lpsearch.pipelines.energy import Model, TargetSettings, open_target, protocol
from lpsearch.pipelines.energy.device.frame_workload import SyntheticOutputSession, create_frame
from lpsearch.pipelines.runtimes import detector, onnx_runtime
from lpsearch.pipelines.runtimes.detector import OnnxDetector


@pytest.fixture(autouse=True)
def short_windows(monkeypatch):
    monkeypatch.setattr(protocol, "PRECISE", protocol.QUICK)


@pytest.fixture
def export_path(write_model):
    """An export with a trivial network, so that preprocessing and NMS dominate its cost."""
    path = write_model(
        "(uint8[1,8,8,3] images) => (float[1,48,4] boxes, float[1,48,1] scores)"
        "<int64[3] shape = {1, 48, 4}, int64[1] last = {2}>",
        "pixels = Cast<to = 1>(images)  boxes = Reshape(pixels, shape)"
        "  sums = ReduceSum(boxes, last)  scores = Sigmoid(sums)",
    )
    model = onnx.load(path)
    shape = {"image_size": 8, "height": 8, "width": 8}
    metadata = {"classes": ["car"], "shape": shape, "min_score": 0.5}
    onnx.helper.set_model_props(model, {key: json.dumps(value) for key, value in metadata.items()})
    onnx.save(model, path)
    return path


@pytest.fixture
def image_paths(tmp_path):
    pixels = np.random.default_rng(0).integers(256, size=(480, 640, 3), dtype=np.uint8)
    paths = [tmp_path / f"café {index}.jpg" for index in range(2)]
    for path in paths:
        path.write_bytes(cv2.imencode(".jpg", pixels)[1].tobytes())
    return paths


@pytest.mark.parametrize("over_ssh", [False, True])
def test_end_to_end_cost_includes_decoding(request, export_path, image_paths, over_ssh):
    address = request.getfixturevalue("sshd").target if over_ssh else "cpu"
    threads = cv2.getNumThreads()
    with open_target(TargetSettings(address)) as target:
        [end_to_end] = target.measure_end_to_end([export_path], image_paths)
        (network,) = target.measure([Model(export_path)])
    assert end_to_end.energy_mj > network.energy_mj
    assert cv2.getNumThreads() == threads


@pytest.mark.parametrize("over_ssh", [False, True])
def test_frame_cost_exceeds_network_cost_and_grows_with_frame_size(request, export_path, over_ssh):
    address = request.getfixturevalue("sshd").target if over_ssh else "cpu"
    frames = None, FrameSpec(321, 241), FrameSpec(1921, 1081)
    with open_target(TargetSettings(address)) as target:
        network, small, large = target.measure([Model(export_path, None, f, 8) for f in frames])
    assert network.energy_mj < small.energy_mj < large.energy_mj / 2


@pytest.mark.parametrize("frame_size", [(64, 48), (30, 90)])
@pytest.mark.parametrize(("object_count", "expected_count"), [(1, 1), (7, 7), (500, 10)])
def test_nms_reduces_synthetic_outputs_to_one_box_per_object(
    export_path, frame_size, object_count, expected_count
):
    session = onnx_runtime.open_session(str(export_path), "cpu", 0, 1)
    synthetic = SyntheticOutputSession(
        session, 8, frame_size, object_count, preprocessing_version=2
    )
    assert len(OnnxDetector(synthetic).detect(create_frame(*frame_size))) == expected_count


@pytest.mark.parametrize("version", [1, 2])
def test_frame_measurement_uses_the_resize_of_the_model(export_path, monkeypatch, version):
    sizes, resize = set(), detector.resize_by_halving
    monkeypatch.setattr(detector, "resize_by_halving", lambda *a: sizes.add(a[1]) or resize(*a))
    with open_target(TargetSettings("cpu")) as target:
        target.measure([Model(export_path, None, FrameSpec(64, 48), 8, Preprocessing(version))])
    assert sizes == ({(8, 6)} if version == 2 else set())


def test_device_without_opencv_reports_that_frames_cannot_be_measured(sshd, export_path):
    with open_target(TargetSettings(sshd.create_target("numpy", "onnxruntime"))) as target:
        assert "network alone" in target.frame_warning
        assert target.measure([Model(export_path)])[0].energy_mj > 0


def test_end_to_end_without_opencv_names_the_missing_package(sshd, export_path, image_paths):
    with (
        open_target(TargetSettings(sshd.create_target("numpy", "onnxruntime"))) as target,
        pytest.raises(InputError, match="pip install opencv-python-headless"),
    ):
        target.measure_end_to_end([export_path], image_paths)

"""What every runtime must do, with its real library."""

import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest
import torch
from ai_edge_litert.interpreter import Interpreter
from msgspec.structs import replace
from PIL import Image

from lpsearch.blocks import ATTENTION, BACKBONES, HEADS, NECKS, InputError
from lpsearch.blocks.config import Architecture
from lpsearch.pipelines import TargetSettings, export_model, predict
from lpsearch.pipelines.energy import open_target
from lpsearch.pipelines.export.formats import EXPORT_FORMATS
from lpsearch.pipelines.export.onnx_model import (
    open_cpu_session,
    open_model_file,
    resolve_model_file,
)
from lpsearch.pipelines.models.precision import Precision
from lpsearch.pipelines.profiling.measurement import GraphSpec
from lpsearch.pipelines.profiling.profiler import build_artifact, convert_artifact
from lpsearch.pipelines.runtimes.registry import RUNTIMES, Runtime, import_runtime
from lpsearch.search import Settings, find_model, measure_models
from lpsearch.search.config.search_space import WIDE

from ...support.cli_process import invoke_cli, invoke_json
from ...support.videos import write_video

pytestmark = pytest.mark.slow

OTHER_RUNTIMES = [runtime for runtime in Runtime if runtime != Runtime.ONNX_RUNTIME]
SMALL = Architecture(
    "plain", width=0.25, sppf=False, neck="light", neck_width=16, head="free", image_size=80
)
ARCHITECTURES = [
    replace(SMALL, backbone="csp", sppf=True, attention="se", neck="c3", head="anchor"),
    replace(SMALL, backbone="shuffle", attention="cbam", neck="dw", image_size=160),
    replace(SMALL, backbone="shuffle-one-stem", finest_stride=4),
    replace(SMALL, backbone="deep", finest_stride=16),
    replace(SMALL, backbone="mobilenetv3_small_100"),
    replace(SMALL, backbone="mobilenetv4_conv_small", depth=0.5),
    replace(SMALL, backbone="resnet18", depth=0.5),
    SMALL,
]
# Imports of everything that the export must not need fail.
ISOLATED_RUN = """
import runpy, sys
sys.modules.update(dict.fromkeys(sys.argv.pop(1).split()))
runpy.run_path(sys.argv.pop(1), run_name="__main__")
"""


def run_network(path, images):
    return open_cpu_session(path).run(["boxes", "scores"], {"images": images})


# Copied on import, because other tests add plugins to the registries.
BUILTIN_BLOCKS = {
    "backbone": [*BACKBONES, *WIDE.axes["backbone"]],
    "attention": [*ATTENTION],
    "neck": [*NECKS],
    "head": [*HEADS],
}


def test_architectures_cover_every_builtin_block():
    for key, names in BUILTIN_BLOCKS.items():
        assert {getattr(architecture, key) for architecture in ARCHITECTURES} == set(names)


@pytest.mark.parametrize("architecture", ARCHITECTURES, ids=lambda each: each.backbone)
def test_every_block_converts_for_every_runtime(architecture, tmp_path):
    """The input size gives odd feature maps, and two classes the anchor head's class scores."""
    source = build_artifact(GraphSpec(architecture, 2, (0.6, 1.0), is_resized=True), tmp_path)
    shape = 1, source.shape.height, source.shape.width, 3
    images = np.random.default_rng(1).integers(256, size=shape, dtype=np.uint8)
    boxes, scores = run_network(source.path, images)
    for runtime in OTHER_RUNTIMES:
        outputs = run_network(convert_artifact(source, Precision.FP32, runtime).path, images)
        np.testing.assert_allclose(outputs[0], boxes, rtol=0.01, atol=0.5, err_msg=runtime)
        np.testing.assert_allclose(outputs[1], scores, atol=0.002, err_msg=runtime)
        outputs = run_network(convert_artifact(source, Precision.INT8, runtime).path, images)
        assert np.median(abs(outputs[1] - scores)) < 0.2, runtime


@pytest.mark.parametrize("runtime", [Runtime.NCNN, Runtime.LITERT])
def test_block_without_a_conversion_is_rejected_before_training(
    runtime, tiny_data, tmp_path, monkeypatch
):
    class CumulativeSum(torch.nn.Module):
        def forward(self, x):
            return torch.where(x > 1, x, x.cumsum(1))

    monkeypatch.setitem(ATTENTION, "cumulative", lambda channels: CumulativeSum())
    flags = "--data", tiny_data, "--runtime", runtime, "--image-size", 64, "--out", tmp_path
    result = invoke_cli("train", "plain", "--set", "attention=cumulative", *flags, exit_code=2)
    assert RUNTIMES[runtime].title in result.stderr
    assert not list(tmp_path.glob("*.safetensors"))


@pytest.fixture(scope="module")
def model(trained_model, tmp_path_factory):
    return trained_model.copy(tmp_path_factory.mktemp("contract") / "model")


@pytest.fixture(scope="module", params=EXPORT_FORMATS)
def export(request, model, tmp_path_factory):
    directory = tmp_path_factory.mktemp(request.param) / "détecteur"
    return directory, invoke_json("export", model, "--format", request.param, "--out", directory)


def test_fp32_export_scores_as_its_trained_model(export, model, tiny_data):
    directory, output = export
    expected, actual = (
        invoke_json("eval", each, "--data", tiny_data) for each in (model, directory)
    )
    assert actual["map50_95"] == pytest.approx(expected["map50_95"], abs=0.005)
    assert actual["map50_95"] == pytest.approx(
        output["description"]["accuracy"]["map50_95"], abs=1e-3
    )
    assert actual["map50_95"] > 0.1


def test_model_card_states_the_runtime_and_the_costs(export):
    directory, output = export
    card, cost = (directory / "README.md").read_text(), output["cost"]
    assert f"pip install numpy {RUNTIMES[output['description']['runtime']].package} " in card
    assert f"| Network | {cost['latency_ms']:.3g} | {cost['energy_mj']:.3g} |" in card
    assert cost["energy_device"] in card
    assert ("estimated from CPU time" in card) == (cost["energy_source"] == "estimate")


def test_script_needs_only_its_runtime_and_reads_images_and_videos(export, tiny_data, tmp_path):
    directory, output = export
    images = sorted((tiny_data / "images" / "val").iterdir())[:3]
    Image.open(images[0]).convert("L").save(gray := tmp_path / "gray.png")
    sources = [*images, gray, write_video(tmp_path / "clip.avi", images)]
    packages = {
        spec.package.replace("-", "_")
        for name, spec in RUNTIMES.items()
        if name != output["description"]["runtime"]
    }
    blocked = " ".join([*packages, "lpsearch", "torch", "onnx", "PIL"])
    command = [sys.executable, "-c", ISOLATED_RUN, blocked, directory / "detect.py"]
    lines = subprocess.check_output([*command, *sources], text=True).splitlines()
    results, expected = [*map(json.loads, lines)], predict(directory, sources)
    assert [result.get("frame") for result in results] == [None] * 4 + [0, 1, 2]
    assert any(result["boxes"] for result in results[:3])
    for result, prediction in zip(results, expected, strict=True):
        boxes = [(box.label, pytest.approx(box.xyxy, abs=0.01)) for box in prediction.boxes]
        assert [(box["label"], box["xyxy"]) for box in result["boxes"]] == boxes
    process = subprocess.run([*command, "987"], capture_output=True, text=True)
    assert (process.returncode, process.stderr.splitlines()[-1]) == (
        1,
        "Error: Camera 987 has no readable frame",
    )


def test_export_never_mixes_the_files_of_two_runtimes(model, tmp_path):
    export_model(model, tmp_path / "ncnn", format="ncnn")
    with pytest.raises(InputError, match="an export for another runtime"):
        export_model(model, tmp_path / "ncnn", format="openvino")
    export_model(model, raw := tmp_path / "raw", format="onnx-raw")
    with pytest.raises(InputError, match="is a raw graph"):
        export_model(raw, tmp_path / "decoded", format="onnx")
    (raw / "model.tflite").write_text("another tool's conversion")
    assert open_model_file(resolve_model_file(raw))[1].runtime == Runtime.ONNX_RUNTIME


def test_raw_graph_has_a_float_planar_input_and_ends_at_convolutions(model, tmp_path):
    export_model(model, tmp_path, format="onnx-raw")
    graph = onnx.load(tmp_path / "model.onnx").graph
    [tensor] = (value.type.tensor_type for value in graph.input)
    assert (tensor.elem_type, [size.dim_value for size in tensor.shape.dim]) == (1, [1, 3, 96, 96])
    producers = {node.output[0]: node.op_type for node in graph.node}
    assert [producers[value.name] for value in graph.output] == ["Conv"] * 3
    with pytest.raises(InputError, match="without :int8"):
        export_model(find_model(f"{model}:int8"), tmp_path, format="onnx-raw")


@pytest.mark.parametrize("runtime", Runtime)
class TestEveryRuntime:
    def test_module_matches_the_registry(self, runtime):
        module = import_runtime(runtime)
        assert (module.MODEL_FILE, module.VERSION[0].isdigit()) == (
            RUNTIMES[runtime].model_file,
            True,
        )

    def test_int8_variant_has_its_own_score_and_a_verdict(
        self, runtime, model, tiny_data, tmp_path
    ):
        output = invoke_json("export", f"{model}:80px:int8:{runtime}", "--out", tmp_path)
        description, scored = (
            output["description"],
            invoke_json("eval", tmp_path, "--data", tiny_data),
        )
        fp32_score = description["fp32_accuracy"]["map50_95"]
        assert (description["runtime"], description["dtype"]) == (runtime, "int8")
        assert description["accuracy"]["map50_95"] == scored["map50_95"] != fp32_score
        assert scored["map50_95"] > 0.8 * fp32_score
        assert output["verdict"].startswith("INT8 ")
        assert output["verdict"] in (tmp_path / "README.md").read_text()

    def test_session_is_thread_safe(self, runtime, model):
        session = open_model_file(find_model(f"{model}:80px:{runtime}"))[0]
        batches = np.random.default_rng(0).integers(256, size=(32, 1, 80, 80, 3), dtype=np.uint8)

        def compute_scores(images):
            return session.run(["scores"], {"images": images})

        with ThreadPoolExecutor(4) as pool:
            np.testing.assert_array_equal(
                [*pool.map(compute_scores, batches)], [*map(compute_scores, batches)]
            )

    def test_measurement_over_ssh_needs_only_that_runtime(self, runtime, model, sshd, monkeypatch):
        monkeypatch.setenv("LPSEARCH_METER", "estimate")
        package = RUNTIMES[runtime].package.replace("-", "_")
        target = TargetSettings(sshd.create_target("numpy", "cv2", package), runtime="auto")
        [result] = measure_models([model], Settings(target=target))
        assert result.runtime == runtime
        assert 0 < result.energy_mj < result.frame_mj
        missing = next(other for other in Runtime if other != runtime)
        with (
            pytest.raises(InputError, match=f"pip install {RUNTIMES[missing].package}"),
            open_target(replace(target, runtime=missing)),
        ):
            pass


def test_litert_int8_file_has_no_float_tensor(model):
    interpreter = Interpreter(str(find_model(f"{model}:80px:int8:litert")))
    [image] = interpreter.get_input_details()
    assert (image["dtype"], image["quantization"]) == (np.uint8, (1, 0))
    assert {tensor["dtype"] for tensor in interpreter.get_tensor_details()} == {
        np.uint8,
        np.int8,
        np.int32,
    }


def test_openvino_sends_no_telemetry():
    program = (
        "import sys, lpsearch.pipelines.runtimes.openvino_runtime;"
        "print([k for k, v in sys.modules.items() if v and k.startswith('openvino_t')])"
    )
    assert subprocess.check_output([sys.executable, "-P", "-c", program], text=True) == "[]\n"


def test_tensorrt_builds_an_fp16_engine_that_is_cached_by_content(tmp_path, monkeypatch):
    module, options = import_runtime(Runtime.ONNX_RUNTIME), []

    def create_session(path, session_options, providers, **_):
        options.append(dict(providers)["TensorrtExecutionProvider"])
        raise RuntimeError("no GPU")

    monkeypatch.setattr(module.onnxruntime, "InferenceSession", create_session)
    for name, content in {"a": b"first", "b": b"first", "c": b"second"}.items():
        (tmp_path / name).write_bytes(content)
        with pytest.raises(RuntimeError, match="no GPU"):
            module.open_session(str(tmp_path / name), "tensorrt", 0, 1)
    assert all(each["trt_fp16_enable"] and each["trt_engine_cache_enable"] for each in options)
    first, same, other = (each["trt_engine_cache_path"] for each in options)
    assert first == same != other


@pytest.mark.parametrize(
    ("kernel", "advice"), [("5.15.148-tegra", "your JetPack"), ("6.8.0", "install onnxruntime-gpu")]
)
def test_missing_gpu_provider_names_the_wheel_for_the_platform(kernel, advice, monkeypatch):
    monkeypatch.setattr("platform.release", lambda: kernel)
    with pytest.raises(InputError, match=advice):
        import_runtime(Runtime.ONNX_RUNTIME).require_provider("cuda")

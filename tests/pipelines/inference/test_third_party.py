import numpy as np
import pytest
from PIL import Image

from lpsearch.blocks import InputError
from lpsearch.cli.model_options import LAYOUT_NAMES
from lpsearch.pipelines import DataChoice, ModelOptions, load_split, predict, score_model
from lpsearch.pipelines.inference import coco_classes
from lpsearch.pipelines.inference.detectors import open_detector
from lpsearch.pipelines.profiling.onnx_complexity import inspect_onnx_complexity
from lpsearch.pipelines.runtimes.third_party import LAYOUTS

from ...support.cli_process import invoke_cli, invoke_json
from ...support.third_party_models import HEIGHT, WIDTH, convert_to_input_pixels, write_model

NAMES = "car", "bus", "bike"
SOURCE_SIZE, BOX, OTHER_BOX = (320, 320), (40, 80, 160, 240), (200, 20, 300, 100)
ULTRALYTICS = {"author": "Ultralytics", "task": "detect", "names": dict(enumerate(NAMES))}


def write_detector(directory, layout, objects=((BOX, 0.9, 1),), **arguments):
    detections = [(convert_to_input_pixels(layout, b, SOURCE_SIZE), s, n) for b, s, n in objects]
    return write_model(directory / "deployed.onnx", layout, detections, **arguments)


@pytest.fixture
def image(tmp_path):
    (tmp_path / "images").mkdir()
    Image.new("RGB", SOURCE_SIZE, (255, 51, 0)).save(path := tmp_path / "images" / "a.png")
    return path


def test_layout_flag_lists_every_layout():
    assert tuple(LAYOUTS) == LAYOUT_NAMES


@pytest.mark.parametrize("layout", LAYOUTS)
def test_boxes_are_decoded_to_source_pixels(layout, image, tmp_path):
    model = write_detector(tmp_path, layout, [(OTHER_BOX, 0.6, 2), (BOX, 0.9, 1), (BOX, 0.1, 0)])
    is_ambiguous = layout in ("end-to-end", "ultralytics-detr")
    options = ModelOptions(class_names=NAMES, layout=layout if is_ambiguous else None)
    [prediction] = predict(model, image, options=options)
    assert [(box.label, box.score, box.xyxy) for box in prediction.boxes] == [
        ("bus", pytest.approx(0.9), pytest.approx(BOX, abs=0.01)),
        ("bike", pytest.approx(0.6), pytest.approx(OTHER_BOX, abs=0.01)),
    ]


@pytest.mark.parametrize(
    ("layout", "pixel", "left_edge", "right_edge"),
    [
        ("yolov5", (1, 0.2, 0), [114 / 255] * 3, [114 / 255] * 3),
        ("yolov8", (1, 0.2, 0), [114 / 255] * 3, [114 / 255] * 3),
        ("yolox", (0, 51, 255), None, [114] * 3),
        ("d-fine", (1, 0.2, 0), None, None),
        ("rf-detr", (0.515 / 0.229, -0.256 / 0.224, -0.406 / 0.225), None, None),
    ],
)
def test_input_follows_the_exporter(layout, pixel, left_edge, right_edge, image, tmp_path):
    detector = open_detector(write_detector(tmp_path, layout), ModelOptions(class_names=NAMES))
    inputs, *_ = detector.prepare_inputs(np.asarray(Image.open(image)))
    row = inputs["images"][0, :, HEIGHT // 2].T
    expected = [left_edge or pixel, pixel, right_edge or pixel]
    np.testing.assert_allclose(row[[0, WIDTH // 2, -1]], expected, atol=1e-4)
    assert inputs.get("orig_target_sizes", np.array([[WIDTH, HEIGHT]])).tolist() == [
        [WIDTH, HEIGHT]
    ]


@pytest.mark.parametrize(
    ("layout", "count"), [("yolov5", 1), ("yolov8", 1), ("yolox", 1), ("d-fine", 2)]
)
def test_only_raw_layouts_get_nms(layout, count, image, tmp_path):
    model = write_detector(tmp_path, layout, [(BOX, 0.9, 1), (np.add(BOX, 2), 0.8, 1)])
    assert len(predict(model, image, options=ModelOptions(class_names=NAMES))[0].boxes) == count


@pytest.mark.parametrize(
    ("layout", "metadata"),
    [
        ("yolov8", ULTRALYTICS),
        ("end-to-end", ULTRALYTICS | {"end2end": True}),
        ("ultralytics-detr", ULTRALYTICS | {"description": "Ultralytics rtdetr-l model"}),
        ("yolov5", {"stride": 32, "names": list(NAMES)}),
    ],
)
def test_metadata_needs_no_flags(layout, metadata, image, tmp_path):
    [prediction] = invoke_json(
        "predict", write_detector(tmp_path, layout, metadata=metadata), image
    )
    assert [(b["label"], b["xyxy"]) for b in prediction["boxes"]] == [
        ("bus", pytest.approx(BOX, abs=0.01))
    ]


def test_one_class_yolov5_is_not_taken_for_end_to_end(image, tmp_path):
    model = write_detector(tmp_path, "yolov5", [(BOX, 0.9, 0)], class_count=1)
    [box] = predict(model, image, options=ModelOptions(class_names=("car",)))[0].boxes
    assert box.xyxy == pytest.approx(BOX, abs=0.01)


@pytest.mark.parametrize(
    ("layout", "arguments", "options", "message"),
    [
        ("end-to-end", {}, {}, "--layout end-to-end or --layout ultralytics-detr"),
        ("yolox", {}, {}, "for its 3 classes.*--class-names"),
        ("yolov8", {}, {"class_names": "coco"}, "3 classes, but 80 names"),
        ("yolov8", {}, {"layout": "rf-detr"}, "do not fit --layout rf-detr"),
        ("yolov8", {"size": ("height", "width")}, {}, "--input-size"),
        ("yolov8", {}, {"input_size": 640}, "fixed input of 192x128"),
        ("yolov8", {"metadata": {"task": "segment"}}, {}, "task 'segment'"),
        ("yolov8", {"metadata": {"names": "__import__('os').abort()"}}, {}, "--class-names"),
        ("yolov8", {"metadata": ULTRALYTICS}, {"class_map": {"bikes": "x"}}, "Did you mean 'bike'"),
        ("d-fine", {}, {"class_names": ("car",)}, "class 1, but only 1 names"),
    ],
)
def test_error_names_the_flag(layout, arguments, options, message, image, tmp_path):
    with pytest.raises(InputError, match=message):
        predict(
            write_detector(tmp_path, layout, **arguments), image, options=ModelOptions(**options)
        )


def test_dynamic_input_takes_its_size_from_the_metadata(image, tmp_path):
    metadata = ULTRALYTICS | {"imgsz": [HEIGHT, WIDTH]}
    model = write_detector(tmp_path, "yolov8", metadata=metadata, size=("height", "width"))
    assert predict(model, image)[0].boxes[0].xyxy == pytest.approx(BOX, abs=0.01)
    _, gflops, _ = inspect_onnx_complexity(model, WIDTH, HEIGHT)
    assert gflops == pytest.approx(2e-9 * 16 * 27 * WIDTH * HEIGHT)


def test_class_names_may_be_a_file_from_windows(image, tmp_path):
    (names := tmp_path / "obj.names").write_bytes("\ufeffcar\r\nbüs\r\nbike\r\n\r\n".encode())
    [prediction] = invoke_json(
        "predict", write_detector(tmp_path, "yolox"), image, "--class-names", names
    )
    assert prediction["boxes"][0]["label"] == "büs"


@pytest.mark.parametrize(
    ("layout", "names"), [("yolov8", coco_classes.NAMES), ("rf-detr", coco_classes.NAMES_BY_ID)]
)
def test_coco_model_is_scored_on_the_shared_classes(layout, names, image, tmp_path):
    assert (len(coco_classes.NAMES), coco_classes.NAMES_BY_ID.index("toothbrush")) == (80, 90)
    objects = [
        (BOX, 0.9, names.index("bus")),
        (OTHER_BOX, 0.9, names.index("motorcycle")),
        (BOX, 0.95, names.index("dog")),
    ]
    model = write_detector(tmp_path, layout, objects, class_count=len(names))
    (tmp_path / "labels").mkdir()
    (tmp_path / "labels" / "a.txt").write_text(
        "0 0.3125 0.5 0.375 0.5\n1 0.78125 0.1875 0.3125 0.25\n"
    )
    (tmp_path / "data.yaml").write_text("names: [Bus, motorbike]\nval: images\n")

    assessment = score_model(
        model, *load_split(DataChoice(str(tmp_path))), options=ModelOptions(class_names="coco")
    )
    assert [(entry.name, entry.ap50_95) for entry in assessment.classes] == [
        ("Bus", 1),
        ("motorbike", None),
    ]
    assert (assessment.accuracy.map50_95, assessment.accuracy.precision) == (pytest.approx(1), 1)
    assert "no class named motorbike" in assessment.notes[0]

    flags = "--data", tmp_path, "--class-names", "coco"
    output = invoke_json("eval", model, *flags, "--class-map", "motorcycle=motorbike")
    assert [entry["recall"] for entry in output["classes"]] == [1, 1]
    assert (
        "--class-map"
        in invoke_cli("eval", model, *flags, "--classes", "motorbike", exit_code=2).stderr
    )

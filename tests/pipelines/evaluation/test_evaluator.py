import io
import json

import msgspec
import numpy as np
import pytest
from click.testing import CliRunner
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from lpsearch.blocks.errors import InputError
from lpsearch.cli.main import main
from lpsearch.pipelines import (
    Assessment,
    SampleImage,
    assess,
    load_dataset,
    load_sample_images,
    resolve_onnx_path,
    score_model,
)
from lpsearch.pipelines.data.image_cache import cache_images
from lpsearch.pipelines.evaluation.average_precision import compute_map
from lpsearch.pipelines.evaluation.evaluator import (
    MAX_SAMPLE_BOXES,
    assess_detections,
    detect_split,
)
from lpsearch.pipelines.evaluation.metrics import compute_accuracy, match_split
from lpsearch.pipelines.evaluation.results import (
    CURVE_RECALLS,
    EmptyImageErrors,
    GroundTruthBox,
    PredictedBox,
)
from lpsearch.pipelines.inference.model_loader import open_model

from ...support.detections import evaluate_with_pycocotools, make_detections

CLASSES = "red", "green", "blue"
SMALL, MEDIUM, LARGE = (2, 2, 32, 32), (40, 2, 90, 52), (2, 60, 102, 160)
SEEDS = st.integers(0, 10_000)


def make_random_case(rng, flags=()):
    """Return random scenes and noisy detections. There are only four scores, so many tie."""
    scenes, detections = [], []
    for index in range(5):
        objects = [(int(rng.integers(3)), box) for box in (SMALL, MEDIUM, LARGE)]
        rows = [
            (label, box + rng.normal(0, 3, 4), rng.integers(1, 5) / 4)
            for label, box in objects * int(rng.integers(4))
        ]
        if index:
            flag_choices = [(), (), *((flag,) for flag in flags)]
            objects = [(*o, *flag_choices[rng.integers(len(flag_choices))]) for o in objects]
            objects = objects[: rng.integers(4)]
        scenes.append((110, 170, objects))
        detections.append(make_detections(*rows))
    return scenes, detections


@given(SEEDS)
def test_resample_map_equals_map_of_repeated_images(painted_split, seed):
    rng = np.random.default_rng(seed)
    scenes, detections = make_random_case(rng, ["difficult", "crowd"])
    indices = np.sort(rng.integers(5, size=5))
    classes = match_split(painted_split(scenes), detections).classes.values()
    mean_aps = compute_map(classes, np.bincount(indices, minlength=5))
    resampled = painted_split([scenes[i] for i in indices])
    if (resampled.difficult | resampled.crowd).all():
        assert mean_aps is None
    else:
        expected = compute_accuracy(resampled, [detections[i] for i in indices])
        assert mean_aps == pytest.approx((expected.map50, expected.map50_95), abs=1e-12)


@pytest.mark.parametrize("seed", range(5))
def test_class_and_size_metrics_match_pycocotools(painted_split, seed):
    scenes, detections = make_random_case(np.random.default_rng(seed))
    reference = evaluate_with_pycocotools(scenes, detections, len(CLASSES))
    result = assess_detections(painted_split(scenes), detections, CLASSES)
    assert [size.ap50_95 for size in result.sizes] == pytest.approx(reference.stats[3:6], abs=1e-4)
    for label, class_accuracy in enumerate(result.classes):
        assert class_accuracy.boxes == len(reference.cocoGt.getAnnIds(catIds=[label]))
        if class_accuracy.boxes:
            curves = reference.eval["precision"][:, :, label, 0, -1]
            assert class_accuracy.ap50_95 == pytest.approx(curves.mean(), abs=1e-4)
            assert class_accuracy.precisions == pytest.approx(curves[0, ::5], abs=1e-4)


def test_interval_is_deterministic_and_narrows_with_more_images(painted_split):
    def compute_interval(pair_count):
        split = painted_split([(64, 64, [(0, SMALL)])] * 2 * pair_count)
        detections = [make_detections((0, SMALL, 0.9)), make_detections()] * pair_count
        return assess_detections(split, detections, CLASSES).map50_95_interval

    # The binomial interval for 100 images is 0.5 +- 1.96 * 0.05.
    assert compute_interval(50) == pytest.approx((0.4, 0.6), abs=0.02)
    assert compute_interval(5) == compute_interval(5) == pytest.approx((0.2, 0.8), abs=0.02)


def test_interval_contains_map_with_many_rare_classes(painted_split):
    rng = np.random.default_rng(0)
    split = painted_split([(40, 40, [(0, SMALL)])] * 160)
    split.labels = np.arange(160) % 20
    detections = [
        make_detections((label, SMALL, rng.random()), *((label, MEDIUM, s) for s in rng.random(8)))
        for label in split.labels
    ]
    result = assess_detections(split, detections, [str(label) for label in range(20)])
    low, high = result.map50_95_interval
    assert low < result.accuracy.map50_95 < high


def test_ap_is_none_without_ground_truth_and_false_alarms_are_counted(painted_split):
    split = painted_split([(64, 64, [(0, SMALL)]), *[(64, 64, [])] * 3])
    alarms = make_detections(*[(1, SMALL, 0.5)] * 60)
    detections = [
        make_detections((0, SMALL, 0.9), (0, SMALL, 0.1)),
        alarms,
        make_detections((2, SMALL, 0.1)),
        make_detections(),
    ]
    result = assess_detections(split, detections, CLASSES, min_score=0.5)
    for breakdown in result.classes, result.sizes:
        assert [(each.boxes, each.ap50_95) for each in breakdown] == [(1, 1), (0, None), (0, None)]
    assert result.map50_95_interval == (1, 1)
    assert result.precisions == (1,) * len(CURVE_RECALLS)
    assert result.false_alarms == EmptyImageErrors(empty_images=3, images_with_alarms=1, alarms=60)
    assert [len(sample.boxes) for sample in result.samples] == [1, MAX_SAMPLE_BOXES, 0, 0]
    assert result.samples[0].boxes == (PredictedBox(0, 0.9, SMALL),)


def test_assessment_accepts_zero_detections(painted_split):
    result = assess_detections(
        painted_split([(64, 64, [(0, SMALL)])]), [make_detections()], CLASSES
    )
    assert (result.map50_interval, result.sizes[0].ap50_95) == ((0, 0), 0)


def test_sample_images_are_thumbnails_with_boxes_in_source_pixels(painted_set):
    dataset = painted_set([(640, 480, [(1, LARGE, "crowd")])] * 12)
    encoded = msgspec.json.encode(load_sample_images(dataset, "val"))
    sample_images = msgspec.json.decode(encoded, type=list[SampleImage])
    assert [sample.index for sample in sample_images] == [1, 3, 5, 7, 9, 11]
    first = sample_images[0]
    assert (first.name, first.width, first.height) == ("1.png", 640, 480)
    assert first.boxes == (GroundTruthBox(1, LARGE, ignored=True),)
    image = Image.open(io.BytesIO(first.jpeg))
    assert image.size == (320, 240)
    assert image.getpixel((25, 55)) == pytest.approx((0, 255, 0), abs=8)


def test_default_runtime_reproduces_pytorch_accuracy(trained_model, tiny_data):
    dataset = load_dataset(tiny_data)
    actual, expected = (score_model(trained_model, dataset, "val", d) for d in (None, "cpu"))
    assert msgspec.structs.astuple(actual.accuracy) == pytest.approx(
        msgspec.structs.astuple(expected.accuracy), abs=1e-3
    )
    assert actual.confusion == expected.confusion


@pytest.mark.parametrize("runtime", ["torch", "onnx"])
def test_assess_tunes_score_threshold_only_on_validation_split(trained_model, tiny_data, runtime):
    model = trained_model if runtime == "torch" else resolve_onnx_path(trained_model)
    dataset = load_dataset(tiny_data)
    network, metadata, *_ = open_model(model, "cpu")
    data = cache_images(dataset, [image_size := metadata.shape.image_size])
    for split, min_score in ("val", None), ("train", metadata.accuracy.min_score):
        result = assess(model, data, split, "cpu")
        cached_split = data.open_split(split, image_size)
        detections = detect_split(network, metadata.shape, cached_split)
        assert result.accuracy == compute_accuracy(cached_split, detections, min_score)
    assert msgspec.json.decode(msgspec.json.encode(result), type=Assessment) == result
    expected_indices = [image.index for image in load_sample_images(dataset, split)]
    assert [sample.index for sample in result.samples] == expected_indices
    with pytest.raises(InputError, match="matches classes by name"):
        assess(model, msgspec.structs.replace(data, classes=CLASSES), "val", "cpu")


def test_eval_prints_interval_and_per_class_ap(trained_model, tiny_data):
    command = ["eval", str(trained_model), "--data", str(tiny_data), "--device", "cpu"]
    output = json.loads(CliRunner().invoke(main, [*command, "--json"]).stdout)
    low, high = output.pop("map50_95_interval")
    assert list(output) == [
        "map50",
        "map50_95",
        "precision",
        "recall",
        "min_score",
        "image_count",
        "excluded_image_count",
        "classes",
        "confusion",
        "errors",
    ]
    assert low < output["map50_95"] < high
    text = CliRunner().invoke(main, command).stdout
    assert "95% interval" in text and f"{low:.3f}-{high:.3f}" in text
    assert all(f"\n{name} " in text for name in load_dataset(tiny_data).classes)

import csv
import json
import shutil

import numpy as np
import pytest
import torch
from PIL import Image

from lpsearch.blocks import InputError
from lpsearch.pipelines import ModelOptions, label_images, load_dataset, predict

from ...support.cli_process import invoke_cli, invoke_json
from ...support.videos import write_video


@pytest.fixture
def images(tiny_data):
    return sorted((tiny_data / "images" / "val").iterdir())[:8]


@pytest.mark.parametrize("format", ["yolo", "coco"])
def test_written_dataset_has_the_predicted_boxes(format, trained_model, images, tmp_path):
    output = invoke_json(
        "label", trained_model, *images, "--out", tmp_path / "out", "--format", format
    )
    dataset = load_dataset(tmp_path / "out", for_training=False)
    samples = {sample.image.name: sample for sample in dataset.splits["train"]}
    assert (dataset.format, dataset.problems, len(samples), output["image_count"]) == (
        format,
        (),
        8,
        8,
    )
    for image, prediction in zip(images, predict(trained_model, images), strict=True):
        sample = samples[image.name]
        assert [dataset.classes[label] for label in sample.labels] == [
            box.label for box in prediction.boxes
        ]
        np.testing.assert_allclose(
            sample.boxes.ravel(), np.ravel([box.xyxy for box in prediction.boxes]), atol=0.02
        )
    assert sum(output["box_counts"].values()) == sum(len(s.labels) for s in samples.values()) > 8


def test_review_list_ranks_uncertain_images_first_and_keeps_names_as_text(
    trained_model, images, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    for name, image in zip(["=cmd.png", "a b/x.png", "a_b/x.png"], images, strict=False):
        (tmp_path / "=in" / name).parent.mkdir(parents=True, exist_ok=True)
        Image.open(image).save(tmp_path / "=in" / name)
    Image.new("RGB", (96, 96), "gray").save(tmp_path / "=in" / "blank.png")
    (tmp_path / "=in" / "broken.jpg").write_bytes(b"no image")
    result = invoke_cli("label", trained_model, "=in", "--out", "out")
    assert "model-labelled" in result.stdout
    assert "Skipped =in/broken.jpg" in result.stderr
    rows = list(csv.DictReader((tmp_path / "out" / "review.csv").read_text().splitlines()))
    assert {row["image"] for row in rows} == {"_cmd.png", "a_b_x.png", "a_b_x-2.png", "blank.png"}
    priorities = [float(row["priority"]) for row in rows]
    assert priorities == sorted(priorities, reverse=True)
    assert (
        priorities[0]
        > 0
        == next(float(row["priority"]) for row in rows if row["image"] == "blank.png")
    )
    assert all(row["source"].startswith("'=in") for row in rows)


def test_video_gives_one_frame_a_second(trained_model, images, tmp_path):
    video = write_video(tmp_path / "clip.avi", images, fps=3)
    label_images(trained_model, video, tmp_path / "out", format="coco")
    document = json.loads((tmp_path / "out/annotations/instances_train.json").read_text())
    assert [image["file_name"] for image in document["images"]] == [
        f"clip_frame{i:06}.jpg" for i in (0, 3, 6)
    ]
    assert "Model-labelled" in document["info"]["description"]


def test_existing_labels_are_never_overwritten(trained_model, images, tmp_path):
    label_images(trained_model, images, tmp_path)
    with pytest.raises(InputError, match="not empty"):
        label_images(trained_model, images, tmp_path)


def test_failed_run_leaves_nothing(trained_model, tmp_path):
    (tmp_path / "a.jpg").write_bytes(b"no image")
    with pytest.raises(InputError, match=r"a\.jpg"):
        label_images(trained_model, tmp_path / "a.jpg", tmp_path / "out")
    assert [path.name for path in tmp_path.iterdir()] == ["a.jpg"]


@pytest.mark.slow
def test_hugging_face_detector_labels_with_mapped_classes(images, tmp_path):
    import transformers

    backbone = transformers.ResNetConfig(
        embedding_size=8, hidden_sizes=[8] * 4, depths=[1] * 4, out_features=["stage4"]
    )
    sizes = {
        "d_model": 32,
        "encoder_layers": 1,
        "decoder_layers": 1,
        "encoder_ffn_dim": 32,
        "decoder_ffn_dim": 32,
    }
    names = {0: "N/A", 1: "motorcycle", 2: "dog"}
    config = transformers.DetrConfig(
        backbone_config=backbone, num_queries=4, id2label=names, **sizes
    )
    model = transformers.DetrForObjectDetection(config)
    with torch.no_grad():  # every query is a centered motorcycle, of half the image's size
        for layer, bias in (
            (model.class_labels_classifier, [0, 9, 0, 0]),
            (model.bbox_predictor.layers[-1], [0] * 4),
        ):
            layer.weight.zero_()
            layer.bias.copy_(torch.tensor(bias))
    model.save_pretrained(tmp_path / "detr")
    transformers.DetrImageProcessor().save_pretrained(tmp_path / "detr")

    name, flags = (
        f"hf:{tmp_path / 'detr'}",
        ("--class-map", "motorcycle=motorbike", "--input-size", 64),
    )
    output = invoke_json("label", name, images[0], "--out", tmp_path / "out", *flags)
    assert output["box_counts"] == {"motorbike": 4, "dog": 0}
    assert (
        next((tmp_path / "out/train/labels").iterdir())
        .read_text()
        .startswith("0 0.500000 0.500000 0.500000 0.500000")
    )
    with pytest.raises(InputError, match="Unknown class 'motorbike'"):
        label_images(
            name,
            images,
            tmp_path / "other",
            classes=["motorbike"],
            options=ModelOptions(input_size=64),
        )


@pytest.mark.parametrize("format", ["yolo", "coco"])
def test_output_reads_back_as_model_labeled_and_is_not_labeled_again(
    trained_model, images, tmp_path, format
):
    (source := tmp_path / "source").mkdir()
    for image, name in zip(images, ["classes.jpg", "b.jpg"], strict=False):
        shutil.copy(image, source / name)
    sources = [source, shutil.copy(images[2], tmp_path / "no-suffix")]
    for name in "first", "second":
        assert label_images(trained_model, sources, source / name, format=format).image_count == 3
    dataset = load_dataset(source / "second", for_training=False)
    assert len(dataset.splits["train"]) == 3
    assert "agreement with that model" in dataset.notes[0]
    assert label_images(trained_model, str(source / "first"), tmp_path / "third").image_count == 3

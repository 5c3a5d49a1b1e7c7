"""High-bit-depth, transparent and uncommon images decode alike in training and `detect.py`."""

from pathlib import Path

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import asdict
from PIL import ExifTags, Image

from lpsearch.blocks.errors import InputError
from lpsearch.pipelines import load_dataset, read_image
from lpsearch.pipelines.data.config import DEFAULT_PREPROCESSING, FORMAT_1_PREPROCESSING
from lpsearch.pipelines.data.image_cache import cache_images
from lpsearch.pipelines.runtimes.decoding import convert_to_rgb8, decode_image_bytes

from ...support.dataset_writers import (
    get_expected_boxes,
    get_loaded_boxes,
    make_image,
    make_labeled_images,
    write_file,
    write_yolo,
)

HEIC_FILE = Path(__file__).parents[2] / "fixtures" / "photo-0.heic"
ENCODINGS = {
    "thermal": (".png", lambda pixels: (7700 + 2.0 * pixels[..., 0]).astype(np.uint16)),
    "8 bits in 16": (".png", lambda pixels: pixels[..., 0].astype(np.uint16)),
    "12-bit color": (".png", lambda pixels: 16 * pixels.astype(np.uint16)),
    "12-bit color tiff": (".tif", lambda pixels: 16 * pixels.astype(np.uint16)),
    "signed": (".tif", lambda pixels: 4 * pixels[..., 0].astype(np.int16) - 600),
    "float": (".tif", lambda pixels: (pixels[..., 0] / 10 - 5).astype(np.float32)),
    "float color": (".tif", lambda pixels: (pixels / 255).astype(np.float32)),
}


def read_as_exported(path, preprocessing=DEFAULT_PREPROCESSING):
    return convert_to_rgb8(decode_image_bytes(path.read_bytes()), **asdict(preprocessing))


def write_high_bit_depth_dataset(root, encoding):
    suffix, encode = ENCODINGS[encoding]
    examples = make_labeled_images()
    for example in examples:
        example.name = example.stem + suffix
    write_yolo(root, examples)
    for example in examples:
        pixels = np.atleast_3d(encode(np.asarray(example.image)))[..., ::-1]
        options = [cv2.IMWRITE_TIFF_COMPRESSION, 1] if suffix == ".tif" else []
        cv2.imwrite(root / "images" / example.split / example.name, pixels, options)
    return examples


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_high_bit_depth_images_are_scaled_by_the_training_range(encoding, tmp_path):
    examples = write_high_bit_depth_dataset(tmp_path, encoding)
    dataset = load_dataset(tmp_path)
    assert get_loaded_boxes(dataset) == get_expected_boxes(examples)
    cached = cache_images(dataset, [64]).open_split("val", 64).get_image(0)
    assert np.abs(cached[..., 0] - np.asarray(examples[8].image, int)[..., 0]).max() <= 2
    exported = read_as_exported(dataset.splits["val"][0].image, dataset.preprocessing)
    assert np.array_equal(exported, cached)


def test_dead_pixels_and_blank_borders_do_not_widen_the_range(tmp_path):
    write_high_bit_depth_dataset(tmp_path, "thermal")
    for file in tmp_path.rglob("*.png"):
        pixels = cv2.imread(file, cv2.IMREAD_UNCHANGED)
        pixels[:4], pixels[20, 20], pixels[30, 30] = 0, 60_000, 12
        cv2.imwrite(file, pixels)
    assert load_dataset(tmp_path).preprocessing.integer_range == pytest.approx((7700, 8210), abs=4)


def test_format_1_keeps_the_top_byte_and_drops_alpha(tmp_path):
    uint16_file = write_file(tmp_path / "a.png", Image.fromarray(np.full((4, 4), 7700, np.uint16)))
    alpha_file = write_file(
        tmp_path / "b.png", Image.fromarray(np.array([[[9, 9, 9, 0], [9, 9, 9, 255]]], np.uint8))
    )
    for path, expected in (uint16_file, 30), (alpha_file, 9):
        assert (read_image(path, preprocessing=FORMAT_1_PREPROCESSING) == expected).all()
        assert (read_as_exported(path, FORMAT_1_PREPROCESSING) == expected).all()


@given(level=st.integers(0, 255), mode=st.sampled_from(["RGBA", "LA", "P"]))
def test_content_on_a_transparent_background_stays_visible(level, mode, tmp_path_factory):
    pixels = np.full((16, 16, 4), level, np.uint8)
    pixels[..., 3] = 0
    pixels[4:8, 4:8, 3] = 255
    source = Image.fromarray(pixels)
    source = source.quantize() if mode == "P" else source.convert(mode)
    path = write_file(tmp_path_factory.mktemp("alpha") / "a.png", source)
    image = read_image(path)
    assert abs(int(image[5, 5, 0]) - int(image[0, 0, 0])) >= 48
    assert np.array_equal(read_as_exported(path), image)


@pytest.mark.parametrize("mode", ["RGB", "RGBA", "I;16"])
@pytest.mark.parametrize("suffix", [".png", ".tif"])
@pytest.mark.parametrize("orientation", [1, 3, 6, 7])
def test_exported_decoding_applies_the_same_orientation(mode, suffix, orientation, tmp_path):
    image = (
        make_image(0).convert("L").convert(mode) if mode == "I;16" else make_image(0).convert(mode)
    )
    if mode == "RGBA":
        image.paste((0, 0, 0, 0), (0, 0, 9, 9))
    (exif := Image.Exif())[ExifTags.Base.Orientation] = orientation
    image.save(path := tmp_path / f"a{suffix}", exif=exif)
    assert read_image(path).shape[:2] == ((64, 48) if orientation > 4 else (48, 64))
    assert np.array_equal(read_as_exported(path), read_image(path))


@pytest.mark.parametrize("progressive", [False, True])
@pytest.mark.parametrize("missing_bytes", [1, 2, 10, 40])
def test_slightly_truncated_jpeg_is_decoded(missing_bytes, progressive, tmp_path):
    make_image(0, (320, 240)).save(path := tmp_path / "a.jpg", progressive=progressive)
    expected = read_image(path)
    write_file(path, path.read_bytes()[:-missing_bytes])
    for image in read_image(path), read_as_exported(path):
        assert np.abs(image - expected.astype(int)).mean() < 1


def test_jpeg_truncated_by_a_tenth_is_rejected(tmp_path):
    content = write_file(tmp_path / "a.jpg", make_image(0, (320, 240))).read_bytes()
    with pytest.raises(InputError, match="truncated"):
        read_image(write_file(tmp_path / "a.jpg", content[: len(content) * 9 // 10]))


@pytest.mark.parametrize("suffix", [".heic", ".jp2", ".mpo"])
def test_heic_jp2_and_mpo_images_are_decoded(suffix, tmp_path):
    examples = make_labeled_images()
    (write_yolo(tmp_path, examples) / "images/train/000.jpg").unlink()
    examples[0].name = f"000{suffix}"
    path = tmp_path / "images/train" / examples[0].name
    if suffix == ".heic":
        write_file(path, HEIC_FILE.read_bytes())
    else:
        make_image(0).save(
            path, **{"save_all": True, "append_images": [make_image(1)]} if suffix == ".mpo" else {}
        )
    assert get_loaded_boxes(load_dataset(tmp_path)) == get_expected_boxes(examples)
    assert np.abs(read_image(path) - np.asarray(make_image(0), int)).mean() < 10

"""Decoding and resizing: geometry, aliasing, and equality between the cache and detect.py."""

import io
import json
import tempfile
from pathlib import Path
from types import SimpleNamespace

import cv2
import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from msgspec.structs import asdict
from PIL import ExifTags, Image

from lpsearch.blocks import InputError
from lpsearch.pipelines import Dataset, Sample, read_image
from lpsearch.pipelines.data.config import Preprocessing
from lpsearch.pipelines.data.image_cache import cache_images
from lpsearch.pipelines.data.images import read_resized_images
from lpsearch.pipelines.data.input_shape import InputShape
from lpsearch.pipelines.evaluation.evaluator import letterbox_batch
from lpsearch.pipelines.runtimes import decoding, detector, resizing
from lpsearch.pipelines.utils.serialization import FORMAT_VERSION, compute_digest

SHAPE = InputShape(48, 32, 48)
SIDES, ORIENTATIONS = st.integers(1, 700), st.integers(1, 8)


class RecordingSession:
    """Keeps its last input, and returns one box that covers all of it."""

    def __init__(self, version):
        metadata = {"classes": ["a"], "shape": asdict(SHAPE), "min_score": 0.5}
        metadata["preprocessing"] = {"version": version}
        self.custom_metadata_map = {key: json.dumps(value) for key, value in metadata.items()}

    def get_modelmeta(self):
        return SimpleNamespace(custom_metadata_map=self.custom_metadata_map)

    def run(self, output_names, inputs):
        self.batch = inputs["images"]
        return np.float32([[[0, 0, SHAPE.width, SHAPE.height]]]), np.ones((1, 1, 1), np.float32)


def create_noise(width, height):
    return np.random.default_rng(0).integers(256, size=(height, width, 3), dtype=np.uint8)


def encode_image(pixels, orientation=1, mode="RGB", image_format="JPEG", **options):
    (exif := Image.Exif())[ExifTags.Base.Orientation] = orientation
    image = Image.fromarray(pixels).convert(mode)
    image.save(stream := io.BytesIO(), image_format, exif=exif, **options)
    return stream.getvalue()


def create_dataset(directory, content, version=2):
    (path := Path(directory, "image.jpg")).write_bytes(content)
    height, width, _ = read_image(path).shape
    flags = np.zeros(0, bool)
    labels = np.zeros((0, 4), np.float32), np.zeros(0, np.int64), flags, flags
    splits = {"val": [Sample(path, width, height, *labels)]}
    fingerprint = compute_digest(str(path))
    return Dataset("data", "yolo", ("a",), splits, (), (), fingerprint, Preprocessing(version))


@given(
    SIDES,
    SIDES,
    ORIENTATIONS,
    st.sampled_from(
        [{}, {"subsampling": 0}, {"subsampling": 1}, {"progressive": True}, {"mode": "L"}]
    )
    | st.just({"image_format": "PNG"}),
    st.sets(st.integers(8, 400), max_size=3),
)
@example(645, 483, 6, {}, {320})
@example(700, 3, 3, {}, set())
@example(401, 403, 7, {"subsampling": 1}, {16})
def test_scoring_input_equals_that_of_the_exported_detector(
    width, height, orientation, options, other_sizes
):
    content = encode_image(create_noise(width, height), orientation, **options)
    with tempfile.TemporaryDirectory() as directory:
        dataset = create_dataset(directory, content)
        data = cache_images(dataset, {SHAPE.image_size, *other_sizes}, ["val"])
        [sample], session = dataset.splits["val"], RecordingSession(version=2)
        [box] = detector.OnnxDetector(session).detect_file(sample.image)
    batch, _ = letterbox_batch([data.open_split("val", SHAPE.image_size).get_image(0)], SHAPE)
    assert np.array_equal(batch, session.batch)
    assert box.xyxy == pytest.approx([0, 0, sample.width, sample.height])


@given(st.integers(200, 700), st.integers(200, 700), ORIENTATIONS, st.integers(24, 96))
@example(393, 385, 3, 48)
@example(393, 385, 6, 48)
@example(393, 385, 8, 48)
def test_reduced_decode_preserves_positions(width, height, orientation, image_size):
    pixels = np.zeros((height, width, 3), np.uint8)
    pixels[height * 5 // 8 : height * 7 // 8, width * 5 // 8 : width * 7 // 8] = 255
    content = encode_image(pixels, orientation, quality=100)
    expected = decoding.decode_image_bytes(content)
    resized, size = decoding.decode_resized_jpeg(content, image_size)

    def compute_centroid(image):
        moments = cv2.moments(image[..., 0].astype(np.float32))
        return (np.divide((moments["m10"], moments["m01"]), moments["m00"]) + 0.5) / image.shape[
            1::-1
        ]

    assert size == expected.shape[1::-1]
    error = (compute_centroid(resized) - compute_centroid(expected)) * resized.shape[1::-1]
    assert np.abs(error).max() < 0.1


@given(st.integers(65, 1000))
@example(80)
@example(81)
@example(122)
@example(244)
def test_one_pixel_line_keeps_its_intensity_at_any_position(width):
    positions = np.arange(width // 2, width // 2 + 24)
    for position in positions:
        image = np.zeros((8, width, 3), np.uint8)
        image[:, position] = 255
        intensity = resizing.resize_by_halving(image, (64, 1))[0, :, 0].sum() / 255
        assert intensity * width / 64 == pytest.approx(1, abs=0.2)


def test_version_1_keeps_its_decoding_resizing_and_cache_key(tmp_path):
    dataset = create_dataset(tmp_path, encode_image(create_noise(960, 640)), version=1)
    path, session = dataset.splits["val"][0].image, RecordingSession(version=1)
    detector.OnnxDetector(session).detect_file(path)
    expected = cv2.resize(read_image(path), (48, 32), interpolation=cv2.INTER_AREA)
    assert np.array_equal(session.batch[0], expected)

    data = cache_images(dataset, [48, 96], ["val"])
    expected = cv2.resize(read_image(path, 4 * 96), (48, 32), interpolation=cv2.INTER_AREA)
    assert np.array_equal(data.open_split("val", 48).get_image(0), expected)
    key = compute_digest([dataset.fingerprint, dataset.preprocessing, FORMAT_VERSION])
    assert Path(data.directory).name == key


def test_image_resized_after_loading_is_not_cached(tmp_path):
    dataset = create_dataset(tmp_path, encode_image(create_noise(64, 48)))
    dataset.splits["val"][0].image.write_bytes(encode_image(create_noise(64, 32)))
    with pytest.raises(InputError, match="64x32 pixels, but was 64x48"):
        cache_images(dataset, [32], ["val"])


@pytest.mark.parametrize(("mode", "missing_bytes"), [("CMYK", 0), ("RGB", 10)])
def test_cmyk_and_truncated_jpegs_are_reduced_alike(tmp_path, mode, missing_bytes):
    content = encode_image(create_noise(400, 300), mode=mode)[: -missing_bytes or None]
    (path := tmp_path / "a.jpg").write_bytes(content)
    [expected], _ = read_resized_images(path, [48], Preprocessing())
    assert np.abs(decoding.decode_resized_jpeg(content, 48)[0] - expected.astype(int)).max() <= 2


@given(st.integers(0, 650), st.binary(max_size=4), st.booleans())
def test_corrupt_jpeg_header_raises_no_exception(offset, replacement, is_truncated):
    content = encode_image(create_noise(64, 48), orientation=6)
    suffix = b"" if is_truncated else content[offset + len(replacement) :]
    header = decoding.read_jpeg_header(content[:offset] + replacement + suffix)
    assert header is None or 1 <= header[1] <= 8


def test_jpeg_header_skips_fill_bytes_and_embedded_thumbnails():
    content, thumbnail = encode_image(create_noise(64, 48), 8), encode_image(create_noise(8, 8))
    segment = b"\xff\xff\xe2" + (len(thumbnail) + 2).to_bytes(2) + thumbnail
    assert decoding.read_jpeg_header(content[:2] + segment + content[2:]) == ((48, 64), 8)

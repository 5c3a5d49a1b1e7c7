import cv2
import numpy as np
import pytest
from PIL import ExifTags, Image

from lpsearch.blocks import InputError
from lpsearch.pipelines import load_onnx_network, predict, read_image, resolve_onnx_path
from lpsearch.pipelines.export.onnx_model import open_model_file
from lpsearch.pipelines.runtimes.detector import OnnxDetector
from lpsearch.pipelines.utils.output_directory import find_generated_files


@pytest.fixture
def scene(tiny_data):
    """A landscape image."""
    return Image.open(tiny_data / "images" / "val" / "0000.png").crop((0, 0, 128, 96))


def save_image(image, path, **options):
    path.parent.mkdir(exist_ok=True, parents=True)
    image.save(path, **options)
    return path


def test_min_score_defaults_to_model_threshold(trained_model, tiny_data):
    threshold = load_onnx_network(resolve_onnx_path(trained_model))[1].accuracy.min_score
    default_scores, low_threshold_scores = (
        [box.score for p in predict(trained_model, tiny_data, min_score=value) for box in p.boxes]
        for value in (None, threshold / 2)
    )
    assert default_scores == [score for score in low_threshold_scores if score >= threshold]
    assert 0 < len(default_scores) < len(low_threshold_scores)


@pytest.mark.parametrize("name", ["large.png", "large.jpg"])
def test_boxes_are_in_source_pixels(trained_model, scene, tmp_path, name):
    large = save_image(
        scene.resize((1280, 960), Image.Resampling.NEAREST), tmp_path / name, quality=98
    )
    small, large = predict(
        trained_model, [save_image(scene, tmp_path / "a.png"), large], min_score=0.05
    )
    expected = pytest.approx(10 * np.array(small.boxes[0].xyxy), abs=10)
    assert any(np.array(box.xyxy) == expected for box in large.boxes)


def test_boxes_are_invariant_to_file_encoding(trained_model, scene, tmp_path):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    save_image(scene, tmp_path / "clean.png")
    save_image(scene.transpose(Image.Transpose.ROTATE_90), tmp_path / "rotated.png", exif=exif)
    save_image(scene.convert("RGBA"), tmp_path / "alpha é 猫.PNG")
    save_image(scene, tmp_path / "scan.tiff")
    pixels_16_bit = np.asarray(scene)[..., ::-1].astype(np.uint16) * 257
    cv2.imencode(".png", pixels_16_bit)[1].tofile(tmp_path / "16-bit.png")
    clean, *others = predict(trained_model, tmp_path, tmp_path / "annotated", min_score=0.05)
    assert clean.boxes
    assert [other.boxes for other in others] == [clean.boxes] * 4
    assert read_image(tmp_path / "annotated" / "rotated.png").shape == (96, 128, 3)

    detector = OnnxDetector(open_model_file(resolve_onnx_path(trained_model))[0], 0.05)
    for other in others:
        assert detector.detect_file(other.image) == detector.detect(np.asarray(scene))


def test_jpeg_boxes_equal_those_of_the_exported_detector(trained_model, scene, tmp_path):
    file = save_image(scene.resize((1283, 961)), tmp_path / "large.jpg")
    detector = OnnxDetector(open_model_file(resolve_onnx_path(trained_model))[0], 0.05)
    assert (expected := detector.detect_file(file))
    for output_directory in None, tmp_path / "annotated":
        [prediction] = predict(trained_model, file, output_directory, min_score=0.05)
        assert [(box.label, box.score, box.xyxy) for box in prediction.boxes] == expected
    assert read_image(tmp_path / "annotated" / "large.jpg").shape == (961, 1283, 3)


def test_annotated_copies_have_unique_names(trained_model, scene, tmp_path):
    files = [save_image(scene, tmp_path / name) for name in ("a/x.png", "b/x.png", "b/x.bmp")]
    predict(trained_model, files, output_directory := tmp_path / "out", min_score=0.05)
    names = sorted(file.name for file in output_directory.glob("x*"))
    assert names == ["x-2.png", "x.bmp.jpg", "x.png"]
    assert 0 < (read_image(output_directory / "x.png") != np.asarray(scene)).mean() < 1


def test_output_directory_inside_source_is_not_searched(trained_model, scene, tmp_path):
    save_image(scene, tmp_path / "day" / "x.png")
    for _ in range(2):
        assert len(predict(trained_model, tmp_path, tmp_path / "out")) == 1
    assert (tmp_path / "out" / "day" / "x.png").exists()


def test_existing_images_are_not_overwritten(trained_model, scene, tmp_path):
    source, other = (save_image(scene, tmp_path / directory / "x.png") for directory in ("a", "b"))
    before = source.read_bytes()
    for output_directory in source.parent, other.parent:
        with pytest.raises(InputError, match="overwrit"):
            predict(trained_model, source, output_directory, min_score=0.05)
    assert source.read_bytes() == other.read_bytes() == before


@pytest.mark.parametrize("name", ["broken.jpg", "broken.mp4"])
def test_unreadable_file_is_skipped_unless_it_is_the_only_one(trained_model, scene, tmp_path, name):
    (tmp_path / name).write_bytes(b"nothing")
    with pytest.raises(InputError, match=name):
        predict(trained_model, tmp_path, tmp_path / "out")
    save_image(scene, tmp_path / "good.png")
    with pytest.warns(UserWarning, match=name):
        assert len(predict(trained_model, tmp_path, tmp_path / "out")) == 1


def test_video_yields_frames_in_order_and_an_annotated_copy(trained_model, scene, tmp_path):
    frames = [np.roll(scene, 4 * step, axis=1) for step in range(20)]
    video = tmp_path / "clip.avi"
    writer = cv2.VideoWriter(str(video), cv2.VideoWriter.fourcc(*"FFV1"), 12, scene.size)
    for index, frame in enumerate(frames):
        writer.write(frame[..., ::-1])
        save_image(Image.fromarray(frame), tmp_path / "stills" / f"{index:02}.png")
    writer.release()
    progress = []
    predictions = predict(
        trained_model, video, tmp_path / "out", 0.05, lambda *args: progress.append(args)
    )
    stills = predict(trained_model, tmp_path / "stills", min_score=0.05)
    assert [(p.frame, p.boxes) for p in predictions] == list(enumerate(p.boxes for p in stills))
    assert progress == [(done, 20) for done in range(1, 21)]
    copy = cv2.VideoCapture(str(tmp_path / "out" / "clip.avi.mp4"))
    assert (copy.get(cv2.CAP_PROP_FRAME_COUNT), copy.get(cv2.CAP_PROP_FPS)) == (20, 12)
    assert find_generated_files((tmp_path / "out").iterdir()) == {tmp_path / "out" / "clip.avi.mp4"}

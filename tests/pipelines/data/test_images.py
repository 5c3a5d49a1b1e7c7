import struct

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageOps

from lpsearch.blocks.errors import InputError
from lpsearch.pipelines import draw_boxes, find_images, read_image

from ...support.dataset_writers import make_image, write_file

COLOR, GRAY = make_image(0), make_image(0).convert("L")


@pytest.mark.parametrize(
    ("name", "saved", "expected"),
    [
        ("gray.png", GRAY, GRAY),
        ("gray-alpha.png", GRAY.convert("LA"), GRAY),
        ("deep.png", Image.fromarray(np.asarray(GRAY, np.uint16) * 257), GRAY),
        ("deep.tif", Image.fromarray(np.asarray(GRAY, np.uint16) * 257), GRAY),
        ("alpha.png", COLOR.convert("RGBA"), COLOR),
        ("palette.png", COLOR.quantize(), COLOR.quantize()),
        ("print.jpg", COLOR.convert("CMYK"), COLOR),
    ],
)
def test_every_pixel_mode_decodes_to_rgb(name, saved, expected, tmp_path):
    pixels = read_image(write_file(tmp_path / name, saved))
    assert (pixels.dtype, pixels.flags.c_contiguous) == (np.uint8, True)
    tolerance = 4 if name.endswith("jpg") else 0
    assert np.abs(pixels - np.asarray(expected.convert("RGB"), int)).mean() <= tolerance


@pytest.mark.parametrize("suffix", [".jpg", ".png", ".tif", ".webp"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_orientation_is_applied(suffix, orientation, tmp_path):
    (exif := Image.Exif())[ExifTags.Base.Orientation] = orientation
    COLOR.save(file := tmp_path / f"a{suffix}", exif=exif)
    with file.open("rb") as stream:
        assert np.array_equal(read_image(file), ImageOps.exif_transpose(Image.open(stream)))
    assert read_image(file).shape == ((64, 48, 3) if orientation >= 5 else (48, 64, 3))


def test_reduced_jpeg_decode_is_at_least_longer_side(tmp_path):
    file = write_file(tmp_path / "a.jpg", make_image(0, (800, 400)))
    widths = [read_image(file, side).shape[1] for side in (100, 101, 500, 900)]
    assert widths == [100, 200, 800, 800]


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("side", [16_000, 60_000])
def test_oversized_image_is_rejected_before_decoding(side, tmp_path):
    content = write_file(tmp_path / "a.bmp", COLOR).read_bytes()
    file = write_file(
        tmp_path / "a.bmp", content[:18] + struct.pack("<ii", side, side) + content[26:]
    )
    with pytest.raises(InputError, match="more than 250,000,000 pixels"):
        read_image(file)


def test_find_images_omits_hidden_and_system_files(tmp_path):
    for name in ("b.JPG", "a/c.png", "._b.JPG", "__MACOSX/d.jpg", "e.txt"):
        write_file(tmp_path / name, b"")
    assert find_images(tmp_path) == [tmp_path / "a/c.png", tmp_path / "b.JPG"]


def test_boxes_are_drawn_on_a_copy():
    black = np.zeros((100, 100, 3), np.uint8)
    drawn = draw_boxes(black, [[20, 40, 80, 90]], [3], ["café 0.9"])
    assert drawn[60, 20].any() and drawn[32, 22].any()
    assert not drawn[60, 50].any() and not black.any()
    assert not draw_boxes(black, np.zeros((0, 4)), [], []).any()

"""`lpsearch data`."""

import json
import subprocess
import sys

import numpy as np
import pytest
from click.testing import CliRunner
from PIL import Image

from lpsearch.cli.main import main

from ..support.dataset_writers import make_labeled_images, replace_text, write_file, write_yolo


@pytest.fixture
def data_directory(tmp_path):
    return write_yolo(tmp_path / "roads", make_labeled_images())


def run_data(*arguments):
    return CliRunner().invoke(main, ["data", *map(str, arguments)])


def test_json_has_counts_box_sizes_and_problems(data_directory):
    file = write_file(data_directory / "labels/val/009.txt", "1 0.5 0.5 0.375 0.5\noops")
    description = json.loads(run_data(data_directory, "--json").stdout)
    assert (description["format"], description["classes"]) == ("yolo", ["bus", "car"])
    assert description["splits"] == {
        "train": {"images": 8, "boxes": 16},
        "val": {"images": 3, "boxes": 5},
    }
    assert description["boxes_per_class"]["bus"] == {"train": 8, "val": 2}
    assert description["box_sizes"]["car"]["p50"] == 0.375
    assert description["problems"] == [
        {"file": str(file), "line": 2, "message": "'oops' is not a number"}
    ]


def test_class_name_is_printed_verbatim_and_sheet_shows_boxes(data_directory, tmp_path):
    replace_text(data_directory / "data.yaml", "bus,", "'[red]bus',")
    write_file(data_directory / "images/train/000.jpg", b"")
    result = run_data(data_directory, "--classes", "[red]bus", "--sheet", tmp_path / "sheet.png")
    assert "[red]bus" in result.stdout and " car " not in result.stdout
    assert "000.jpg: is not an image" in result.stdout
    sheet = np.asarray(Image.open(tmp_path / "sheet.png"))
    left_edge = sheet[20 + 50 : 20 + 140, 2 + 39 + 1]  # of the first image's box
    assert (left_edge == left_edge[0]).all() and left_edge[0].max() == 255 > left_edge[0].min()


def test_sheet_overwrites_only_an_earlier_sheet(data_directory, tmp_path):
    image_path = data_directory / "images/train/000.jpg"
    content = image_path.read_bytes()
    result = run_data(data_directory, "--sheet", image_path)
    assert (result.exit_code, image_path.read_bytes()) == (2, content)
    assert "another --sheet" in result.stderr
    assert [
        run_data(data_directory, "--sheet", tmp_path / "sheet.jpg").exit_code for _ in range(2)
    ] == [0, 0]


def test_sheet_with_unsupported_suffix_is_an_error(data_directory, tmp_path):
    assert (
        "unsupported suffix" in run_data(data_directory, "--sheet", tmp_path / "sheet.txt").stderr
    )


def test_dataset_with_only_a_test_split_is_described(tmp_path):
    result = run_data(write_yolo(tmp_path, make_labeled_images(0, 0, 2)), "--json")
    assert list(json.loads(result.stdout)["splits"]) == ["test"]
    assert "only a test split" in result.stderr


def test_bad_input_exits_with_2(tmp_path):
    result = run_data(tmp_path)
    assert (result.exit_code, result.stdout) == (2, "")
    assert "No labels found" in result.stderr


def test_data_command_does_not_import_torch(data_directory):
    code = (
        "import sys; from lpsearch.cli.main import main; main(standalone_mode=False); "
        "sys.exit('torch' in sys.modules)"
    )
    subprocess.run(
        [sys.executable, "-c", code, "data", data_directory], check=True, capture_output=True
    )

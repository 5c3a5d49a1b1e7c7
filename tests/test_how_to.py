"""The third how-to needs an MLflow server, so it is in search/tracking/test_team_server.py."""

import re

import pytest

from lpsearch.pipelines.data.synthetic import get_synthetic_dataset

from .support.how_to import run_how_to

pytestmark = pytest.mark.slow


def test_how_to_exports_a_model_within_an_energy_limit(tmp_path, tiny_data):
    substitutions = {
        "ssh://pi@pi5.local": "cpu",
        "--time 1h": "--trials 1 --epochs 6 --image-size 64 --from-scratch --device cpu",
        "ship/12:int8": lambda output: re.search(r"lpsearch export (\S+)", output)[1],
    }
    (tiny_data / "images/val").copy(tmp_path / "frames")
    output = run_how_to("Ship a detector", tmp_path, tiny_data, substitutions)
    assert "Days" in output
    assert "image,frame," in output
    assert "Most accurate within 20 mJ: ship/0" in output
    assert (tmp_path / "studies/ship/report.html").exists()
    assert (tmp_path / "detector/model.onnx").exists()


def test_how_to_improves_a_detector_with_new_frames(tmp_path, tiny_data, trained_model):
    (tiny_data / "images/train").copy(tmp_path / "frames")
    substitutions = {
        "ship/12": str(trained_model),
        "reviewed/": "to-review",
        "--out v2": f"--out v2 --epochs 1 --teacher {trained_model}",
    }
    output = run_how_to("Improve a deployed detector", tmp_path, tiny_data, substitutions)
    assert "mAP50-95" in output
    assert (tmp_path / "to-review/review.csv").exists()
    assert (tmp_path / "detector-v2/model.onnx").exists()


def test_how_to_ablates_a_plugin_block(tmp_path):
    substitutions = {"--seeds 5 --time 1h": "--seeds 2 --epochs 1 --image-size 64 --set width=0.25"}
    run_how_to("Ablate a block", tmp_path, get_synthetic_dataset(train=32, val=8), substitutions)
    table = (tmp_path / "studies/gate/table2.tex").read_text()
    assert re.search(r"ours &.*\\pm", table)
    assert "ours" in (tmp_path / "studies/gate/differences.tex").read_text()

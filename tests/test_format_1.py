"""What the release with format version 1 stored still opens, resumes, evaluates and exports.

fixtures/generate_format_1.py lists the archive's content. These tests use only the command line,
so that they hold through any change to the code behind it.
"""

import json
import shutil
from contextlib import chdir
from pathlib import Path

import pytest
from click.testing import CliRunner

from lpsearch.cli.main import main
from lpsearch.pipelines.energy.device.machine import get_machine_name

ARCHIVE = Path(__file__).parent / "fixtures" / "format-1.zip"
RECORDED_CPU = "AMD EPYC"
STUDY, ABLATION = "study-shapes-wide", "ablate-shapes-b95577"
MODELS = [f"{STUDY}/0", f"{STUDY}/0:int8", f"{ABLATION}/1", "trained", "exported"]
# Resuming measures costs again, and may change the front. These results must stay as stored.
TRAINING_KEYS = "config", "seed", "status", "error", "epochs", "map50", "map50_95", "train_seconds"


@pytest.fixture
def expected(tmp_path, monkeypatch):
    """Changes into a copy of the archive, and returns its expected.json."""
    shutil.unpack_archive(ARCHIVE, tmp_path)
    # A study resumes only on the processor that it was measured on, so the copy names this one.
    for file in tmp_path.rglob("*.json"):
        file.write_bytes(
            file.read_bytes().replace(
                *(json.dumps(s).encode() for s in (RECORDED_CPU, get_machine_name()))
            )
        )
    monkeypatch.setenv("LPSEARCH_METER", "estimate")
    with chdir(tmp_path):
        yield json.loads(Path("expected.json").read_bytes())


def run_json_command(arguments):
    result = CliRunner().invoke(main, f"{arguments} --json", catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)


def index_by_model(results):
    return {result["model"]: result for result in results}


def assert_contains(actual, expected, keys=None):
    """Later releases may add keys, in `config` too."""
    for key in keys or expected:
        if isinstance(expected[key], dict):
            assert_contains(actual[key], expected[key])
        else:
            assert actual[key] == pytest.approx(expected[key]), key


def get_tolerance(model):
    """Processors differ in their last bits, and more in their INT8 kernels."""
    return 0.025 if model.endswith(":int8") else 0.002


def assert_same_accuracy(model, expected_accuracy, tolerance):
    accuracy = run_json_command(f"eval {model} --data shapes --split val --device cpu")
    for key in "map50", "map50_95", "min_score", "map50_95_interval":
        assert accuracy[key] == pytest.approx(expected_accuracy[key], abs=tolerance), key


@pytest.mark.parametrize("name", [STUDY, ABLATION])
def test_front_shows_every_stored_figure(expected, name):
    results = index_by_model(run_json_command(f"front {name} --all"))
    expected_results = index_by_model(expected["outputs"]["front"][name])
    assert results.keys() == expected_results.keys()
    for model, expected_result in expected_results.items():
        assert_contains(results[model], expected_result)


@pytest.mark.parametrize("model", MODELS)
def test_eval_reproduces_accuracy_on_the_automatic_split(expected, model):
    assert_same_accuracy(model, expected["outputs"]["eval"][model], get_tolerance(model))


@pytest.mark.parametrize("model", MODELS)
def test_predict_reproduces_detections(expected, model):
    [prediction] = run_json_command(f"predict {model} {expected['sample_image']} --min-score 0.8")
    [expected_prediction] = expected["outputs"]["predict"][model]
    tolerance = get_tolerance(model)
    for box, expected_box in zip(prediction["boxes"], expected_prediction["boxes"], strict=True):
        assert box["label"] == expected_box["label"]
        assert box["score"] == pytest.approx(expected_box["score"], abs=tolerance)
        assert box["xyxy"] == pytest.approx(expected_box["xyxy"], abs=40 * tolerance)


@pytest.mark.parametrize("model", MODELS)
def test_export_keeps_accuracy(expected, model):
    run_json_command(f"export {model} --data shapes --out new-export")
    assert_same_accuracy("new-export", expected["outputs"]["eval"][model], get_tolerance(model))


def test_train_keeps_the_finished_model(expected):
    weights = Path("trained/model.safetensors").read_bytes()
    result = run_json_command(expected["commands"]["train"])
    assert_contains(result, expected["outputs"]["train"], TRAINING_KEYS)
    assert Path("trained/model.safetensors").read_bytes() == weights


@pytest.mark.slow
def test_study_resumes_its_paused_trial_from_the_checkpoint(expected):
    paused_score_file = Path("studies", STUDY, "scores/00001-epoch9-fp32.json")
    history = json.loads(paused_score_file.read_bytes())["training"]["history"]
    run_json_command(f"{expected['commands']['study']} --trials 2")

    results = index_by_model(run_json_command(f"front {STUDY} --all"))
    expected_results = index_by_model(expected["outputs"]["resumed"])
    assert_contains(results[f"{STUDY}/0"], expected_results[f"{STUDY}/0"], TRAINING_KEYS)
    resumed, expected_resumed = results[f"{STUDY}/1"], expected_results[f"{STUDY}/1"]
    assert_contains(resumed, expected_resumed, ["config", "status", "epochs"])
    # Training diverges between processors, as it does between seeds.
    assert resumed["map50_95"] == pytest.approx(expected_resumed["map50_95"], abs=0.06)
    # A repeated epoch would have a new duration.
    description = json.loads(Path("studies", STUDY, "models/00001/model.json").read_bytes())
    durations = [epoch["train_seconds"] for epoch in description["history"]]
    assert durations[:9] == [epoch["train_seconds"] for epoch in history]
    assert Path("studies", STUDY, "report.html").exists()


@pytest.mark.slow
def test_ablation_resumes_under_its_default_name_and_adds_a_seed(expected):
    results = index_by_model(run_json_command(f"{expected['commands']['ablate']} --seeds 2"))
    for model, expected_result in index_by_model(expected["outputs"]["ablate"]).items():
        assert_contains(results.pop(model), expected_result, TRAINING_KEYS)
    assert {(r["row"], r["seed"], r["status"]) for r in results.values()} == {
        ("plain", 1, "finished"),
        ("anchor-wiou", 1, "finished"),
        ("diverging", 1, "failed"),
    }

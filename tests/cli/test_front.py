"""Frame costs, limits and recommendations, from stored records."""

import io
import json
import math

import pytest
from click.testing import CliRunner
from rich.console import Console

from lpsearch import search
from lpsearch.cli import output
from lpsearch.cli.main import main
from lpsearch.cli.progress import ConsoleObserver
from lpsearch.pipelines import DataChoice
from lpsearch.pipelines.data.frame_spec import FrameSpec
from lpsearch.search import Limits, Result
from lpsearch.search.analysis.baselines import get_baseline_candidates
from lpsearch.search.analysis.recommendation import diagnose_low_accuracy
from lpsearch.search.analysis.results import load_results
from lpsearch.search.reporting.front_chart import build_front_charts
from lpsearch.search.storage.schema import MeasurementKey, MeasurementRecord
from lpsearch.search.storage.study_metadata import record_study_metadata

from ..support.study_factory import TARGET, StudyFactory

FRAME = FrameSpec(1280, 720)


@pytest.fixture
def factory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return StudyFactory(tmp_path)


def add_trials(factory, *rows):
    """Add a finished trial for each (network mJ, frame mJ, mAP50-95) in `rows`."""
    factory.storage.frame = FRAME
    for network_mj, frame_mj, score in rows:
        factory.add_measurement(factory.add_scored_trial(network_mj, score), frame_mj, frame=FRAME)


def run_front(arguments="", exit_code=0):
    result = CliRunner().invoke(main, f"front {arguments}", catch_exceptions=False)
    assert result.exit_code == exit_code, result.output
    return result


def test_limits_apply_to_the_frame_cost(factory):
    add_trials(factory, (1, 4, 0.2), (3, 15, 0.4))
    factory.add_scored_trial(2, 0.5)  # no frame measurement
    for flag in "--max-energy 5", "--max-latency 1.5":
        [member] = json.loads(run_front(f"{flag} --json").stdout)
        assert (member["energy_mj"], member["frame_mj"], member["frame_size"]) == (1, 4, "1280x720")
    assert "4 mJ and 1.14 ms per 1280x720 frame" in run_front("--max-energy 5").stderr


def test_knee_uses_the_frame_cost_and_the_pareto_flag_uses_the_network(factory):
    add_trials(factory, (1, 5, 0.1), (2, 30, 0.35), (3, 6, 0.34), (16, 40, 0.4))
    best, knee = search.recommend().picks
    assert (best.result.trial, knee.result.trial, knee.result.pareto) == (3, 2, False)
    assert "15% of the energy of made-up/3" in knee.reasons[1]
    assert "0.340" in run_front().stdout


def test_report_draws_a_limit_only_on_the_axis_that_it_applies_to(factory):
    add_trials(factory, (1, 4, 0.2))
    charts = build_front_charts(
        search.front(), factory.storage.plan, TARGET, Limits(energy_mj=5), "mAP"
    )
    assert [name for name, chart in charts.items() if "Limit: " in str(chart)] == ["Frame energy"]
    html = search.write_report().read_text(encoding="utf-8")
    assert "per 1280x720 frame" in html and "<th>ms per frame</th>" in html


def test_frame_size_selects_stored_measurements(factory):
    add_trials(factory, (1, 4, 0.2))
    assert "measure made-up --frame-size 64x48" in run_front("--frame-size 64x48", 2).stderr
    assert "WIDTHxHEIGHT" in run_front("--frame-size 64", 2).stderr
    factory.add_measurement(0, 1.5, frame=FrameSpec(64, 48))
    assert json.loads(run_front("--frame-size 64x48 --json").stdout)[0]["frame_mj"] == 1.5


def test_missing_frame_costs_and_disturbed_measurements_are_reported(factory):
    factory.add_measurement(factory.add_scored_trial(1, 0.2), 1, disturbed=True)
    stderr = run_front("--max-energy 5").stderr
    assert "limits cover the network alone" in stderr and "Other load disturbed" in stderr


def test_power_at_fps_uses_the_frame_cost_for_baselines_too(factory):
    add_trials(factory, (1, 35, 0.2))  # 10 ms per frame
    study = factory.storage
    graph = study.plan.get_graph_spec(get_baseline_candidates(study.plan)["yolov5s"])
    for record in study.read_measurements():
        study.add_measurement(
            MeasurementRecord(MeasurementKey(graph, frame=record.key.frame), record.measurement)
        )
    assert run_front("--fps 2").stdout.count(f"{0.7 + 2 * 0.8 * 0.035:.3f}") == 2
    assert "too slow" not in run_front("--fps 99").stdout
    assert run_front("--fps 101").stdout.count("too slow") == 2


def test_each_limit_persists_until_changed_or_cleared(factory):
    stored = Limits(energy_mj=5, latency_ms=2, params=1000)
    assert stored.apply_overrides(Limits()) == stored
    assert stored.apply_overrides(Limits(energy_mj=7, params=math.inf)) == Limits(7, 2)
    add_trials(factory, (1, 40, 0.2))
    factory.storage.limits = stored
    assert "Export it" not in run_front().stderr
    assert "Most accurate: made-up/0" in run_front("--max-energy none").stderr


def test_model_that_did_not_learn_is_never_recommended(factory):
    add_trials(factory, (1, 2, 0.0), (2, 3, 0.009))
    stderr = run_front().stderr
    assert "Export it" not in stderr and "detects almost nothing" in stderr
    assert "lpsearch export" not in search.write_report().read_text(encoding="utf-8")
    add_trials(factory, (30, 300, 0.011))
    assert [pick.result.trial for pick in search.recommend().picks] == [2]
    stderr = run_front("--max-energy 5").stderr
    assert "Export it" not in stderr and "exclude every model that learned" in stderr


@pytest.mark.parametrize(
    ("epochs", "expected"), [(2, "--epochs 38"), (100, "lpsearch data images")]
)
def test_diagnosis_depends_on_the_training_length(epochs, expected):
    result = Result(model="m", map50_95=0.0, epochs=epochs, config={"image_size": 64})
    assert expected in diagnose_low_accuracy(result, 200, ["images"])


def test_study_diagnosis_uses_the_size_of_the_training_split(factory, tiny_data):
    record_study_metadata(factory.storage, DataChoice(str(tiny_data)).load(), "1 worker")
    factory.add_scored_trial(1, 0.0)
    assert "with 192 training images, use --epochs 40" in run_front().stderr


def test_dense_front_has_one_row_per_model_and_describes_each_trial_once(factory):
    factory.add_dense_front()
    front = search.front()
    for result in front:
        size = result.deployment.input_size
        factory.add_assessment(result.trial, result.map50_95, "val", result.dtype, input_size=size)
    models, trials = run_front().stdout.split("\n\n")
    rows = [line.split() for line in models.splitlines()[2 : 2 + len(front)]]
    assert len(front) > 40
    assert [(f"made-up/{row[0]}", int(row[1]), row[2]) for row in rows] == [
        (result.model, result.input_size, result.dtype) for result in front
    ]
    assert max(len(result.tied_with) for result in search.front()) > 5
    assert {len(row) for row in rows} == {9, 10}  # without a tie, and with one name
    assert "prefix made-up/" in models and "backbone" not in models
    assert [line.split()[:5] for line in trials.splitlines()[4:6]] == [
        ["3", "backbone", "of", "1", "4+2"],
        ["4", "continues", "2", "4+8", "100,000"],
    ]
    assert trials.count("320 px") == 4
    assert len(json.loads(run_front("--json").stdout)) == len(front)
    assert len(run_front("--csv --all").stdout.splitlines()) == 1 + 150


@pytest.mark.parametrize("arguments", ["front", "front --all --fps 10", "measure made-up"])
def test_dense_front_fits_100_columns(factory, monkeypatch, arguments):
    factory.add_dense_front()
    factory.storage.frame = FRAME
    for result in search.front():
        keys = {"dtype": result.dtype, "input_size": result.deployment.input_size}
        factory.add_measurement(result.trial, result.energy_mj + 1, frame=FRAME, **keys)
        for split in "val", "test":
            factory.add_assessment(result.trial, result.map50_95, split, **keys)
    file = io.StringIO()
    console = Console(file=file, width=100, height=24, force_terminal=True, color_system=None)
    monkeypatch.setattr(output, "stdout", console)
    monkeypatch.setattr(search, "measure_study", lambda *_, **__: load_results(factory.storage))
    monkeypatch.setattr(search, "find_promising_trials", lambda *_, **__: [])
    assert CliRunner().invoke(main, arguments, catch_exceptions=False).exit_code == 0
    assert max(map(len, file.getvalue().splitlines())) <= 100
    assert "\n0:96px:int8 " in file.getvalue()
    assert ("\n0:96px " in file.getvalue()) == ("--all" in arguments)


def test_precision_that_the_plan_excludes_is_not_called_over_limit(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    factory = StudyFactory(tmp_path, precision="int8")
    factory.add_size_curve(factory.add_trial(), 4.0, 0.4, [64])
    stdout = run_front("--all").stdout
    assert stdout.count("not int8") == 2 and "over limit" not in stdout


def test_ablation_front_names_the_row_on_each_line(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    factory = StudyFactory(tmp_path, kind="ablation")
    factory.add_scored_trial(1.0, 0.4, factory.add_trial(row="base"))
    header, _, row, _ = map(str.split, run_front().stdout.splitlines())
    assert (header[0], header[-1], row[0], row[-1]) == ("Trial", "Configuration", "0", "base")


def test_progress_line_names_the_parent(factory, capsys):
    factory.add_scored_trial(1.0, 0.4, factory.add_continuation(factory.add_scored_trial(1.0, 0.3)))
    ConsoleObserver(live=None).trial_ended(load_results(factory.storage)[1])
    assert capsys.readouterr().err.startswith("Trial 1 from trial 0 (")


@pytest.mark.slow
def test_train_explains_a_zero_score_and_does_not_suggest_export(factory, tiny_data):
    flags = "--epochs 1 --image-size 64 --device cpu --set width=0.125 --frame-size 320x200"
    arguments = ["train", "plain", "--data", str(tiny_data), "--out", "model", *flags.split()]
    result = CliRunner().invoke(main, arguments, catch_exceptions=False)
    assert "too few training steps" in result.stderr and "Next:" not in result.stderr
    assert "decoded 320x200 frame" in result.stdout

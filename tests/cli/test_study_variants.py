"""A real study whose front consists of variants, and whose second trial has a parent."""

import shutil

import pytest

from lpsearch import search
from lpsearch.search.analysis.hyperparameter_effects import estimate_hyperparameter_effects
from lpsearch.search.storage.study_storage import StudyStorage

from ..support.cli_process import invoke_json

pytestmark = pytest.mark.slow

CONFIG = """
space: {image_size: [64, 96], loss: [ciou, wiou]}
set: {backbone: plain, width: 0.5, sppf: no, attention: none, neck: light, neck_width: 16,
      head: free, finest_stride: 8}
"""


@pytest.fixture(scope="module")
def run_study(tmp_path_factory, tiny_data):
    directory = tmp_path_factory.mktemp("variants")
    (directory / "space.yaml").write_text(CONFIG)
    flags = ["--data", tiny_data, "--name", "s", "--config", "space.yaml", "--device", "cpu"]
    flags += ["--epochs", 12, "--workers", 1, "--precision", "int8"]
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(directory)
        invoke_json("study", *flags, "--trials", 1)
        yield lambda trial_count: invoke_json("study", *flags, "--trials", trial_count)


def test_one_trial_gives_a_point_at_each_size_with_the_score_that_eval_gives(run_study, tiny_data):
    variants = [r for r in invoke_json("front", "--all") if r["dtype"] == "int8" and not r["trial"]]
    names = {r["input_size"]: r["model"] for r in variants}
    assert names == {64: "s/0:64px:int8", 80: "s/0:80px:int8", 96: "s/0:int8"}
    assert len({r["gflops"] for r in variants}) == len({r["map50_95"] for r in variants}) == 3
    for variant in variants:
        accuracy = invoke_json("eval", variant["model"], "--data", tiny_data)
        assert accuracy["map50_95"] == pytest.approx(variant["map50_95"], abs=1e-6)
    front = invoke_json("front")
    assert front and all(r["dtype"] == "int8" and r["end_to_end_mj"] for r in front)


def test_variant_whose_score_a_kill_lost_is_restored_from_its_file(run_study, tmp_path):
    study = StudyStorage.find(search.Settings().root, "s")
    expected = {r["model"]: r["map50_95"] for r in invoke_json("front", "--all")}
    shutil.move(next(study.directory.glob("scores/00000-*-64px-int8.json")), tmp_path)
    run_study(1)
    assert {r["model"]: r["map50_95"] for r in invoke_json("front", "--all")} == expected


def test_later_trial_starts_from_the_complete_one_and_is_left_out_of_the_effects(run_study):
    run_study(2)
    study = StudyStorage.find(search.Settings().root, "s")
    assert [trial.parent for trial in study.read_trials()] == [None, 0]
    assert {r["parent"] for r in invoke_json("front", "--all") if r["trial"] == 1} == {"s/0"}
    parent, child = (s.training.history for s in study.read_trial_scores() if s.is_final)
    assert child[0].loss < 0.9 * parent[0].loss
    effects = estimate_hyperparameter_effects(study).effects
    assert not any(any(e.accuracy.values()) for e in effects if e.key != "dtype")

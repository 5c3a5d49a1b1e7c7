import shlex

import pytest
from msgspec.structs import replace

from lpsearch import search
from lpsearch.pipelines.evaluation.results import Assessment, EmptyImageErrors
from lpsearch.search import Limits
from lpsearch.search.analysis.baselines import get_baseline_candidates
from lpsearch.search.storage.schema import AssessmentRecord, MeasurementKey, MeasurementRecord

from ...support.study_factory import StudyFactory


@pytest.fixture
def factory(tmp_path):
    factory = StudyFactory(tmp_path, "my study")
    for energy, score in (1, 0.1), (2, 0.35), (4, 0.38), (16, 0.4), (20, 0.2):
        factory.add_scored_trial(energy, score)
    return factory


def add_assessment(factory, trial, split, interval):
    accuracy = next(s.accuracy for s in factory.storage.read_scores() if s.trial == trial)
    accuracy = replace(accuracy, map50_95=sum(interval) / 2)
    assessment = Assessment(accuracy, interval, interval, (), (), (), EmptyImageErrors(0, 0, 0), ())
    factory.storage.add_assessment(AssessmentRecord(trial, "fp32", split, assessment))


def test_recommends_most_accurate_model_and_knee_with_commands(factory, tmp_path):
    best, knee = search.recommend(root=tmp_path).picks
    assert (best.result.trial, knee.result.trial) == (3, 1)
    assert shlex.split(best.export_command)[:3] == ["lpsearch", "export", "my study/3"]
    assert "12% of the energy of my study/3, and loses 5.0 points" in knee.reasons[1]
    assert "--epochs 12" in best.longer_command  # the factory's learning curves never converge


def test_score_within_interval_is_a_tie_and_test_scores_do_not_affect_selection(factory, tmp_path):
    add_assessment(factory, 3, "val", (0.37, 0.43))
    add_assessment(factory, 3, "test", (0.01, 0.03))
    recommendation = search.recommend(root=tmp_path)
    best = recommendation.picks[0].result
    assert (best.trial, best.tied_with) == (3, ("my study/2",))
    assert (best.map50_95, best.test_map50_95) == (0.4, 0.02)
    assert "Test scores were not used" in recommendation.notes[0]


def test_stored_limits_apply_unless_overridden(factory, tmp_path):
    factory.storage.limits = Limits(energy_mj=5)
    assert [result.trial for result in search.front(root=tmp_path)] == [0, 1, 2]
    assert search.recommend(root=tmp_path).picks[0].title == "Most accurate within 5 mJ"
    assert len(search.front(root=tmp_path, limits=Limits(energy_mj=18))) == 4


def test_infeasible_limits_report_the_closest_model(factory, tmp_path):
    recommendation = search.recommend(root=tmp_path, limits=Limits(energy_mj=0.5))
    assert not recommendation.picks
    assert "within 0.5 mJ" in recommendation.notes[0] and "my study/0" in recommendation.notes[0]


def test_pruned_trial_is_listed_but_not_on_the_front(factory, tmp_path):
    trial = factory.add_scored_trial(0.5, 0.9, factory.add_trial_with_choices(neck="dw"), epochs=1)
    assert trial not in [result.trial for result in search.front(root=tmp_path)]
    listed = search.front(root=tmp_path, everything=True)[0]
    assert (listed.trial, listed.status, listed.epochs, listed.pareto) == (5, "screened", 1, False)
    assert [result.trial for result in search.find_promising_trials(root=tmp_path)] == [trial]


def test_untrained_baseline_is_compared_by_energy_only(factory, tmp_path):
    plan = factory.storage.plan
    graph = plan.get_graph_spec(get_baseline_candidates(plan)["shuffle-dw-wiou"])
    factory.storage.add_measurement(
        MeasurementRecord(MeasurementKey(graph), factory.storage.read_measurements()[4].measurement)
    )
    reasons = search.recommend(root=tmp_path).picks[0].reasons
    assert "80% of the energy of shuffle-dw-wiou, which was measured but not trained" in reasons[-1]


def test_variant_whose_lead_its_neighbors_contradict_is_not_recommended(tmp_path):
    factory = StudyFactory(tmp_path)
    steady, lucky = factory.add_scored_trial(4, 0.40), factory.add_scored_trial(16, 0.39)
    factory.add_variant(lucky, 6, 0.36, 64)
    factory.add_variant(lucky, 10, 0.41, 80)
    best = search.recommend(root=tmp_path).picks[0]
    assert best.result.trial == steady
    assert f"/{lucky}:80px scores 0.410" in best.reasons[-1]
    factory.add_variant(lucky, 6, 0.408, 64)
    best = search.recommend(root=tmp_path).picks[0]
    assert best.result.model.endswith(":64px") and "model-1-64px-fp32" in best.export_command


def test_study_that_requires_int8_recommends_no_fp32_model(tmp_path):
    factory = StudyFactory(tmp_path, precision="int8")
    factory.add_scored_trial(4, 0.4)
    assert "No INT8 variant" in search.recommend(root=tmp_path).notes[0]
    factory.add_variant(0, 5, 0.39, dtype="int8")
    assert [pick.result.dtype for pick in search.recommend(root=tmp_path).picks] == ["int8"]


def test_measurement_noise_does_not_put_the_worse_of_two_equal_graphs_on_the_front(tmp_path):
    factory = StudyFactory(tmp_path)
    parent = factory.add_scored_trial(4, 0.3, factory.add_trial_with_choices())
    factory.add_scored_trial(4, 0.4, factory.add_continuation(parent))
    factory.add_variant(0, 1.98, 0.29, dtype="int8")
    factory.add_variant(1, 2.0, 0.39, dtype="int8")
    assert [result.trial for result in search.front(root=tmp_path)] == [1, 1]

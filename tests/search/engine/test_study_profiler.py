"""Which measurements a study takes, repeats and stores, on a target with scripted load."""

import random
from concurrent.futures import Future
from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from lpsearch.pipelines.data.frame_spec import FrameSpec
from lpsearch.pipelines.data.input_shape import InputShape
from lpsearch.pipelines.energy import Reading
from lpsearch.pipelines.profiling.profiler import ModelArtifact
from lpsearch.search import Limits, Observer
from lpsearch.search.engine.study_profiler import StudyProfiler
from lpsearch.search.storage.schema import MeasurementKey

from ...support.study_factory import TARGET, StudyFactory

FRAME = FrameSpec(640, 480)
NETWORK_MJ, FRAME_MJ = 2.0, 5.0


class ScriptedTarget:
    """Its first `disturbed_call_count` calls give disturbed readings that are 10 times too high."""

    info, runtime, is_local = TARGET, TARGET.runtime, False

    def __init__(self, disturbed_call_count=0, frame_warning=None):
        self.call_count, self.frame_warning = 0, frame_warning
        self._disturbed_call_count = disturbed_call_count

    def measure(self, models, precise):
        self.call_count += 1
        disturbed = self.call_count <= self._disturbed_call_count
        energies = [
            (FRAME_MJ if m.frame else NETWORK_MJ) * (10 if disturbed else 1) for m in models
        ]
        return [Reading(mj / 3.5, mj, (mj, mj), mj, 3.5, 0.7, disturbed) for mj in energies]


class DriftingTarget(ScriptedTarget):
    """Call `i` reads `slowdowns[i]` times the true energy, and disturbs every other reading."""

    def __init__(self, slowdowns):
        super().__init__()
        self._slowdowns = slowdowns

    def measure(self, models, precise):
        slowdown = self._slowdowns[self.call_count]
        self.call_count += 1
        energies = [slowdown * get_true_energy(model.image_size) for model in models]
        return [
            Reading(mj / 3.5, mj, (mj, mj), mj, 3.5, 0.7, disturbed=bool(index % 2))
            for index, mj in enumerate(energies)
        ]


def get_true_energy(image_size):
    return 1.15 ** (image_size - 96)


def make_artifact_job(graph, directory, precision="fp32", runtime=None):
    future = Future()
    shape = InputShape(*3 * [graph.architecture.image_size])
    future.set_result(
        ModelArtifact(directory / "model.onnx", graph, 1000, 0.1, precision=precision, shape=shape)
    )
    return future


@pytest.fixture
def factory(tmp_path):
    return StudyFactory(tmp_path)


@pytest.fixture
def create_profiler(factory, tmp_path):
    executor = SimpleNamespace(map=lambda _, calls: [make_artifact_job(*call) for call in calls])
    return lambda target: StudyProfiler(factory.storage, target, executor, tmp_path)


@pytest.mark.parametrize(("disturbed_call_count", "expected_mj"), [(1, FRAME_MJ), (99, 50)])
def test_disturbed_measurement_is_repeated_before_limit_applies(
    factory, create_profiler, disturbed_call_count, expected_mj
):
    study, target = factory.storage, ScriptedTarget(disturbed_call_count)
    study.frame, study.limits = FRAME, Limits(energy_mj=6)
    factory.add_trial()
    candidate = study.read_trials()[0].candidate
    profiler = create_profiler(target)
    graph, directory = study.plan.get_graph_spec(candidate), profiler.create_artifact_directory()
    profiler.measure_quick([(MeasurementKey(graph), make_artifact_job(graph, directory).result())])
    assert (profiler.get_costs(candidate)["fp32"].frame_mj, target.call_count) == (expected_mj, 2)
    assert "fp32" not in profiler.list_pending_precisions(candidate)
    is_pending = "fp32" in create_profiler(target).list_pending_precisions(candidate)
    assert is_pending == (expected_mj != FRAME_MJ)


@pytest.mark.parametrize(
    ("requested", "int8_mj", "expected_precisions", "expected_mj"),
    [
        (None, 4, ["fp32", "int8"], 4),
        (None, 12, ["fp32"], 10),
        ("fp32", 4, ["fp32"], 10),
        ("int8", 12, ["int8"], 12),
    ],
)
def test_limits_apply_to_the_precision_that_will_be_deployed(
    tmp_path, requested, int8_mj, expected_precisions, expected_mj
):
    factory = StudyFactory(tmp_path, precision=requested)
    factory.add_measurement(factory.add_trial(), 10)
    factory.add_measurement(0, int8_mj, "int8")
    study, measured = factory.storage, factory.storage.read_measurements()[-1]
    study.add_measurement(replace(measured, key=replace(measured.key, trial=None)))
    study.limits = Limits(energy_mj=5)
    profiler = StudyProfiler(study, ScriptedTarget(), None, tmp_path)
    cost = profiler.get_cost_estimate(study.read_trials()[0].candidate, 1.0)
    assert (list(cost.by_precision), cost.energy_mj) == (expected_precisions, expected_mj)
    assert cost.constraint_violation == pytest.approx(max(expected_mj / 5 - 1, 0))


@pytest.mark.parametrize("precise", [False, True])
@pytest.mark.parametrize("stored_mj", [0.5, 20])
def test_resuming_replaces_a_stored_disturbed_measurement(
    factory, create_profiler, stored_mj, precise
):
    factory.storage.limits = Limits(energy_mj=6)
    factory.add_measurement(
        factory.add_scored_trial(1, 0.3), stored_mj, precise=precise, disturbed=True
    )
    profiler = create_profiler(ScriptedTarget())
    profiler.update_trial_costs(Observer())
    [result] = profiler.load_results()
    assert (result.energy_mj, result.disturbed, result.pareto) == (NETWORK_MJ, False, True)


def test_disturbed_measurement_that_excludes_a_trial_is_repeated(factory, create_profiler):
    factory.add_scored_trial(3, 0.3)
    factory.add_measurement(factory.add_scored_trial(1, 0.2), 20, disturbed=True)
    profiler = create_profiler(ScriptedTarget())
    profiler.repeat_disturbed(Observer())
    assert [result.pareto for result in profiler.load_results()] == [True, True]


def test_disturbed_measurement_does_not_replace_an_undisturbed_one(factory, create_profiler):
    factory.add_scored_trial(3, 0.3)
    target = ScriptedTarget(disturbed_call_count=99)
    profiler = create_profiler(target)
    profiler.measure_precise(Observer(), force=True)
    [result] = profiler.load_results()
    assert (result.energy_mj, result.disturbed) == (3, False)
    assert target.call_count == 2  # the second repeats the baselines


@pytest.mark.parametrize("seed", range(12))
def test_front_is_measured_in_one_pass_on_a_drifting_target(factory, create_profiler, seed):
    generator = random.Random(seed)
    scores = [0.1 + 0.01 * trial + generator.uniform(0, 0.1) for trial in range(16)]
    for trial, score in enumerate(scores):
        factory.add_trial()
        factory.add_scored_trial(get_true_energy(96 + trial), score, trial)
    target = DriftingTarget([generator.uniform(0.5, 3) for _ in range(4)])
    profiler = create_profiler(target)
    profiler.measure_precise(Observer(), force=True)

    front = [result for result in profiler.load_results() if result.pareto]
    expected = [trial for trial, score in enumerate(scores) if score == max(scores[: trial + 1])]
    assert [result.trial for result in front] == expected
    slowdowns = [result.energy_mj / get_true_energy(result.input_size) for result in front]
    assert max(slowdowns) == pytest.approx(min(slowdowns))


@pytest.mark.parametrize(("warning", "expected_mj"), [(None, FRAME_MJ), ("no OpenCV", None)])
def test_resuming_adds_frame_costs_if_target_supports_them(
    factory, create_profiler, warning, expected_mj
):
    factory.add_scored_trial(3, 0.3)
    factory.storage.frame, factory.storage.limits = FRAME, Limits(energy_mj=4)
    profiler = create_profiler(ScriptedTarget(frame_warning=warning))
    profiler.update_trial_costs(Observer())
    [result] = profiler.load_results()
    assert (result.energy_mj, result.frame_mj) == (3, expected_mj)
    assert result.within_limits == bool(warning)

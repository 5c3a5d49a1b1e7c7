import pytest

from lpsearch.blocks import PRESETS, InputError
from lpsearch.pipelines.data.config import DataChoice
from lpsearch.pipelines.energy import TargetInfo
from lpsearch.pipelines.models.deployment import DeploymentConfig
from lpsearch.search.config.search_space import PAPER
from lpsearch.search.storage.schema import Plan
from lpsearch.search.storage.study_storage import StudyStorage


@pytest.fixture
def study(tmp_path):
    study = StudyStorage(tmp_path, "s")
    target = TargetInfo("cpu", "A CPU", "cpu", 1, "estimate")
    study.write_plan(
        Plan("study", 0, {}, {}, DataChoice("."), False, ("a",), (1, 1), PAPER, 0, target)
    )
    return study


def test_trials_with_same_graph_share_only_the_fp32_network_key(study):
    first, second = (study.add_trial(PRESETS[n], {}, n) for n in ("shuffle-dw", "shuffle-dw-wiou"))
    assert study.get_measurement_key(first) == study.get_measurement_key(second)
    int8, small = DeploymentConfig(precision="int8"), DeploymentConfig(64)
    assert study.get_measurement_key(first, int8) != study.get_measurement_key(second, int8)
    assert study.get_measurement_key(first, small) == study.get_measurement_key(second, small)
    assert study.get_measurement_key(first, end_to_end=True) != study.get_measurement_key(
        second, end_to_end=True
    )


def test_plan_is_dropped_only_before_training_starts(study):
    study.add_trial(PRESETS["plain"], {}, None)
    study.get_model_path(0).mkdir(parents=True)
    (checkpoint := study.get_model_path(0) / "checkpoint.safetensors").touch()
    study.drop_plan_if_unused()
    assert (study.exists, len(study.read_trials())) == (True, 1)
    checkpoint.unlink()
    study.drop_plan_if_unused()
    assert (study.exists, study.read_trials()) == (False, [])


def test_lock_is_exclusive(study):
    with study.acquire_lock(), pytest.raises(InputError, match="Another process"):
        StudyStorage(study.root, "s").acquire_lock().__enter__()


def test_newer_format_version_is_rejected(study):
    (study.directory / "plan.json").write_text('{"format_version": 99}')
    with pytest.raises(InputError, match=r"format version 99.*Upgrade"):
        study.get_measurement_key(study.add_trial(PRESETS["plain"], {}, None))


@pytest.mark.parametrize("name", ["notes.txt", "report.html", "plan.json", "limits.json"])
def test_lock_rejects_a_directory_that_lpsearch_did_not_create(tmp_path, name):
    study = StudyStorage(tmp_path, "mine")
    study.directory.mkdir(parents=True)
    (study.directory / name).write_text("{}")
    with pytest.raises(InputError, match="another --name"), study.acquire_lock():
        pass
    assert [path.name for path in study.directory.iterdir()] == [name]


def test_lock_accepts_own_directory_without_a_plan(tmp_path):
    with (study := StudyStorage(tmp_path, "new")).acquire_lock():
        study.write_traceback("planning failed")
    with StudyStorage(tmp_path, "new").acquire_lock():
        assert (study.directory / "tracebacks/00000.txt").exists()

"""The check that a stored study may be resumed."""

import pytest
from msgspec.structs import astuple, replace

from lpsearch.blocks import InputError
from lpsearch.pipelines.energy import TargetInfo
from lpsearch.search.config.search_space import SearchSpace
from lpsearch.search.engine.preflight import build_resume_keys, check_resumable
from lpsearch.search.storage import schema
from lpsearch.search.storage.study_storage import StudyStorage

from ...support.study_factory import TARGET, StudyFactory

ROW_KEYS = {"the row b": "a with loss=wiou"}
STORED = {
    "kind": "study",
    "classes": ("a",),
    "fingerprint": "abc",
    "seed": 0,
    "target": TARGET,
    "precision": None,
}


class FutureTargetInfo(TargetInfo, frozen=True):
    runtime: str = "onnxruntime"


class FuturePlan(schema.Plan, frozen=True):
    target: FutureTargetInfo


@pytest.fixture
def check_resume(tmp_path):
    storage = StudyFactory(tmp_path).storage
    storage.write_plan(replace(storage.plan, resume_keys=ROW_KEYS | build_resume_keys(**STORED)))

    def check(row_keys=ROW_KEYS, **changes):
        resume_keys = row_keys | build_resume_keys(**STORED | changes)
        check_resumable(StudyStorage(tmp_path, storage.name), resume_keys, SearchSpace({}))

    return check


def test_unchanged_study_resumes(check_resume):
    check_resume()


def test_new_target_field_is_compared_with_its_default(check_resume, monkeypatch):
    monkeypatch.setattr("lpsearch.search.storage.study_storage.Plan", FuturePlan)
    target = FutureTargetInfo(*astuple(TARGET))
    check_resume(target=target)
    with pytest.raises(InputError, match="target runtime was onnxruntime and is now ncnn"):
        check_resume(target=replace(target, runtime="ncnn"))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"kind": "ablation"}, "kind was study and is now ablation"),
        ({"classes": ("b",)}, r"classes was \['a'\] and is now \['b'\]"),
        ({"fingerprint": "def"}, "the images or labels have changed"),
        ({"precision": "int8"}, "precision was auto and is now int8"),
        ({"seed": 1}, "seed was 0 and is now 1"),
        ({"target": replace(TARGET, threads=2)}, "target threads was 1 and is now 2"),
        ({"row_keys": {}}, "the row b was a with loss=wiou and is now not set"),
    ],
)
def test_changed_value_is_rejected_and_named(check_resume, changes, message):
    with pytest.raises(InputError, match=message):
        check_resume(**changes)

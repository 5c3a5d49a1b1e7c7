import shutil
from pathlib import Path

import pytest

from lpsearch.blocks import PRESETS, InputError
from lpsearch.search import find_model
from lpsearch.search.storage.model_resolver import (
    DirectoryModel,
    OnnxModel,
    PresetModel,
    get_training_candidate,
    resolve_model,
)

from ...support.study_factory import StudyFactory

ROOT = Path()


@pytest.fixture(autouse=True)
def factory(tmp_path, monkeypatch):
    """Trial 0 is finished and has an INT8 variant. Trial 1 has no score."""
    monkeypatch.chdir(tmp_path)
    factory = StudyFactory(tmp_path, "s")
    factory.add_scored_trial(1, 0.3, factory.add_scored_trial(2, 0.3), "int8")
    factory.add_trial()
    return factory


@pytest.mark.parametrize(("name", "precision"), [("s/0", "fp32"), ("s/0:int8", "int8")])
def test_trial_resolves_to_its_candidate_precision_and_path(factory, name, precision):
    model, study = resolve_model(name, ROOT), factory.storage
    assert (model.candidate, model.deployment.precision) == (
        study.read_trials()[0].candidate,
        precision,
    )
    assert model.path == study.get_model_path(0, model.deployment)


@pytest.mark.parametrize(
    ("name", "message"), [("s/1", "no finished model"), ("deep", "no weights")]
)
def test_untrained_model_has_a_candidate_but_no_path(name, message):
    assert resolve_model(name, ROOT).candidate
    with pytest.raises(InputError, match=message):
        find_model(name)


def test_preset_takes_precedence_over_directory_except_when_weights_are_required(factory):
    path = shutil.copytree(factory.storage.get_model_path(0), Path("plain"))
    assert resolve_model("plain", ROOT) == PresetModel("plain", PRESETS["plain"])
    assert resolve_model(path, ROOT) == DirectoryModel(path)
    assert resolve_model(path, ROOT).candidate == resolve_model("s/0", ROOT).candidate
    assert find_model("plain") == path


def test_training_candidate_has_the_variant_size_and_the_epochs_of_its_lineage(factory):
    child = factory.add_continuation(factory.add_continuation(0, epochs=10), epochs=100)
    candidate = get_training_candidate(resolve_model(f"s/{child}:64px", ROOT))
    assert (candidate.architecture.image_size, candidate.recipe.epochs) == (64, 114)


def test_onnx_file_resolves_without_being_loaded():
    (path := Path("other/0")).mkdir(parents=True)  # has the form of a trial's name
    (path / "model.onnx").write_text("invalid")
    assert resolve_model("other/0", ROOT) == OnnxModel(path / "model.onnx")

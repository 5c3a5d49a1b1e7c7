"""The precision suffix of a trial's name, as in STUDY/12:int8."""

from pathlib import Path

import pytest
from click.testing import CliRunner

from lpsearch.cli.main import main

from ..support.study_factory import StudyFactory


@pytest.fixture(autouse=True)
def study_with_int8_variant(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    factory = StudyFactory(tmp_path, "s")
    factory.add_scored_trial(1, 0.3, factory.add_scored_trial(2, 0.3), "int8")
    Path("rows.yaml").write_text("ablation: {baseline: 's/0:int8', changes: {a: {neck: dw}}}")


@pytest.mark.parametrize(
    ("command", "expected_usage"),
    [
        ("train s/0:int8 --out model", "`lpsearch train s/0`"),
        ("ablate --around s/0:int8", "`lpsearch ablate --around s/0`"),
        ("ablate --config rows.yaml", "`baseline: s/0`"),
    ],
)
def test_training_rejects_an_int8_trial(command, expected_usage):
    result = CliRunner().invoke(main, command)
    assert result.exit_code == 2
    assert expected_usage in result.stderr
    assert not Path("model").exists()


@pytest.mark.parametrize(
    "command",
    [
        "train {} --out model",
        "ablate --around {}",
        "export {} --out model",
        "predict {} image.jpg",
        "eval {} --data images",
        "measure {}",
    ],
)
def test_unknown_suffix_is_an_error(command):
    result = CliRunner().invoke(main, command.format("s/0:fp16"))
    assert result.exit_code == 2
    assert "unknown suffix :fp16" in result.stderr

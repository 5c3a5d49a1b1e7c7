import io
import json
import subprocess
import sys

import pandas
import pytest
from click.testing import CliRunner

from lpsearch.cli.main import main
from lpsearch.search import Result, front, to_csv, to_frame
from lpsearch.search.tracking.entries import RunEntryBuilder

from ...support.study_factory import EPOCHS, StudyFactory


@pytest.fixture
def factory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    factory = StudyFactory(tmp_path)
    factory.add_scored_trial(1.0, 0.30)
    factory.add_assessment(factory.add_scored_trial(2.0, 0.31), 0.31)
    factory.add_scored_trial(3.0, 0.1, epochs=1)
    return factory


def test_json_csv_and_dataframe_have_equal_values(factory):
    def run_front(flag):
        return CliRunner().invoke(main, ["front", "--all", flag]).stdout

    results = json.loads(run_front("--json"))
    from_csv = pandas.read_csv(io.StringIO(run_front("--csv")))
    for frame in from_csv, to_frame(front(everything=True)):
        rows = frame.astype(object).where(frame.notna(), None).to_dict("records")
        assert len(rows) == len(results) == 3
        for row, result in zip(rows, results, strict=True):
            assert {heading.partition(".")[0] for heading in row} == set(result)
            scalars = {key: result[key] for key in set(row) & set(result) - {"tied_with"}}
            assert {key: row[key] for key in scalars} == pytest.approx(scalars)
            assert all(row[f"config.{key}"] == value for key, value in result["config"].items())
        assert rows[1]["tied_with"] == "made-up/0"
        interval = [rows[1][f"map50_95_interval.{end}"] for end in ("low", "high")]
        assert interval == pytest.approx(results[1]["map50_95_interval"])


def test_mlflow_keys_separate_params_from_metrics_and_name_interval_bounds(factory):
    _, tied, pruned = map(RunEntryBuilder(factory.storage).build_entry, front(everything=True))
    assert (pruned.params["epochs"], pruned.metrics["epochs"][-1].value) == (str(EPOCHS), 1)
    assert {"energy_low_mj", "energy_high_mj", "map50_95_low"} < tied.metrics.keys()
    assert tied.tags["tied_with"] == '["made-up/0"]'


def test_csv_has_headings_without_results_and_escapes_formulas():
    assert to_csv([]).strip().split(",") == list(to_frame([]).columns)
    assert to_csv([Result(model="=1+1")]).splitlines()[1].startswith("'=1+1,")


def test_csv_and_json_flags_are_mutually_exclusive(factory):
    result = CliRunner().invoke(main, ["front", "--csv", "--json"])
    assert (result.exit_code, result.stdout) == (2, "")


def test_front_prints_report_path_and_imports_no_heavy_library(factory):
    (factory.storage.directory / "report.html").touch()
    program = (
        "import sys; from lpsearch.cli.main import main;"
        "main(['front', '--csv'], standalone_mode=False);"
        "print({'pandas', 'torch', 'plotly', 'jinja2', 'matplotlib'} & set(sys.modules))"
    )
    process = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert process.stdout.splitlines()[-1] == "set()"
    assert str(factory.storage.directory / "report.html") in process.stderr

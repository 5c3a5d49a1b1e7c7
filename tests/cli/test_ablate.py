"""One tiny ablation through the command line, with real training and measurement."""

import csv
import json
from contextlib import chdir

import pytest
from click.testing import CliRunner

from lpsearch.blocks import ATTENTION, LOSSES
from lpsearch.cli.main import main
from lpsearch.pipelines.data.synthetic import get_synthetic_dataset

pytestmark = pytest.mark.slow

PLUGIN = """
from lpsearch.blocks import LOSSES

LOSSES["own"] = LOSSES["wiou"]
"""
CONFIG = """
plugins: [mine.py]
ablation:
  baseline: {{from: plain, width: 0.25, neck_width: 16}}
  changes:
    "[b]own": {{loss: own, flip: {flip}}}
"""


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("ablate")
    (directory / "mine.py").write_text(PLUGIN)
    (directory / "rows.yaml").write_text(CONFIG.format(flip=0))
    (directory / "other.yaml").write_text(CONFIG.format(flip=1))
    yield directory
    LOSSES.pop("own", None)


@pytest.fixture(scope="module")
def invoke_cli(directory):
    def invoke(*arguments, exit_code=0):
        with chdir(directory):
            result = CliRunner().invoke(main, arguments, catch_exceptions=False)
        assert result.exit_code == exit_code, result.output
        return result

    return invoke


@pytest.fixture(scope="module")
def run_ablate(invoke_cli):
    data = str(get_synthetic_dataset(train=32, val=8))
    flags = "--data", data, "--name", "mine", "--seed", "5", "--device", "cpu"
    return lambda *arguments, **options: invoke_cli("ablate", *flags, *arguments, **options)


@pytest.fixture(scope="module")
def runs(run_ablate):
    """The JSON of a run with one seed, and the tables of a second that reuses its schedule."""
    schedule = "--epochs", "1", "--image-size", "64"
    first = run_ablate("--config", "rows.yaml", "--seeds", "1", *schedule, "--json")
    return json.loads(first.stdout), run_ablate("--config", "rows.yaml", "--seeds", "2").stdout


def test_more_seeds_extend_a_finished_ablation(runs, directory, invoke_cli):
    trials = json.loads(invoke_cli("front", "mine", "--all", "--json").stdout)
    trials.sort(key=lambda trial: trial["trial"])
    assert [(t["row"], t["seed"], t["epochs"]) for t in trials] == [
        (row, seed, 1) for seed in (5, 6) for row in ("baseline", "[b]own")
    ]
    assert [t["train_seconds"] for t in trials[:2]] == [t["train_seconds"] for t in runs[0]]
    assert (
        len({trial["energy_mj"] for trial in trials}) == 1
    )  # rows with one graph share a measurement
    assert all(trial["end_to_end_mj"] for trial in trials)

    with (directory / "studies" / "mine" / "table2.csv").open() as file:
        baseline = next(csv.DictReader(file))
    times = [trial["end_to_end_ms"] for trial in trials[::2]]
    assert float(baseline["end_to_end_ms"]) == pytest.approx(sum(times) / 2)


def test_tables_are_printed_and_saved_with_the_figures(runs, directory):
    assert all(text in runs[1] for text in ("[b]own", "loss=own flip=0.0", "±", "at 640"))
    files = {path.name for path in (directory / "studies" / "mine").iterdir()}
    assert {f"table{n}.{suffix}" for n in (1, 2) for suffix in ("csv", "md", "tex")} <= files
    assert {f"figure{n}.png" for n in (4, 5, 6, 7)} <= files


def test_resuming_with_different_rows_is_rejected(runs, run_ablate):
    error = run_ablate("--config", "other.yaml", exit_code=2).stderr
    assert "the row [b]own was baseline with loss=own flip=0.0 and is now" in error


EDITED_PLUGIN = """
import torch
from lpsearch.blocks import ATTENTION

class Edited(torch.nn.Identity):
    def forward(self, x):
        return {}

ATTENTION["edited"] = Edited
"""


def test_edited_plugin_retries_its_failure_and_never_mixes_with_its_results(
    directory, invoke_cli, request
):
    request.addfinalizer(lambda: ATTENTION.pop("edited"))
    config = {"plugins": ["edited.py"], "ablation": {"changes": {"ours": {"attention": "edited"}}}}
    config["ablation"]["baseline"] = {"from": "plain", "width": 0.25, "neck_width": 16}
    (directory / "edited.yaml").write_text(json.dumps(config))
    data = str(get_synthetic_dataset(train=32, val=8))
    command = "ablate", "--data", data, "--name", "edited", "--config", "edited.yaml"
    command += "--seeds", "1", "--epochs", "1", "--image-size", "64", "--device", "cpu"

    def run_with_forward(expression, *arguments, **options):
        (directory / "edited.py").write_text(EDITED_PLUGIN.format(expression))
        return invoke_cli(*arguments, **options).stderr

    assert "must return the shape of its input" in run_with_forward("x[:, :1]", *command)
    assert "edited/0 (baseline), edited/1 (ours)." in run_with_forward("2 * x", *command)
    for arguments in command, ("export", "edited/1", "--out", "out", "--config", "edited.yaml"):
        assert "attention=edited has changed" in run_with_forward("3 * x", *arguments, exit_code=2)

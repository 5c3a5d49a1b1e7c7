"""An ablation's results grouped by row, with statistics over seeds."""

from collections import defaultdict
from dataclasses import dataclass

from ...blocks.config import Choice, Choices
from ..analysis import intervals
from ..analysis.intervals import MeanEstimate, ValuesBySeed
from ..analysis.results import Result, load_results
from ..storage.study_storage import StudyStorage
from .metadata import Complexity, read_ablation_metadata
from .paper import PAPER_RESULTS, PaperResult

# Mean power in watts, which `Result` lacks, by the fields that hold its energy, time and source.
POWER_KEYS = {
    "train_w": ("train_energy_j", "train_seconds", "train_energy_source"),
    "end_to_end_w": ("end_to_end_mj", "end_to_end_ms", "energy_source"),
    "network_w": ("energy_mj", "latency_ms", "energy_source"),
}
# These depend only on the graph, so all seeds share one measurement.
GRAPH_KEYS = "params", "gflops", "latency_ms", "energy_mj", "network_w"


@dataclass(frozen=True)
class AblationRow:
    """The trials of one configuration.

    A method's `key` is a field of `Result` or a key of `POWER_KEYS`. An estimate has a 95%
    t-interval over seeds, and is None if no seed has a value.

    Attributes:
        name: The row's name, which is unique in its ablation.
        parent: The row that this one modifies. None for the baseline.
        trials: One result per seed, including failed and unfinished trials.
        complexity: At the paper's image size and class count. None if counting failed.
        paper: The paper's results for this row, if it has any.
    """

    name: str
    parent: AblationRow | None
    trials: list[Result]
    complexity: Complexity | None
    paper: PaperResult

    @property
    def config(self) -> Choices:
        """The choices that all of the row's trials share."""
        return self.trials[0].config or {}

    @property
    def finished(self) -> list[Result]:
        """The trials that completed their schedule."""
        return [trial for trial in self.trials if trial.status == "finished"]

    def get_values(self, key: str) -> ValuesBySeed:
        """Return the known values of `key`, indexed so that comparable trials of two rows pair."""
        if key in GRAPH_KEYS:
            values = {"all": _get_value(self.trials[0], key)}
        else:
            values = {_get_pairing_key(t, key): _get_value(t, key) for t in self.finished}
        return {seed: value for seed, value in values.items() if value is not None}

    def estimate_mean(self, key: str) -> MeanEstimate | None:
        """Estimate the mean of `key`."""
        return intervals.estimate_mean(self.get_values(key).values())

    def estimate_difference(self, other: AblationRow, key: str) -> MeanEstimate | None:
        """Estimate this row's `key` minus that of `other`, paired by seed."""
        return intervals.estimate_paired_difference(self.get_values(key), other.get_values(key))

    def estimate_ratio(self, other: AblationRow, key: str) -> MeanEstimate | None:
        """Estimate the geometric mean of this row's `key` over that of `other`, paired by seed."""
        return intervals.estimate_paired_ratio(self.get_values(key), other.get_values(key))


def read_rows(study: StudyStorage) -> list[AblationRow]:
    """Return the rows of `study`: the baseline first, and each row after its parent."""
    metadata, trials_by_row = read_ablation_metadata(study), defaultdict(list)
    for result in load_results(study):
        if result.row and not result.is_variant:
            trials_by_row[result.row].append(result)
    rows: dict[str, AblationRow] = {}
    for name, trials in trials_by_row.items():
        parent = rows.get(metadata.parents.get(name, ""))
        paper = PAPER_RESULTS.get(name, PaperResult()) if metadata.from_paper else PaperResult()
        rows[name] = AblationRow(name, parent, trials, metadata.complexities.get(name), paper)
    return list(rows.values())


def diff_choices(before: Choices, after: Choices) -> dict[str, Choice]:
    """Return the items of `after` that differ from `before`."""
    return {key: value for key, value in after.items() if value != before.get(key)}


def describe_choices(choices: Choices) -> str:
    """Return `choices` in the syntax of `--set`, such as `neck=dw sppf=false`.

    The output is a stored format and must not change by one character: it is part of an ablation's
    resume keys, of the hash in its default name, and of the row names that `--around` generates.
    """
    return " ".join(f"{key}={format_choice(value)}" for key, value in choices.items())


def format_choice(value: Choice) -> str:
    """Return `value` as `--set` takes it. A stored format: see `describe_choices`."""
    return str(value).lower() if isinstance(value, bool) else str(value)


def is_confounded_by_pretraining(before: Choices, after: Choices) -> bool:
    """Return whether `before` and `after` differ in `pretrained` and in another choice too."""
    changes = diff_choices(before, after)
    return "pretrained" in changes and len(changes) > 1


def _get_pairing_key(trial: Result, key: str) -> tuple[object, ...]:
    # An ablation may resume on another machine, whose training costs are not comparable.
    meter = (trial.train_energy_device, trial.train_energy_source) if "train" in key else ()
    return trial.seed, *meter


def _get_value(trial: Result, key: str) -> float | None:
    if key not in POWER_KEYS:
        return getattr(trial, key)
    energy, time, source = (getattr(trial, field) for field in POWER_KEYS[key])
    # Estimated energy is time multiplied by an assumed power, so it has no power to report.
    return energy / time if energy and time and source != "estimate" else None

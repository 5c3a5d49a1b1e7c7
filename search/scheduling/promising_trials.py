"""Finds pruned trials that are promising at the energies of another target."""

from itertools import compress
from pathlib import Path

from ...pipelines.energy import TargetSettings
from ...pipelines.models.precision import Precision
from ..analysis.front import find_measured_target
from ..analysis.results import Result, load_results
from ..storage.study_storage import StudyStorage
from .trial_state import CostEstimate


def find_promising_trials(
    name: str | None = None, *, target: TargetSettings | None = None, root: Path = Path()
) -> list[Result]:
    """Return the trials that stopped early, but are predicted to be near the front on `target`.

    Args:
        name: The study. The default is the one that ran last.
        target: A target on which the study was measured. The default is the local CPU.
        root: The directory that contains `studies/`.

    Raises:
        InputError: There is no such study, or it was not measured on `target`.
    """
    # These import NumPy, which would double the startup time of `lpsearch front`.
    from .acquisition import compute_promising_mask
    from .replay import replay_records
    from .surrogate import SurrogateModel

    storage = StudyStorage.find(root, name)
    results = load_results(storage, find_measured_target(storage, target or TargetSettings()))
    results = [r for r in results if r.status != "failed"]
    measured = {r.trial: r for r in results if r.trial is not None and not r.is_variant}
    costs = {n: CostEstimate(r.energy_mj, 1.0) for n, r in measured.items() if r.energy_mj}
    trials = replay_records(storage, costs, checkpoint_epochs={})
    stopped = [t for t in trials if t.choices and t.cost and measured[t.index].status == "screened"]
    if not stopped:
        return []
    posterior = SurrogateModel(storage.plan.space, trials).predict(stopped)
    points = [r.point for r in results if r.point and r.dtype == Precision.FP32]
    mask = compute_promising_mask(posterior, points)
    return [measured[trial.index] for trial in compress(stopped, mask)]

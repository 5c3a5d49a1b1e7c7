"""The trial states that stored records are replayed into."""

import math
import subprocess
import sys

import pytest

from lpsearch.search.scheduling.replay import replay_records
from lpsearch.search.scheduling.scheduler import FixedScheduler
from lpsearch.search.scheduling.trial_state import CostEstimate, ProfileTask, TrainTask, TrialState
from lpsearch.search.storage.schema import FailureRecord

from ...support.study_factory import EPOCHS, StudyFactory

COST = CostEstimate(1.0, 1.0)


@pytest.mark.parametrize(
    ("scored_epoch", "checkpoint_epochs", "cost", "expected_state", "expected_task"),
    [
        (1, 1, COST, TrialState.PAUSED, None),
        (1, 2, COST, TrialState.PAUSED, TrainTask(0, EPOCHS)),
        (1, 0, COST, TrialState.PRUNED, None),
        (1, 2, CostEstimate(1.0, 1.0, constraint_violation=0.5), TrialState.INFEASIBLE, None),
        (EPOCHS, EPOCHS, COST, TrialState.COMPLETE, None),
    ],
)
def test_replay_restores_state_and_interrupted_task(
    tmp_path, scored_epoch, checkpoint_epochs, cost, expected_state, expected_task
):
    factory = StudyFactory(tmp_path)
    factory.add_scored_trial(1, 0.3, epochs=scored_epoch)
    [trial] = replay_records(factory.storage, {0: cost}, {0: checkpoint_epochs})
    assert (trial.state, trial.epochs_done) == (expected_state, checkpoint_epochs)
    assert FixedScheduler([trial]).suggest(math.inf) == expected_task


def test_trial_without_cost_is_profiled_again(tmp_path):
    factory = StudyFactory(tmp_path)
    factory.add_trial()
    [trial] = replay_records(factory.storage, {}, {})
    assert FixedScheduler([trial]).suggest(math.inf) == ProfileTask(0, trial.candidate)


@pytest.mark.parametrize("began_training", [False, True])
def test_failed_trial_is_admitted_only_if_it_began_training(tmp_path, began_training):
    factory = StudyFactory(tmp_path)
    factory.storage.add_failure(FailureRecord(factory.add_trial(), "Diverged.", began_training))
    [trial] = replay_records(factory.storage, {0: COST}, {})
    assert (trial.state, trial.is_admitted) == (TrialState.FAILED, began_training)


def test_replay_imports_neither_torch_nor_optuna():
    program = (
        "import sys, lpsearch.search.scheduling.replay;"
        "print({'torch', 'optuna'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-P", "-c", program], text=True) == "set()\n"

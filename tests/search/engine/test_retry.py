"""Retries and the circuit breaker, with faulty blocks on real workers."""

import sys

import pytest
from msgspec.structs import replace

from lpsearch.blocks import ATTENTION, InputError
from lpsearch.blocks.config import Candidate
from lpsearch.pipelines import DataChoice
from lpsearch.pipelines.data.synthetic import get_synthetic_dataset
from lpsearch.search import Config, Observer, StudySettings, run_study
from lpsearch.search.analysis.results import load_results
from lpsearch.search.engine.callbacks import StudyCallback
from lpsearch.search.engine.retry import MAX_SIMILAR_FAILURES, CircuitBreaker, RetryPolicy
from lpsearch.search.executors import JobError, OutOfMemoryError
from lpsearch.search.scheduling.trial_state import ScheduledTrial
from lpsearch.search.storage.schema import FailureRecord
from lpsearch.search.storage.study_storage import StudyStorage

PLUGIN = '''
import os, signal, torch
from lpsearch.blocks import ATTENTION

def build_block(inject_fault):
    class Block(torch.nn.Module):
        def forward(self, x):
            inject_fault(x, in_trial=torch.initial_seed() >= 100)
            return x
    return lambda channels: Block()

def exhaust_memory(x, in_trial):
    if len(x) > 4:
        torch.empty(1 << 60, dtype=torch.uint8)

def kill_worker(x, in_trial):
    if in_trial and len(x) > 8:
        os.kill(os.getpid(), signal.SIGKILL)

def exit_worker(x, in_trial):
    if in_trial:
        os._exit(7)

def emit_nan(x, in_trial):
    if in_trial:
        x.data.fill_(float("nan"))

class UnsupportedBlock(torch.nn.Module):
    """ONNX Runtime has no convolution of doubles."""

    def forward(self, x):
        ones = torch.ones(1, x.shape[1], 1, 1, dtype=torch.float64)
        return x + torch.conv2d(x.double(), ones).float()

ATTENTION["unsupported"] = lambda channels: UnsupportedBlock()
for fault in exhaust_memory, kill_worker, exit_worker, emit_nan:
    ATTENTION[fault.__name__] = build_block(fault)
'''
BLOCKS = "exhaust_memory", "kill_worker", "exit_worker", "emit_nan", "unsupported"
SMALL_MODEL = {"backbone": "plain", "width": 0.25, "sppf": False, "neck": "light", "neck_width": 16}
SMALL_MODEL |= {"head": "free", "finest_stride": 8, "loss": "ciou"}
KILLED = OutOfMemoryError("The worker was killed by SIGKILL, as when memory runs out.")


class RecordingObserver(Observer):
    def __init__(self):
        self.messages = []

    def say(self, message):
        self.messages.append(message)


@pytest.fixture
def settings(tmp_path, monkeypatch):
    """Settings for a study without finalization or callbacks."""
    monkeypatch.setattr("lpsearch.search.study.finalize_study", lambda context: None)
    for name in "ReportCallback", "MlflowCallback":
        monkeypatch.setattr(f"lpsearch.search.study.{name}", lambda observer: StudyCallback())
    monkeypatch.setattr("lpsearch.search.executors.factory.get_core_count", lambda: 1)
    data = DataChoice(str(get_synthetic_dataset(train=32, val=8)))
    yield StudySettings(
        data=data, epochs=1, image_size=64, seed=100, device="cpu", root=tmp_path, trials=9
    )
    for name in BLOCKS:
        ATTENTION.pop(name, None)


@pytest.mark.skipif(sys.platform == "win32", reason="needs SIGKILL")
@pytest.mark.slow
def test_study_continues_after_each_kind_of_candidate_fault(settings, tmp_path):
    (plugin := tmp_path / "blocks.py").write_text(PLUGIN)
    config = Config((str(plugin),), {"attention": BLOCKS[::-1]}, SMALL_MODEL)
    run_study(replace(settings, config=config), observer := RecordingObserver())

    study = StudyStorage.find(tmp_path)
    results = {result.config["attention"]: result for result in load_results(study)}
    assert [results[name].status for name in BLOCKS] == ["finished"] * 2 + ["failed"] * 3
    assert "exit code 7" in results["exit_worker"].error
    assert "diverged" in results["emit_nan"].error
    assert "Cannot run" in results["unsupported"].error
    assert not any(failure.transient for failure in study.read_failures())
    retries = [message for message in observer.messages if message.startswith("Retrying")]
    log = (study.directory / "study.log").read_text()
    assert all(message in log for message in retries) and log.count("Plan of") == 1
    assert all(word in log for word in ("ProfileTask", "CostResult", "TrainTask", "ScoreResult"))
    assert (len(retries), sum("2 micro-batches" in message for message in retries)) == (3, 1)


@pytest.mark.slow
def test_study_aborts_if_all_trials_fail_with_same_error(settings, tmp_path):
    space = {"learning_rate": tuple(10.0**power for power in range(30, 38))}
    config = Config(space=space, set=SMALL_MODEL | {"attention": "none"})
    message = r"Every trial so far has failed.*diverged.*tracebacks.0000\d\.txt"
    with pytest.raises(InputError, match=message):
        run_study(replace(settings, config=config))
    failures = StudyStorage.find(tmp_path).read_failures()
    assert [failure.transient for failure in failures] == [True] * 3


@pytest.mark.slow
def test_failure_while_planning_names_its_traceback(settings, tmp_path):
    (plugin := tmp_path / "blocks.py").write_text(
        PLUGIN + "ATTENTION['exhaust_memory'] = lambda _: 1 / 0"
    )
    config = Config((str(plugin),), set=SMALL_MODEL | {"attention": "exhaust_memory"})
    with pytest.raises(InputError, match=r"first training step.*tracebacks.00000\.txt"):
        run_study(replace(settings, config=config, name="s", seconds=600))
    assert "blocks.py" in (tmp_path / "studies/s/tracebacks/00000.txt").read_text()


def test_micro_batch_count_grows_only_after_repeated_kill_and_is_bounded():
    retries, trial, counts = RetryPolicy(), ScheduledTrial(Candidate(), {}, index=0), []
    while retries.request_retry(trial, KILLED):
        counts.append(retries.get_micro_batch_count(0))
    assert counts == [1, 2, 4, 8]
    assert not retries.request_retry(replace(trial, index=1), JobError("Timed out."))


def test_kills_in_different_epochs_keep_micro_batch_count():
    retries, trial = RetryPolicy(), ScheduledTrial(Candidate(), {}, index=0)
    for epoch in range(10):
        assert retries.request_retry(replace(trial, epochs_done=epoch), KILLED)
    assert retries.get_micro_batch_count(0) == 1


def test_circuit_breaker_opens_only_after_consecutive_training_failures():
    breaker = CircuitBreaker(has_score=False)
    breaker.record_success(was_training=False)
    for trial in range(20):
        breaker.record_failure(FailureRecord(trial, "No such block.", began_training=False))
    assert not breaker.is_open
    breaker.record_success(was_training=True)
    for trial in range(MAX_SIMILAR_FAILURES):
        assert not breaker.is_open
        breaker.record_failure(FailureRecord(trial, f"Hung in epoch {trial}.", began_training=True))
    assert breaker.is_open

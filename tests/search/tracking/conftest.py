import shutil
import time
from types import SimpleNamespace

import psutil
import pytest

from lpsearch.search.tracking.callback import MlflowCallback
from lpsearch.search.tracking.environment import FORCED_ENV
from lpsearch.search.tracking.store import TrackingStore

from ...support.mlflow_helpers import RecordingObserver, list_writer_processes
from ...support.study_factory import EPOCHS, StudyFactory


@pytest.fixture(scope="module", autouse=True)
def isolated_environment():
    with pytest.MonkeyPatch.context() as patch:
        for name in "MLFLOW_TRACKING_URI", "DISPLAY", "WAYLAND_DISPLAY":
            patch.delenv(name, raising=False)
        for name, value in {**FORCED_ENV, "BROWSER": "true"}.items():
            patch.setenv(name, value)
        yield


@pytest.fixture(autouse=True)
def temporary_working_directory(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def empty_database(tmp_path_factory):
    """An `mlflow.db` to copy, because creating one takes seconds."""
    root = tmp_path_factory.mktemp("empty")
    with pytest.MonkeyPatch.context() as patch:
        for name, value in FORCED_ENV.items():
            patch.setenv(name, value)
        from lpsearch.search.tracking.database import prepare_database

        (root / "studies").mkdir()
        prepare_database(TrackingStore(root))
    return root / "mlflow.db"


@pytest.fixture
def factory(tmp_path, empty_database):
    factory = StudyFactory(tmp_path / "ça 100% %41 #1 & 'co'")
    shutil.copy(empty_database, factory.storage.root)
    return factory


def disable_rate_limit(monkeypatch):
    monkeypatch.setattr("lpsearch.search.tracking.callback.MAX_TIME_FRACTION", 1)
    monkeypatch.setattr("lpsearch.search.tracking.callback.RETRY_INTERVAL_SECONDS", 0)


@pytest.fixture
def no_rate_limit(monkeypatch):
    """`MlflowCallback` syncs on every call."""
    disable_rate_limit(monkeypatch)


@pytest.fixture(scope="session")
def long_study(tmp_path_factory, empty_database):
    """A study synced as it grew to 200 trials, with the resources used by caller and writer."""
    factory = StudyFactory(tmp_path_factory.mktemp("long") / "my café #1")
    observer = RecordingObserver()
    study = factory.storage
    shutil.copy(empty_database, study.root)

    def grow_and_measure(trial_count):
        for number in range(len(study.read_trials()), trial_count):
            on_front, pruned = number % 10 == 0, number % 10 > 5
            accuracy = 0.9 if pruned else 0.1 + number / (1000 if on_front else 2000)
            factory.add_scored_trial(1 + number, accuracy, epochs=1 if pruned else EPOCHS)
            if number % 20 == 0:
                callback.on_progress(study)
        callback.on_progress(study)
        while callback._needs_sync or callback._busy_writer:
            time.sleep(0.01)
            callback.on_progress(study)
            assert observer.messages == []
        return [
            (p.memory_info().rss, p.num_fds()) for p in (psutil.Process(), *list_writer_processes())
        ]

    with pytest.MonkeyPatch.context() as patch, study.acquire_lock():
        patch.delenv("MLFLOW_TRACKING_URI", raising=False)
        disable_rate_limit(patch)
        callback = MlflowCallback(observer)  # reads the rate limit, so it comes after the patch
        early_usage, late_usage = grow_and_measure(22), grow_and_measure(200)
        start_time = time.process_time()
        for _ in range(100):
            callback.on_progress(study)
        idle_seconds = (time.process_time() - start_time) / 100
    callback._close_writer()
    return SimpleNamespace(
        factory=factory, early_usage=early_usage, late_usage=late_usage, idle_seconds=idle_seconds
    )

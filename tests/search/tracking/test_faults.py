"""Synchronization that is killed, runs out of disk space, or runs concurrently."""

import itertools
import os
import signal
import sqlite3
from contextlib import closing
from functools import partial

import pytest
import sqlalchemy

from lpsearch.search.tracking.store import TrackingStore

from ...support.mlflow_helpers import (
    SUMMARY_RUN,
    create_client,
    create_synchronizer,
    fetch_runs,
    get_artifact_path,
    run_forked,
    sync_runs,
)
from ...support.process_helpers import posix_only
from ...support.study_factory import StudyFactory

pytestmark = [pytest.mark.slow, posix_only]


def sync_until_killed(count, keywords, study):
    """Sync in a child that gets SIGKILL after `count` SQL statements starting with `keywords`.

    Return whether it was killed before it finished.
    """
    statements = itertools.count(1)

    def kill_at_count(connection, cursor, statement, *_):
        if statement.lstrip().startswith(keywords) and next(statements) == count:
            os.kill(os.getpid(), signal.SIGKILL)

    def sync_study():
        sqlalchemy.event.listen(sqlalchemy.Engine, "after_cursor_execute", kill_at_count)
        create_synchronizer(study).sync(60)

    (exit_code,) = run_forked(sync_study)
    assert exit_code in (0, -signal.SIGKILL)
    return exit_code != 0


def test_sync_recovers_from_kill_in_any_transaction(factory):
    study = factory.storage
    factory.add_scored_trial(1.0, 0.1)
    sync_runs(study)
    for count in itertools.count(1):
        trial = factory.add_scored_trial(1.0, 0.1 + count / 100)  # dominates the previous trial
        was_killed = sync_until_killed(count, ("INSERT", "UPDATE"), study)
        runs = sync_runs(study)
        assert runs.keys() == {*map(str, range(trial + 1)), SUMMARY_RUN}
        assert [n for n, run in runs.items() if run.data.tags.get("pareto") == "true"] == [
            f"{trial}"
        ]
        run = runs[f"{trial}"]
        assert run.data.metrics.keys() == runs["0"].data.metrics.keys()
        assert run.data.params.keys() == runs["0"].data.params.keys()
        assert len(create_client(study).get_metric_history(run.info.run_id, "loss")) == 4
        assert get_artifact_path(run, "model.safetensors").exists()
        if not was_killed:
            break
    assert count > 5


def test_kill_during_migration_leaves_database_unchanged(tmp_path):
    from mlflow.store.tracking.dbmodels.initial_models import Base

    factory = StudyFactory(tmp_path)
    factory.add_scored_trial(1.0, 0.4)
    Base.metadata.create_all(sqlalchemy.create_engine(TrackingStore(tmp_path).uri))
    with closing(sqlite3.connect(tmp_path / "mlflow.db")) as old, old:
        old.execute("INSERT INTO experiments VALUES (7, 'from long ago', '', 'active')")
    before = (tmp_path / "mlflow.db").read_bytes()
    assert sync_until_killed(10, "CREATE", factory.storage)
    assert (tmp_path / "mlflow.db").read_bytes() == before
    assert sync_runs(factory.storage).keys() == {"0", SUMMARY_RUN}
    assert create_client(factory.storage).get_experiment("7").name == "from long ago"


def test_concurrent_syncs_recover_from_kill_during_database_creation(tmp_path):
    factories = [StudyFactory(tmp_path, name) for name in ("one", "two")]
    for factory in factories:
        factory.add_random_trials(4)
    assert sync_until_killed(10, "CREATE", factories[0].storage)

    def sync_study(study):
        synchronizer = create_synchronizer(study)
        while not synchronizer.sync(seconds=0).is_complete:
            pass

    # Two per study, because `lpsearch ui` may sync a study that is running.
    assert (
        run_forked(*(partial(sync_study, factory.storage) for factory in factories * 2)) == [0] * 4
    )
    for factory in factories:
        assert fetch_runs(factory.storage).keys() == {"0", "1", "2", "3", SUMMARY_RUN}


def test_sync_recovers_from_full_disk(factory):
    import resource

    def sync_on_full_disk():
        size = (factory.storage.root / "mlflow.db").stat().st_size
        resource.setrlimit(resource.RLIMIT_FSIZE, (size, resource.RLIM_INFINITY))
        synchronizer = create_synchronizer(factory.storage)
        with pytest.raises(Exception, match=r"disk"):
            synchronizer.sync(60)
        resource.setrlimit(resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
        synchronizer.sync(60)

    factory.add_random_trials(3)
    assert run_forked(sync_on_full_disk) == [0]
    assert fetch_runs(factory.storage).keys() == {"0", "1", "2", SUMMARY_RUN}


def test_duplicate_run_from_retried_request_is_deleted(factory):
    factory.add_scored_trial(1.0, 0.4)
    factory.add_scored_trial(2.0, 0.3)
    run = sync_runs(factory.storage)["1"]
    create_client(factory.storage).create_run(
        run.info.experiment_id, run.info.start_time, run.data.tags
    )
    assert sync_runs(factory.storage).keys() == {"0", "1", SUMMARY_RUN}

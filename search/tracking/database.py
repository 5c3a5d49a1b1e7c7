"""Migration of `mlflow.db` to the installed MLflow version and to its current directory."""

import sqlite3
import zlib
from contextlib import closing

import mlflow
from filelock import FileLock
from mlflow.db import upgrade
from mlflow.store.tracking.sqlalchemy_store import SqlAlchemyStore

from ..storage.study_storage import STUDIES_DIRECTORY
from .store import TrackingStore

# Marks the experiment of a study in the database's own directory. Its value is the study's name.
LOCAL_STUDY_TAG = "lpsearch.beside"
MLFLOW_VERSION_HASH = zlib.crc32(mlflow.__version__.encode()) >> 1  # fits SQLite's `user_version`
IN_MEMORY_DATABASE = "file:lpsearch-migration?mode=memory&cache=shared"


def prepare_database(store: TrackingStore) -> None:
    """Create or migrate the `mlflow.db` of `store`, and update its artifact paths if it moved."""
    with (
        FileLock(store.root / STUDIES_DIRECTORY / ".mlflow.lock"),
        closing(sqlite3.connect(store.default_database, timeout=20)) as database,
    ):
        if database.execute("PRAGMA user_version").fetchone() != (MLFLOW_VERSION_HASH,):
            _migrate_schema(database, store)
        _relocate_artifacts(database, store)


def _migrate_schema(database: sqlite3.Connection, store: TrackingStore) -> None:
    """Migrate a copy and restore it in one transaction: MLflow cannot open a partial migration."""
    with closing(sqlite3.connect(IN_MEMORY_DATABASE, uri=True)) as copy:
        database.backup(copy)
        copy_uri = f"sqlite:///{IN_MEMORY_DATABASE}&uri=true"
        if copy.execute("SELECT 1 FROM sqlite_master").fetchall():
            upgrade.main([copy_uri], standalone_mode=False)
        SqlAlchemyStore(copy_uri, store.default_artifact_root)
        copy.execute(f"PRAGMA user_version = {MLFLOW_VERSION_HASH}")
        copy.backup(database)


def _relocate_artifacts(database: sqlite3.Connection, store: TrackingStore) -> None:
    """MLflow stores absolute paths, which in a copied project point to the original's files."""
    experiments = database.execute(
        "SELECT experiment_id, artifact_location, value"
        " FROM experiments JOIN experiment_tags USING (experiment_id) WHERE key = ?",
        [LOCAL_STUDY_TAG],
    )
    moves = [
        (store.get_artifact_uri(study_name), experiment_id)
        for experiment_id, location, study_name in experiments.fetchall()
        if location != store.get_artifact_uri(study_name)
    ]
    with database:
        database.executemany(
            "UPDATE experiments SET artifact_location = ? WHERE experiment_id = ?", moves
        )
        database.executemany(
            "UPDATE runs SET artifact_uri = ? || '/' || run_uuid || '/artifacts'"
            " WHERE experiment_id = ?",
            moves,
        )
        database.executemany(
            "UPDATE logged_models"
            " SET artifact_location = ? || '/models/' || model_id || '/artifacts'"
            " WHERE experiment_id = ?",
            moves,
        )

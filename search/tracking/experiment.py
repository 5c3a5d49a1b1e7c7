"""Lookup and creation of a study's MLflow experiment."""

import re

from mlflow import MlflowClient, MlflowException
from mlflow.entities import Experiment, ViewType

from ...pipelines.utils.serialization import compute_digest
from ..storage.study_storage import StudyStorage
from .database import LOCAL_STUDY_TAG
from .store import TrackingStore
from .view import VIEW_TAG, build_description, build_pareto_view

STUDY_TAG = "lpsearch.study"
DESCRIPTION_TAG = "mlflow.note.content"
KIND_TAG, EXPERIMENT_KIND = "mlflow.experimentKind", "custom_model_development"


def compute_study_id(store: TrackingStore, study: StudyStorage) -> str:
    """Return the `STUDY_TAG` value of `study`. In a shared `store`, a copy gets a different one."""
    location = None
    if not store.is_default:  # the inode differs in a copy, but not between hosts that mount it
        location = study.directory.stat().st_ino, store.get_artifact_uri(study.name)
    return compute_digest([study.name, study.plan.created_at, location])


def open_experiment(
    client: MlflowClient, store: TrackingStore, study: StudyStorage, study_id: str
) -> Experiment:
    """Return the experiment in `store` tagged `study_id`, restored or created for `study`."""
    query = f"tags.`{STUDY_TAG}` = '{study_id}'"
    if matches := client.search_experiments(ViewType.ALL, filter_string=query):
        experiment = min(matches, key=lambda match: match.creation_time or 0)
        _restore_if_deleted(client, experiment)
        if VIEW_TAG not in experiment.tags:
            view = build_pareto_view(study.plan)
            client.set_experiment_tag(experiment.experiment_id, VIEW_TAG, view)
        return experiment

    tags = {STUDY_TAG: study_id, VIEW_TAG: build_pareto_view(study.plan)}
    tags[KIND_TAG] = EXPERIMENT_KIND
    if store.is_default:
        tags[LOCAL_STUDY_TAG] = study.name
        _delete_replaced_experiment(client, study.name)
    artifact_uri = store.get_artifact_uri(study.name)
    name = qualify_name(store, study.name)
    try:
        experiment_id = client.create_experiment(name, artifact_uri, tags)
    except MlflowException as error:
        if error.error_code != "RESOURCE_ALREADY_EXISTS":
            raise
        experiment_id = client.create_experiment(f"{name}-{study_id[:6]}", artifact_uri, tags)
    return client.get_experiment(experiment_id)


def update_description(client: MlflowClient, experiment: Experiment, chart_run_id: str) -> None:
    """Set `DESCRIPTION_TAG` to links to the run `chart_run_id`, unless the user has edited it."""
    description = build_description(experiment.experiment_id, chart_run_id)
    current = experiment.tags.get(DESCRIPTION_TAG, "")
    with_new_run = re.sub(r"(?<=/runs/)\w+", chart_run_id, current)
    if current != description and with_new_run in ("", description):
        client.set_experiment_tag(experiment.experiment_id, DESCRIPTION_TAG, description)


def qualify_name(store: TrackingStore, name: str) -> str:
    """Return the experiment name for `name`. On Databricks it is a path in the user's workspace."""
    if not store.uri.startswith("databricks"):
        return name
    from databricks.sdk import WorkspaceClient

    profile = store.uri.partition("://")[2].partition(":")[0] or None
    return f"/Users/{WorkspaceClient(profile=profile).current_user.me().user_name}/{name}"


def open_named_experiment(client: MlflowClient, store: TrackingStore, name: str) -> str:
    """Return the id of the experiment `name` in `store`, restored or created if necessary."""
    if experiment := client.get_experiment_by_name(name := qualify_name(store, name)):
        _restore_if_deleted(client, experiment)
        return experiment.experiment_id
    location = store.default_artifact_root if store.is_database else None
    return client.create_experiment(name, location, {KIND_TAG: EXPERIMENT_KIND})


def _delete_replaced_experiment(client: MlflowClient, study_name: str) -> None:
    """Delete the experiment of an earlier study in the same directory, to free its name."""
    old = client.get_experiment_by_name(study_name)
    if old and old.tags.get(LOCAL_STUDY_TAG) == study_name:
        # A deleted experiment still reserves its name, and only an active one can be renamed.
        _restore_if_deleted(client, old)
        client.rename_experiment(old.experiment_id, f"{old.name} (replaced, {old.experiment_id})")
        client.delete_experiment(old.experiment_id)


def _restore_if_deleted(client: MlflowClient, experiment: Experiment) -> None:
    if experiment.lifecycle_stage == "deleted":
        client.restore_experiment(experiment.experiment_id)

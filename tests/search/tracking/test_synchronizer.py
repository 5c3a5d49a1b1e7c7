"""The content of runs, and how it follows changes to a study's records and directory."""

import json
import shutil
from pathlib import Path

import pytest
from msgspec.structs import replace

from lpsearch.search.analysis.results import load_results
from lpsearch.search.reporting.front_image import get_chart_path
from lpsearch.search.storage.schema import FailureRecord
from lpsearch.search.storage.study_storage import StudyStorage
from lpsearch.search.tracking.entries import SIZE_CURVE_METRIC, RunEntryBuilder
from lpsearch.search.tracking.runs import RunRepository, RunState
from lpsearch.search.tracking.store import TrackingStore
from lpsearch.search.tracking.view import VIEW_TAG

from ...support.mlflow_helpers import (
    SUMMARY_RUN,
    create_client,
    create_synchronizer,
    fetch_runs,
    get_artifact_path,
    run_mlflow_gc,
    sync_runs,
)
from ...support.study_factory import EPOCHS, TARGET, StudyFactory

pytestmark = pytest.mark.slow


def load_front_table(study, runs):
    table = create_client(study).load_table(runs[SUMMARY_RUN].info.experiment_id, "front.json")
    return list(zip(table["model"], table["energy_mj"], strict=True))


def fetch_curve(study, run, key):
    points = create_client(study).get_metric_history(run.info.run_id, key)
    return sorted((point.step, point.value) for point in points)


def snapshot_files(directory):
    files = (file for file in directory.rglob("*") if file.is_file() and file.suffix != ".lock")
    return {file: (file.stat().st_mtime_ns, file.read_bytes()) for file in files}


def test_run_has_params_curves_metrics_and_weights(factory):
    study = factory.storage
    factory.add_scored_trial(2.0, 0.4)
    run = sync_runs(study)["0"]
    (result,) = load_results(study)
    assert run.info.status == "FINISHED"
    assert run.data.params.keys() == {*result.config, "trial", "seed", "dtype", "input_size"}
    assert run.data.params.items() >= {("backbone", "csp"), ("sppf", "true"), ("trial", "0")}
    for key in "map50", "map50_95", "energy_mj", "latency_ms", "params", "epochs", "train_seconds":
        assert run.data.metrics[key] == getattr(result, key)
    assert run.data.tags.items() >= {
        ("energy_source", "estimate"),
        ("energy_device", TARGET.device),
        ("train_energy_source", "rapl"),
        ("pareto", "true"),
        ("synthetic", "true"),
    }
    assert fetch_curve(study, run, "map50_95") == [
        (e, 0.4 * e / EPOCHS) for e in range(1, EPOCHS + 1)
    ]
    weights = get_artifact_path(run, "model.safetensors")
    assert weights.is_relative_to(study.directory)
    assert weights.samefile(study.get_model_path(0) / "model.safetensors")
    assert not list(Path().rglob("mlruns"))


def test_run_names_its_dataset_once(factory):
    study = factory.storage
    factory.add_scored_trial(2.0, 0.4)
    sync_runs(study)
    factory.add_measurement(0, 3.0, precise=True)
    [logged] = sync_runs(study)["0"].inputs.dataset_inputs
    assert (logged.dataset.name, logged.dataset.digest) == ("none", "fingerprint")
    assert json.loads(logged.dataset.profile)["classes"] == ["a"]


def test_description_links_the_report_unless_the_user_wrote_one(factory):
    study, client, tag = factory.storage, create_client(factory.storage), "mlflow.note.content"
    factory.add_scored_trial(2.0, 0.4)
    for user_text in None, None, "Mine":
        run = sync_runs(study, draw_chart=True)[SUMMARY_RUN].info
        description = client.get_experiment(run.experiment_id).tags[tag]
        assert f"{run.run_id}/artifacts/report.html" in description
        client.delete_run(run.run_id)
        client.set_experiment_tag(run.experiment_id, tag, user_text or description)
    sync_runs(study)
    assert client.get_experiment(run.experiment_id).tags[tag] == "Mine"


def test_interval_is_logged_as_low_and_high_metrics(factory):
    factory.add_scored_trial(2.0, 0.4)
    (result,) = load_results(factory.storage)
    result = replace(result, map50_95_interval=(0.3, 0.5), test_map50_95_interval=(0.2, 0.6))
    metrics = RunEntryBuilder(factory.storage).build_entry(result).metrics
    assert {key: metrics[key][-1].value for key in metrics if "_low" in key or "_high" in key} == {
        "energy_low_mj": 1.8,
        "energy_high_mj": 2.2,
        "map50_95_low": 0.3,
        "map50_95_high": 0.5,
        "test_map50_95_low": 0.2,
        "test_map50_95_high": 0.6,
    }


def test_each_seed_of_ablation_row_has_own_run(factory):
    factory.add_trial()
    candidate = factory.storage.read_trials()[0].candidate
    for seed in 0, 1:
        trial = factory.storage.add_trial(candidate, {}, "base", seed)
        factory.storage.add_failure(FailureRecord(trial.number, "Diverged", began_training=True))
    assert sync_runs(factory.storage).keys() == {"base, seed 0", "base, seed 1"}


def test_early_stopped_trial_is_tagged_and_keeps_its_run_on_promotion(factory):
    study, synchronizer = factory.storage, create_synchronizer(factory.storage)
    trial = factory.add_scored_trial(2.0, 0.2, epochs=2)
    run = sync_runs(study, synchronizer)["0"]
    assert (run.info.status, run.data.tags["status"]) == ("FINISHED", "screened")
    assert run.data.metrics["epochs"] < EPOCHS
    assert not get_artifact_path(run, "").exists()

    factory.add_scored_trial(2.0, 0.4, trial)
    promoted = sync_runs(study, synchronizer)["0"]
    assert promoted.info.run_id == run.info.run_id
    assert (promoted.data.tags["status"], promoted.data.metrics["epochs"]) == ("finished", EPOCHS)
    assert [step for step, _ in fetch_curve(study, run, "loss")] == list(range(1, EPOCHS + 1))
    assert get_artifact_path(promoted, "model.safetensors").exists()


def test_failed_trial_has_no_score_and_unfinished_trial_has_no_run(factory):
    study, synchronizer = factory.storage, create_synchronizer(factory.storage)
    trial = factory.add_scored_trial(2.0, 0.4, epochs=2)
    factory.add_trial()
    sync_runs(study, synchronizer)
    study.add_failure(FailureRecord(trial, "Out of memory. " * 1000, began_training=True))
    (run,) = sync_runs(study, synchronizer).values()
    assert run.info.status == "FAILED"
    assert run.data.tags["error"].startswith("Out of memory.")
    assert "map50_95" not in run.data.metrics

    factory.add_scored_trial(2.0, 0.4, trial)
    run = sync_runs(study, synchronizer)["0"]
    assert (run.info.status, run.data.metrics["map50_95"]) == ("FINISHED", 0.4)
    assert "error" not in run.data.tags


def test_variant_has_own_run_and_file_and_trial_has_curves_and_weights(factory):
    study = factory.storage
    parent = factory.add_scored_trial(9.0, 0.1)
    trial = factory.add_scored_trial(
        4.0, 0.4, factory.add_trial_with_choices(parent=parent, width=0.5)
    )
    factory.add_variant(trial, 2.0, 0.2, 64)  # dominated
    factory.add_variant(trial, 1.0, 0.3, 64, "int8")
    runs = sync_runs(study)
    assert runs.keys() == {"0", "1", "1:64px:int8", SUMMARY_RUN}
    variant = runs["1:64px:int8"]
    assert variant.data.params.items() >= {("input_size", "64"), ("dtype", "int8"), ("trial", "1")}
    assert variant.data.tags["parent"] == "made-up/0"
    assert len({run.data.tags["mlflow.runColor"] for run in (variant, runs["1"])}) == 1
    assert [path.name for path in get_artifact_path(variant, "").iterdir()] == [
        "model.64px.int8.onnx"
    ]
    assert not variant.data.metrics.keys() & {"loss", SIZE_CURVE_METRIC}
    assert fetch_curve(study, variant, "map50_95") == [(0, 0.3)]
    assert fetch_curve(study, runs["1"], SIZE_CURVE_METRIC) == [(64, 0.2), (96, 0.4)]


def test_variant_file_is_logged_once_it_exists_and_other_runs_are_not_written(factory, monkeypatch):
    study, synchronizer = factory.storage, create_synchronizer(factory.storage)
    factory.add_variant(factory.add_scored_trial(4.0, 0.4), 2.0, 0.3, 64, has_file=False)
    run = sync_runs(study, synchronizer)["0:64px"]
    assert not get_artifact_path(run, "").exists()

    keys, write_run = [], RunRepository.write_run
    monkeypatch.setattr(
        RunRepository, "write_run", lambda *args: keys.append(args[1]) or write_run(*args)
    )
    (study.get_model_path(0) / "model.64px.onnx").write_text("graph")
    sync_runs(study, synchronizer)
    assert keys == ["made-up/0:64px"]
    assert get_artifact_path(run, "model.64px.onnx").read_text() == "graph"


def test_dominated_variant_keeps_a_run_that_an_earlier_version_logged(factory):
    study = factory.storage
    factory.add_variant(factory.add_scored_trial(4.0, 0.4), 2.0, 0.3, dtype="int8")
    trial, variant = load_results(study)
    factory.add_scored_trial(1.0, 0.5)
    experiment_id = sync_runs(study)["0"].info.experiment_id
    # That version logged no input size, and repeated the trial's loss curve.
    entry, trial_entry = map(RunEntryBuilder(study).build_entry, (variant, trial))
    del entry.params["input_size"]
    entry.metrics["loss"] = trial_entry.metrics["loss"]
    repository = RunRepository(create_client(study), experiment_id, is_local=True)
    repository.write_run(variant.model, entry, RunState("earlier", "FINISHED"))
    run_id = fetch_runs(study)["0:int8"].info.run_id

    run = sync_runs(study)["0:int8"]
    assert run.info.run_id == run_id
    assert (run.data.tags["pareto"], run.data.params["input_size"]) == ("false", "96")


def test_variant_of_baseline_is_named_by_its_model(factory):
    trial = factory.add_scored_trial(4.0, 0.4, factory.add_trial(row="base"))
    factory.add_variant(trial, 2.0, 0.3, 64)
    assert sync_runs(factory.storage).keys() == {"base, seed 0", "0:64px", SUMMARY_RUN}


def test_runs_follow_changes_to_front_measurements_and_variants(factory):
    study, synchronizer = factory.storage, create_synchronizer(factory.storage)

    def get_front_names(runs):
        return {name for name, run in runs.items() if run.data.tags.get("pareto") == "true"}

    factory.add_scored_trial(4.0, 0.3)
    first = sync_runs(study, synchronizer)
    assert get_front_names(first) == {"0"}

    factory.add_scored_trial(3.0, 0.4)
    factory.add_scored_trial(2.0, 0.39, trial=1, dtype="int8")
    runs = sync_runs(study, synchronizer)
    assert get_front_names(runs) == {"1", "1:int8"}
    assert runs["1:int8"].data.metrics["map50_95"] == 0.39
    assert get_artifact_path(runs["1:int8"], "model.int8.onnx").read_text() == "int8 weights of 1"
    assert load_front_table(study, runs) == [("made-up/1:int8", 2.0), ("made-up/1", 3.0)]

    factory.add_measurement(0, 1.5, precise=True)
    factory.add_measurement(1, 3.5, "int8", precise=True)
    runs = sync_runs(study, synchronizer)
    assert runs.keys() == {"0", "1", SUMMARY_RUN}
    assert get_front_names(runs) == {"0", "1"}
    assert runs["0"].info.run_id == first["0"].info.run_id
    assert runs["0"].data.metrics["energy_mj"] == 1.5
    assert load_front_table(study, runs) == [("made-up/0", 1.5), ("made-up/1", 3.0)]


def test_summary_run_has_current_chart_and_reports(factory):
    study, synchronizer = factory.storage, create_synchronizer(factory.storage)
    factory.add_scored_trial(1.0, 0.4)
    reports = {"report.html", "table.csv", "table.md", "table.tex", "figure.pdf"}
    for name in *reports, "notes.txt", "other.html":
        (study.directory / name).write_text("first")
    run = sync_runs(study, synchronizer, draw_chart=True)[SUMMARY_RUN]
    assert {f.name for f in get_artifact_path(run, "").iterdir()} == {
        *reports,
        "front.png",
        "front.json",
    }
    assert get_artifact_path(run, "front.png").read_bytes() == get_chart_path(study).read_bytes()

    (study.directory / "report.html").unlink()
    (study.directory / "report.html").write_text("second")
    assert (
        get_artifact_path(sync_runs(study, synchronizer)[SUMMARY_RUN], "report.html").read_text()
        == "second"
    )


def test_sync_without_changes_writes_nothing(factory):
    factory.add_random_trials(2)
    factory.add_failed_trial("Diverged")
    sync_runs(factory.storage, draw_chart=True)
    before = snapshot_files(factory.storage.root)
    sync_runs(factory.storage, draw_chart=True)
    assert snapshot_files(factory.storage.root) == before


def test_backlog_is_written_incrementally_with_front_first(factory):
    for accuracy in 0.1, 0.2, 0.3:
        factory.add_scored_trial(1.0, accuracy)
    synchronizer = create_synchronizer(factory.storage)
    while not synchronizer.sync(seconds=0).has_front:
        pass
    assert fetch_runs(factory.storage).keys() == {"2", SUMMARY_RUN}
    assert not synchronizer.sync(seconds=0).is_complete
    assert fetch_runs(factory.storage).keys() == {"0", "2", SUMMARY_RUN}


@pytest.mark.parametrize("deleted", ["run", "experiment", "artifacts", "view", "database"])
def test_deleted_data_is_restored(factory, deleted, empty_database):
    study = factory.storage
    synchronizer, client = create_synchronizer(study), create_client(study)
    factory.add_scored_trial(1.0, 0.4)
    factory.add_scored_trial(2.0, 0.3)
    info = sync_runs(study, synchronizer)["1"].info
    match deleted:
        case "run":
            client.delete_run(info.run_id)
        case "experiment":
            client.delete_experiment(info.experiment_id)
        case "artifacts":
            shutil.rmtree(study.directory / "artifacts")
        case "view":
            client.delete_experiment_tag(info.experiment_id, VIEW_TAG)
        case "database":
            (study.root / "mlflow.db").unlink()
    synchronizer.sync(60, recheck=deleted in ("run", "artifacts"))
    runs = fetch_runs(study)
    assert runs.keys() == {"0", "1", SUMMARY_RUN}
    assert get_artifact_path(runs["1"], "model.safetensors").exists()
    assert VIEW_TAG in client.get_experiment_by_name(study.name).tags


def test_recreated_study_gets_new_experiment(factory):
    factory.add_random_trials(2)
    sync_runs(factory.storage)
    shutil.rmtree(factory.storage.directory)
    replacement = StudyFactory(factory.storage.root)
    replacement.add_scored_trial(9.0, 0.123)
    runs = sync_runs(replacement.storage)
    assert runs.keys() == {"0", SUMMARY_RUN}
    assert runs["0"].data.metrics["map50_95"] == 0.123
    assert {e.name for e in create_client(replacement.storage).search_experiments()} == {
        "Default",
        "made-up",
    }


def test_moved_project_keeps_runs_and_weights_of_every_study(factory, tmp_path):
    other = StudyFactory(factory.storage.root, "other")
    for study_factory in factory, other:
        study_factory.add_scored_trial(1.0, 0.4)
    before = {
        study_factory.storage.name: sync_runs(study_factory.storage)["0"].info.run_id
        for study_factory in (factory, other)
    }
    root = factory.storage.root.rename(tmp_path / "moved é #2")
    sync_runs(StudyStorage(root, factory.storage.name))
    for name, run_id in before.items():
        run = fetch_runs(StudyStorage(root, name))["0"]
        assert run.info.run_id == run_id
        assert get_artifact_path(run, "model.safetensors").read_text() == "fp32 weights of 0"


@pytest.mark.parametrize("with_database", [True, False])
def test_copied_project_never_modifies_original(factory, tmp_path, with_database, empty_database):
    factory.add_scored_trial(1.0, 0.4)
    sync_runs(factory.storage)
    before = snapshot_files(factory.storage.root)
    copy = StudyStorage(
        shutil.copytree(factory.storage.root, tmp_path / "copy"), factory.storage.name
    )
    if not with_database:
        shutil.copy(empty_database, copy.root)
    (copy.directory / "notes.md").write_text("Only in the copy")
    run = sync_runs(copy)["0"]
    assert get_artifact_path(run, "model.safetensors").is_relative_to(copy.directory)

    create_client(copy).delete_experiment(run.info.experiment_id)
    run_mlflow_gc(TrackingStore(copy.root).uri, TrackingStore(copy.root).uri)
    assert not get_artifact_path(run, "model.safetensors").exists()
    assert (
        get_artifact_path(sync_runs(copy)["0"], "model.safetensors").read_text()
        == "fp32 weights of 0"
    )
    assert snapshot_files(factory.storage.root) == before


def test_foreign_experiments_and_runs_are_unchanged(factory):
    client = create_client(factory.storage)
    foreign_id = client.create_experiment(factory.storage.name)
    factory.add_scored_trial(1.0, 0.4)
    own_id = sync_runs(factory.storage)["0"].info.experiment_id
    assert client.search_runs([foreign_id]) == []
    assert client.get_experiment(foreign_id).lifecycle_stage == "active"

    client.set_terminated(client.create_run(own_id, run_name="mine").info.run_id)
    assert sync_runs(factory.storage).keys() == {"0", SUMMARY_RUN, "mine"}


def test_weights_are_copied_if_hard_link_fails(factory, monkeypatch):
    def raise_permission_error(*_):
        raise PermissionError

    monkeypatch.setattr(Path, "hardlink_to", raise_permission_error)
    factory.add_scored_trial(1.0, 0.4)
    weights = get_artifact_path(sync_runs(factory.storage)["0"], "model.safetensors")
    assert weights.read_text() == "fp32 weights of 0"


def test_custom_database_keeps_artifacts_in_study_directory(factory, monkeypatch):
    other = (factory.storage.root / "mlflow.db").rename("other.db").absolute()
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{other.as_posix()}")
    factory.add_scored_trial(1.0, 0.4)
    weights = get_artifact_path(sync_runs(factory.storage)["0"], "model.safetensors")
    assert weights.is_relative_to(factory.storage.directory)
    assert not (factory.storage.root / "mlflow.db").exists()

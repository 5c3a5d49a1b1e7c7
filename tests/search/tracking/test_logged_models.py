"""The front's MLflow models, loaded and run in a process that cannot import lpsearch."""

import json
import shutil
import subprocess
import sys

import pytest

from lpsearch import pipelines
from lpsearch.pipelines import Runtime
from lpsearch.pipelines.export.variants import ensure_model_file
from lpsearch.pipelines.models.deployment import DeploymentConfig
from lpsearch.pipelines.runtimes.registry import list_model_files
from lpsearch.search.storage.study_storage import StudyStorage
from lpsearch.search.tracking.logged_models import write_model_directory
from lpsearch.search.tracking.store import TrackingStore

from ...support.mlflow_helpers import create_client, sync_runs

PREDICT_SCRIPT = """
import json, sys
sys.modules["lpsearch"] = sys.modules["torch"] = None
import cv2, mlflow, numpy as np, pandas as pd
from pathlib import Path
tracking_uri, paths, uris = json.loads(sys.argv[1])
mlflow.set_tracking_uri(tracking_uri)
arrays = [cv2.imread(path, cv2.IMREAD_COLOR_RGB) for path in paths]
outputs = []
for model in [mlflow.pyfunc.load_model(uri) for uri in uris]:
    expected = model.predict(paths)
    contents = pd.DataFrame({"image": [Path(path).read_bytes() for path in paths]})
    for images in arrays, np.stack(arrays), np.stack(arrays).astype(np.int64), contents:
        pd.testing.assert_frame_equal(model.predict(images), expected)
    for image in arrays[0], paths[0]:
        pd.testing.assert_frame_equal(model.predict(image), expected[expected.image == 0])
    outputs.append(expected.values.tolist())
print(json.dumps(outputs))
"""


def assert_predicts_like_lpsearch(tracking_uri, models_by_uri, data):
    images = sorted((data / "images/val").iterdir())[:3]
    argument = json.dumps([tracking_uri, [*map(str, images)], [*models_by_uri]])
    outputs = json.loads(subprocess.check_output([sys.executable, "-c", PREDICT_SCRIPT, argument]))
    for rows, model in zip(outputs, models_by_uri.values(), strict=True):
        boxes = [
            [index, box.label, box.score, *box.xyxy]
            for index, prediction in enumerate(pipelines.predict(model, images))
            for box in prediction.boxes
        ]
        assert boxes
        assert rows == [pytest.approx(box, abs=0.06) for box in boxes]


def test_front_model_loads_by_run_after_the_project_has_moved(
    factory, trained_model, tiny_data, tmp_path
):
    for energy, score in (1.0, 0.5), (2.0, 0.1):
        directory = factory.storage.get_model_path(factory.add_scored_trial(energy, score))
        pipelines.resolve_onnx_path(trained_model).copy(directory / "model.onnx")
    sync_runs(factory.storage)
    study = StudyStorage(factory.storage.root.rename(tmp_path / "moved"), factory.storage.name)
    run = sync_runs(study)["0"].info
    [model] = create_client(study).search_logged_models([run.experiment_id])
    assert (model.source_run_id, model.status) == (run.run_id, "READY")
    uris = f"runs:/{run.run_id}/model", model.model_uri
    models_by_uri = dict.fromkeys(uris, trained_model)
    assert_predicts_like_lpsearch(TrackingStore(study.root).uri, models_by_uri, tiny_data)


def test_models_of_two_runtimes_load_in_one_process(trained_model, tiny_data, tmp_path):
    source, files = trained_model.copy(tmp_path / "trained"), {}
    for runtime in Runtime.ONNX_RUNTIME, Runtime.NCNN:
        files[str(tmp_path / runtime)] = ensure_model_file(
            source, DeploymentConfig(runtime=runtime)
        )
    for directory, file in files.items():
        write_model_directory(tmp_path / directory, list_model_files(file))
    assert_predicts_like_lpsearch(None, files, tiny_data)


def test_model_is_logged_once_its_file_exists_and_its_files_are_restored(factory):
    study, client = factory.storage, create_client(factory.storage)
    factory.add_scored_trial(1.0, 0.5)
    experiment_ids = [sync_runs(study)["0"].info.experiment_id]
    assert not client.search_logged_models(experiment_ids)
    (study.get_model_path(0) / "model.onnx").write_text("graph")
    for _ in range(2):
        sync_runs(study)
        [model] = client.search_logged_models(experiment_ids)
        path = study.directory / f"artifacts/models/{model.model_id}/artifacts/data/model.onnx"
        assert path.read_text() == "graph"
        shutil.rmtree(study.directory / "artifacts")


def test_server_without_logged_models_still_gets_the_runs(factory, monkeypatch):
    from mlflow import MlflowClient
    from mlflow.exceptions import MlflowException, get_error_code

    def raise_not_found(*_):
        raise MlflowException("No such endpoint", get_error_code(404))

    monkeypatch.setattr(MlflowClient, "search_logged_models", raise_not_found)
    factory.add_scored_trial(1.0, 0.5)
    (factory.storage.get_model_path(0) / "model.onnx").write_text("graph")
    assert sync_runs(factory.storage)["0"].info.status == "FINISHED"

"""The variants of a trained directory, at other input sizes and in INT8."""

import shutil

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lpsearch import pipelines, search
from lpsearch.blocks import InputError
from lpsearch.pipelines import DataChoice
from lpsearch.pipelines.data.input_shape import list_smaller_sizes
from lpsearch.pipelines.models.deployment import DeploymentConfig, parse_suffix
from lpsearch.pipelines.models.metadata import METADATA_FILE, TrainingRecord
from lpsearch.pipelines.models.precision import Precision
from lpsearch.pipelines.utils.serialization import read_record


@pytest.fixture(scope="module")
def multi_size_model(tiny_data, tmp_path_factory):
    """A model that was trained for 64 to 96 px, and the copy of the dataset that it used."""
    root = tmp_path_factory.mktemp("variants")
    data = shutil.copytree(tiny_data, root / "data")
    config = search.Config(set={"width": 0.5, "neck_width": 32, "min_image_size": 64})
    settings = search.Settings(data=DataChoice(str(data)), epochs=16, image_size=96, config=config)
    search.train_model("plain", root / "model", settings)
    return root / "model", data


@given(st.none() | st.integers(32, 8192), st.sampled_from(Precision))
def test_suffix_round_trips(size, precision):
    deployment = DeploymentConfig(size, precision)
    assert parse_suffix(deployment.suffix) == deployment


@pytest.mark.parametrize(
    "suffix", [":", ":160", ":int8:160px", ":fp16", ":0px", ":9000px", ":-1px"]
)
def test_invalid_suffix_is_named_in_the_error(suffix):
    with pytest.raises(InputError, match=suffix):
        parse_suffix(suffix)


@given(st.integers(32, 640), st.integers(32, 640))
def test_input_sizes_are_at_most_32_px_apart_and_independent_of_the_trained_size(low, high):
    low, high = sorted((low, high))
    sizes = list_smaller_sizes(high, low)
    assert all(0 <= b - a <= 32 for a, b in zip([low, *sizes], [*sizes, high], strict=True))
    assert sizes == [size for size in list_smaller_sizes(640, low) if size < high]


@pytest.mark.slow
@pytest.mark.parametrize("suffix", [":64px", ":80px", ":128px", ":80px:int8", ":int8"])
def test_variant_has_the_score_that_eval_gives_and_exports(multi_size_model, suffix, tmp_path):
    directory, data = multi_size_model
    path, deployment = search.find_model(f"{directory}{suffix}"), parse_suffix(suffix)
    export = pipelines.export_model(path, tmp_path)
    metadata, size = export.description, deployment.input_size or 96
    assert (metadata.shape.image_size, metadata.shape.width) == (size, size)
    assert metadata.dtype == deployment.precision
    assert export.check.is_within_tolerance or deployment.precision == Precision.INT8
    assessment = pipelines.score_model(tmp_path, *pipelines.load_split(DataChoice(str(data))))
    assert assessment.accuracy.map50_95 == pytest.approx(metadata.accuracy.map50_95, abs=1e-3)
    assert metadata.accuracy.map50_95 > 0.05


@pytest.mark.slow
def test_only_sizes_that_training_scored_are_available_without_the_dataset(multi_size_model):
    directory, data = multi_size_model
    training = read_record(directory / METADATA_FILE, TrainingRecord)
    assert list(training.size_accuracies) == [64, 80]
    assert search.find_model(f"{directory}:96px:fp32") == directory
    (directory / "model.64px.onnx").unlink(missing_ok=True)
    label_file = next(data.rglob("labels/**/*.txt"))
    content = label_file.read_text()
    try:
        label_file.write_text("0 0.5 0.5 0.1 0.1\n")
        assert search.find_model(f"{directory}:64px").is_file()
        with pytest.raises(InputError, match=r":48px must be scored .* have changed"):
            search.find_model(f"{directory}:48px")
    finally:
        label_file.write_text(content)


@pytest.mark.slow
def test_measure_reports_each_variant_at_its_own_size(multi_size_model):
    directory, _ = multi_size_model
    results = search.measure_models([f"{directory}{s}" for s in ("", ":80px", ":64px:int8")])
    assert [(r.input_size, r.dtype) for r in results] == [(96, "fp32"), (80, "fp32"), (64, "int8")]
    assert results[0].gflops > results[1].gflops > results[2].gflops


@pytest.mark.parametrize("name", ["plain:64px", "missing:64px"])
def test_only_trained_weights_have_variants(name):
    with pytest.raises(InputError, match=r"takes no suffix|Unknown model"):
        search.find_model(name)

import pytest

from lpsearch.pipelines import load_dataset
from lpsearch.pipelines.data.image_cache import cache_images
from lpsearch.pipelines.data.synthetic import get_synthetic_dataset

from ...support.training_jobs import build_job


@pytest.fixture(scope="module")
def data():
    return cache_images(load_dataset(get_synthetic_dataset(train=32, val=8)), [64])


@pytest.fixture
def job(data, tmp_path):
    return build_job(data, tmp_path / "model")

import os
from pathlib import Path

import pytest
from hypothesis import settings

from .support.sshd import sshd as sshd
from .support.system_packages import REQUIRE_OPTION
from .support.system_packages import chromium_path as chromium_path

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # before any test imports ONNX Runtime
os.environ["OMP_WAIT_POLICY"] = "PASSIVE"  # spinning threads would starve the tests beside them

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=30, database=None)
settings.load_profile("seeded")

SLOW_FIXTURES = {"chromium_path", "shared_data", "sshd", "trained_model"}


def pytest_addoption(parser):
    help_text = "fail, instead of skip, the tests that lack Chromium or OpenSSH"
    parser.addoption(REQUIRE_OPTION, action="store_true", help=help_text)


@pytest.hookimpl(tryfirst=True)  # before -m deselects
def pytest_collection_modifyitems(items):
    for item in items:
        if SLOW_FIXTURES.intersection(item.fixturenames):
            item.add_marker(pytest.mark.slow)


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("LPSEARCH_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session")
def shared_data():
    """Real datasets, which are not part of the repository."""
    directory = Path(__file__).parents[2] / "shared" / "data"
    if not directory.is_dir():
        pytest.skip("../shared/data is absent")
    return directory


@pytest.fixture(scope="session")
def tiny_data(private_cache):
    """A YOLO dataset of 192 training and 24 validation scenes."""
    from lpsearch.pipelines.data.synthetic import get_synthetic_dataset

    return get_synthetic_dataset(train=192, val=24)


@pytest.fixture(scope="session")
def trained_model(tiny_data, tmp_path_factory):
    """The directory of a small detector that has learned to find some of those shapes."""
    from lpsearch.pipelines import DataChoice
    from lpsearch.search import Config, Settings, train_model

    directory = tmp_path_factory.mktemp("trained")
    config = Config(set={"width": 0.5, "neck_width": 32})
    data = DataChoice(str(tiny_data))
    train_model(
        "plain",
        directory,
        Settings(
            data=data, epochs=20, image_size=96, config=config, root=tmp_path_factory.mktemp("root")
        ),
    )
    return directory

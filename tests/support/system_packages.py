"""Programs that some tests need and pip cannot install."""

import os
import shutil

import pytest

REQUIRE_OPTION = "--require-system-packages"


def find_program(config, names, package):
    """The path of the first of `names` that is installed.

    Without one, the test skips and names the Debian `package`, or fails under `REQUIRE_OPTION`.
    """
    search_path = os.pathsep.join([*os.get_exec_path(), "/usr/sbin"])
    for name in names:
        if path := shutil.which(name, path=search_path):
            return path
    end_test = pytest.fail if config.getoption(REQUIRE_OPTION) else pytest.skip
    return end_test(f"{names[0]} is not installed: install the package {package}")


@pytest.fixture(scope="session")
def chromium_path(pytestconfig):
    return find_program(pytestconfig, ["chromium", "chromium-browser"], "chromium")

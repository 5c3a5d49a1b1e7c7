"""scripts/create_venv.sh, which every make target runs first."""

import os
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from packaging.specifiers import SpecifierSet

ROOT = Path(__file__).parents[1]
VERSION = (ROOT / ".python-version").read_text().strip()
INTERPRETER = Path(sys._base_executable)

pytestmark = pytest.mark.skipif(os.name != "posix", reason="runs a shell script")


def write_script(path, body):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)


@pytest.fixture
def bin_directory(tmp_path):
    """The whole PATH of the script. Its `python3` has a version that lpsearch does not support."""
    directory = tmp_path / "bin"
    write_script(directory / "python3", "echo 3.99")
    for name in "cat", "dirname", "rm", "tr":
        (directory / name).symlink_to(shutil.which(name))
    return directory


@pytest.fixture
def checkout(tmp_path):
    directory = tmp_path / "my checkout"
    shutil.copytree(ROOT / "scripts", directory / "scripts")
    shutil.copy(ROOT / ".python-version", directory)
    return directory


def create_venv(checkout, bin_directory):
    command = [shutil.which("sh"), checkout / "scripts/create_venv.sh"]
    return subprocess.run(command, env={"PATH": bin_directory}, capture_output=True, text=True)


def get_venv_pip_version(checkout):
    command = [checkout / ".venv/bin/python", "-m", "pip", "--version"]
    return subprocess.check_output(command, text=True).strip()


def test_missing_interpreter_gives_one_line_and_keeps_the_venv(checkout, bin_directory):
    write_script(checkout / ".venv/bin/python", "echo 3.99")
    process = create_venv(checkout, bin_directory)
    assert process.returncode == 1
    [line] = process.stderr.splitlines()
    assert f"needs Python {VERSION}" in line and "uv" in line
    assert (checkout / ".venv/bin/python").exists()


@pytest.mark.slow
def test_venv_is_rebuilt_only_for_another_interpreter_or_checkout(checkout, bin_directory):
    (bin_directory / f"python{VERSION}").symlink_to(INTERPRETER)
    write_script(checkout / ".venv/bin/python", "echo 3.99")
    assert create_venv(checkout, bin_directory).returncode == 0
    assert get_venv_pip_version(checkout).endswith(f"(python {VERSION})")

    (checkout / ".venv/installed").touch()
    (checkout / ".venv/checkout").unlink()  # as in a .venv that the user created
    assert create_venv(checkout, bin_directory).stderr == ""
    assert (checkout / ".venv/installed").exists()

    moved = checkout.rename(checkout.with_name("moved"))
    assert create_venv(moved, bin_directory).returncode == 0
    assert not (moved / ".venv/installed").exists()


@pytest.mark.slow
def test_missing_interpreter_is_fetched_through_uv(checkout, bin_directory, tmp_path):
    """uv is faked, as the real one would download an interpreter."""
    write_script(
        bin_directory / "uv",
        f"""case "$*" in
          "python install"*{VERSION}) : >"{tmp_path}/fetched" ;;
          "python find"*{VERSION}) [ -e "{tmp_path}/fetched" ] && echo "{INTERPRETER}" ;;
          *) exit 2 ;;
        esac""",
    )
    assert create_venv(checkout, bin_directory).returncode == 0
    assert get_venv_pip_version(checkout).endswith(f"(python {VERSION})")


def test_pyproject_names_the_same_python_version():
    pyproject = tomllib.loads((ROOT / "pyproject.toml").read_text())
    assert VERSION in SpecifierSet(pyproject["project"]["requires-python"])
    assert pyproject["tool"]["pyright"]["pythonVersion"] == VERSION
    assert pyproject["tool"]["ruff"]["target-version"] == f"py{VERSION.replace('.', '')}"

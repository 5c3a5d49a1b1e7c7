"""MLflow models, which `mlflow.pyfunc.load_model` runs without lpsearch."""

import platform
from collections.abc import Sequence
from functools import cache
from pathlib import Path

import mlflow
import yaml

from ...pipelines.export.script import assemble_script
from ...pipelines.runtimes.registry import RUNTIMES, Runtime, get_file_runtime
from ...pipelines.utils.serialization import compute_digest
from .files import link_or_copy

MODEL_NAME = "model"  # as in runs:/RUN_ID/model
CONFIG_FILE, CODE_DIRECTORY, DATA_DIRECTORY = "MLmodel", "code", "data"
LOADER_SOURCE = Path(__file__).with_name("pyfunc_detector.py")


def write_model_directory(directory: Path, files: Sequence[Path]) -> None:
    """Write an MLflow model to `directory`, with its `CONFIG_FILE` last.

    Args:
        directory: The output directory.
        files: The file that the runtime opens, and then those that it reads with that one.
    """
    runtime = get_file_runtime(files[0])
    source = _assemble_loader(runtime)
    # MLflow imports loaders by name, so those of two runtimes or versions need different names.
    module = f"lpsearch_detector_{compute_digest(source)}"
    (directory / CODE_DIRECTORY).mkdir(parents=True, exist_ok=True)
    for file in files:
        link_or_copy(file, directory / DATA_DIRECTORY / file.name)
    packages = "mlflow", "opencv-python-headless", RUNTIMES[runtime].package
    python = platform.python_version()
    flavor = {
        "loader_module": module,
        "code": CODE_DIRECTORY,
        "data": f"{DATA_DIRECTORY}/{files[0].name}",
        "python_version": python,
        "env": {"virtualenv": "python_env.yaml"},
    }
    contents = {
        f"{CODE_DIRECTORY}/{module}.py": source,
        "requirements.txt": "".join(f"{package}\n" for package in packages),
        "python_env.yaml": yaml.dump({"python": python, "dependencies": ["-r requirements.txt"]}),
        CONFIG_FILE: yaml.dump(
            {"flavors": {"python_function": flavor}, "mlflow_version": mlflow.__version__}
        ),
    }
    for name, text in contents.items():
        (directory / name).write_bytes(text.encode())


@cache
def _assemble_loader(runtime: Runtime) -> str:
    return assemble_script(runtime, LOADER_SOURCE)

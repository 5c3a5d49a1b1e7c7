"""The server side of an ssh target: JSON-lines RPC to a `BenchmarkRunner`, on stdin and stdout."""

from __future__ import annotations

import base64
import json
import shutil
import sys
from pathlib import Path
from typing import Any

from ....blocks.errors import InputError
from .benchmark_runner import BenchmarkRunner

# Distinguishes responses from the output of login scripts and libraries.
RESPONSE_PREFIX = "lpsearch-response "


class Agent:
    """Serves the requests of a `RemoteBenchmarkRunner`, and keeps its uploads in `directory`."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._uploads: list[Path] = []

    def open_runner(self, *arguments: Any) -> None:
        """Create the `BenchmarkRunner` from its constructor's `arguments`."""
        try:
            self._runner = BenchmarkRunner(*arguments)
        except ImportError as error:
            raise InputError(
                f"{sys.executable} cannot import {error.name or error}. On the target, run: "
                "pip install numpy onnxruntime. Or select another interpreter: "
                "--target ssh://user@host/~/venv/bin/python"
            ) from error

    def store_files(self, contents: dict[str, str]) -> str:
        """Write the base64 `contents`, by name, to a new directory. Return the first one's path."""
        self._uploads.append(directory := self._directory / str(len(self._uploads)))
        directory.mkdir()
        for name, content in contents.items():
            (directory / name).write_bytes(base64.b64decode(content))
        return str(directory / next(iter(contents)))

    def unload_all(self) -> None:
        """Release the runner's workloads, and delete the stored files."""
        self._runner.unload_all()
        while self._uploads:
            shutil.rmtree(self._uploads.pop())

    def serve_requests(self) -> None:
        """Respond to each `[method, *arguments]` line of stdin, until end of file."""
        for line in sys.stdin:
            name, *arguments = json.loads(line)
            try:
                method = getattr(self, name, None) or getattr(self._runner, name)
                response = {"value": method(*arguments)}
            except InputError as error:
                response = {"error": str(error)}
            print(f"\n{RESPONSE_PREFIX}{json.dumps(response)}", flush=True)

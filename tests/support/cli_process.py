"""Runs the `lpsearch` command in a subprocess or in this process."""

import json
import subprocess
import sys

from click.testing import CliRunner

from lpsearch.cli.main import main

COMMAND = [sys.executable, "-P", "-m", "lpsearch.cli"]


def run_cli(directory, *arguments, exit_code=0):
    """Run `lpsearch` in `directory`, assert its `exit_code`, and return the `CompletedProcess`."""
    process = subprocess.run(
        [*COMMAND, *map(str, arguments)], cwd=directory, capture_output=True, text=True
    )
    assert process.returncode == exit_code, process.stderr
    assert "nanobind" not in process.stderr  # its leak report at exit would obscure the result
    return process


def invoke_cli(*arguments, exit_code=0):
    """Run `lpsearch` in this process, assert its `exit_code`, and return click's result."""
    result = CliRunner().invoke(main, [*map(str, arguments)], catch_exceptions=False)
    assert result.exit_code == exit_code, result.output
    return result


def invoke_json(*arguments):
    """Like `invoke_cli` with `--json`, but return the parsed output."""
    return json.loads(invoke_cli(*arguments, "--json").stdout)

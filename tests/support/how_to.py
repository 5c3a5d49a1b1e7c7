"""Runs the code blocks of a section of docs/how-to.md."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

from .cli_process import COMMAND

PAGE = Path(__file__).parents[2] / "docs" / "how-to.md"
PROGRAMS = {"lpsearch": COMMAND, "python": [sys.executable]}


def run_how_to(title, directory, data, substitutions):
    """Return all output. A substitute may be a function of the output so far."""
    shutil.make_archive(directory / "photos", "zip", data)
    shutil.copy(next(data.glob("images/val/*")), directory / "photo.jpg")
    section = PAGE.read_text(encoding="utf-8").split(f"\n## {title}")[1].split("\n## ")[0]
    assert all(text in section for text in substitutions)
    output = ""
    for language, block in re.findall(r"```(\w+)\n(.*?)```", section, re.DOTALL):
        for text, substitute in substitutions.items():
            if text in block:
                block = block.replace(
                    text, substitute(output) if callable(substitute) else substitute
                )
        if file := re.match(r"# (\S+)\n", block):
            (directory / file[1]).write_text(block)
        elif language == "python":
            output += _run_command(["python", "-c", block], directory)
        else:
            output += "".join(
                _run_command(shlex.split(line), directory) for line in block.splitlines()
            )
    return output


def _run_command(arguments, directory):
    command = [*PROGRAMS[arguments[0]], *arguments[1:]]
    one_core = os.environ | {"LOKY_MAX_CPU_COUNT": "1"}  # a second worker only adds start-up here
    process = subprocess.run(
        command, cwd=directory, env=one_core, capture_output=True, text=True, timeout=600
    )
    assert process.returncode == 0, process.stderr
    assert "Warning" not in process.stderr
    return process.stdout + process.stderr

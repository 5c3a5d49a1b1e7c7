"""This machine's cores, memory, environment variables and Python installation."""

import functools
import os
import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from importlib import metadata
from pathlib import Path, PurePosixPath

import psutil

from ...blocks.errors import InputError
from .formatting import format_command


@functools.cache
def get_core_count() -> int:
    """Return the physical core count, capped by CPU affinity and the container's quota."""
    import joblib

    allowed = joblib.cpu_count()
    return min(allowed, psutil.cpu_count(logical=False) or allowed)


def get_memory_limit(root: Path = Path("/")) -> int:
    """Return the usable memory in bytes: the total, capped by the cgroups found under `root`."""
    limits = [psutil.virtual_memory().total]
    for file in _iter_memory_limit_files(root):
        with suppress(OSError, ValueError):  # the file is absent, or contains "max"
            limits.append(int(file.read_text()))
    return min(limits)


def _iter_memory_limit_files(root: Path) -> Iterator[Path]:
    """The limit files of this process's cgroup and its ancestors, in cgroup v1 or v2."""
    memberships = root / "proc/self/cgroup"
    for line in memberships.read_text().splitlines() if memberships.exists() else ():
        _, controllers, name = line.split(":", 2)
        group = PurePosixPath(name.lstrip("/"))
        for level in group, *group.parents:
            if not controllers:
                yield root / "sys/fs/cgroup" / level / "memory.max"
            elif "memory" in controllers.split(","):
                yield root / "sys/fs/cgroup/memory" / level / "memory.limit_in_bytes"


def get_positive_env_number(variable: str, default: float) -> float:
    """Return the environment `variable`, or `default`. Raises `InputError` unless it is > 0."""
    text = os.environ.get(variable) or default
    with suppress(ValueError):
        if (number := float(text)) > 0:
            return number
    raise InputError(f"{variable} must be a number above 0, not {text!r}.")


def format_pip_command(*packages: str, options: Sequence[str] = ()) -> str:
    """Return a shell command that installs `packages` in the ranges that lpsearch requires.

    It names this interpreter, because `make study` runs without activating its environment.
    """
    requirements = (line.partition(";")[0] for line in metadata.requires("lpsearch") or ())
    by_name = {re.split(r"[^\w.-]", line, maxsplit=1)[0]: line for line in requirements}
    specifiers = [by_name[package] for package in packages]
    return format_command([sys.executable, "-m", "pip", "install", *specifiers, *options])

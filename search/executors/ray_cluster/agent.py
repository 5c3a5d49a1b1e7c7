"""The Ray actor on each node. Ray kills it when the coordinator exits, and its workers follow."""

import hashlib
import os
import platform
import shutil
import socket
from collections.abc import Mapping, Sequence
from concurrent.futures import wait
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from ....pipelines.utils.filesystem import get_cache_directory
from ....pipelines.utils.system import get_memory_limit
from ..job import Job, Outcome
from ..local import LocalExecutor
from ..resources import ResourceRequest, WorkerAllocation, allocate_workers

POLL_SECONDS = 0.5


class FileVersion(NamedTuple):
    """Changes whenever the file is written. The versions of several files sort in write order."""

    mtime_ns: int
    negative_size: int  # within one clock tick, a small marker file sorts after the file it commits
    inode: int


type FileVersions = dict[str, FileVersion]
"""The version of each file in a job's directory, by its path on the node."""


class JobStatus(NamedTuple):
    """A job's completed epochs, its files, and its outcome, which is None while it runs."""

    progress: float
    files: FileVersions
    outcome: Outcome | None


class _RelayedJob(Job[Outcome]):
    """Leaves its result pickled for the coordinator, so that the agent need not import torch."""

    def set_outcome(self, outcome: Outcome) -> None:
        self.set_result(outcome)


class NodeAgent:
    """Runs the coordinator's jobs on one node, and stores their files.

    A job is identified by its `directory`. Paths are strings, because the coordinator and the node
    may have different `Path` flavors.
    """

    def __init__(self) -> None:
        self._scratch_directory = _create_scratch_directory()
        self._jobs: dict[str, _RelayedJob] = {}  # by directory

    @staticmethod
    def get_software_version() -> str:
        """Return a hash of the source and the Python version, which must match for pickling."""
        root, packages = Path(__file__).parents[3], ("blocks", "pipelines", "search")
        files = (file for package in packages for file in (root / package).rglob("*.py"))
        source = "".join(sorted(file.read_text("utf-8") for file in files))
        digest = hashlib.sha256(source.encode()).hexdigest()[:8]
        return f"lpsearch {digest} on Python {'.'.join(platform.python_version_tuple()[:2])}"

    def get_directories(self) -> tuple[str, str]:
        """Return the scratch directory of this run, and the image cache, which persists."""
        image_cache = get_cache_directory("pixels").absolute()
        return self._scratch_directory.as_posix(), image_cache.as_posix()

    def start_executor(
        self,
        device: str,
        request: ResourceRequest,
        core_count: int,
        plugins: Sequence[str],
        env: Mapping[str, str],
    ) -> WorkerAllocation:
        """Create the node's executor, and return its allocation.

        Args:
            device: "cpu" or "cuda:0".
            request: Constraints on this node's worker count.
            core_count: Number of CPUs that the node declares to Ray.
            plugins: Paths of the plugin files on the node.
            env: Environment variables to set for the agent and its workers.
        """
        os.environ.update(env)
        gpu_bytes = []
        if device != "cpu":
            from ....pipelines.models.device import get_gpu_memory_sizes, select_device

            select_device(device)
            gpu_bytes = get_gpu_memory_sizes("cuda")
        allocation = allocate_workers(request, core_count, get_memory_limit(), gpu_bytes)
        self._executor = LocalExecutor(device, allocation, plugins)
        return allocation

    def has_file(self, path: str, size: int) -> bool:
        """Return whether `path` is a file of `size` bytes."""
        return Path(path).is_file() and Path(path).stat().st_size == size

    def write_chunk(self, path: str, offset: int, chunk: bytes, is_last: bool) -> None:
        """Append `chunk` to a temporary file, which `offset` 0 truncates and `is_last` renames."""
        temporary_path = self._scratch_directory / hashlib.sha256(path.encode()).hexdigest()
        with temporary_path.open("ab" if offset else "wb") as output:
            output.write(chunk)
        if is_last:
            Path(path).parent.mkdir(parents=True, exist_ok=True)
            shutil.move(temporary_path, path)

    def read_file(self, path: str) -> bytes | None:
        """Return the content of `path`, or None if it is not a file."""
        with suppress(FileNotFoundError, IsADirectoryError):
            return Path(path).read_bytes()
        return None

    def start_job(self, directory: str, subdirectories: Sequence[str], call: bytes) -> FileVersions:
        """Create `subdirectories`, queue the pickled `call`, and return the initial versions."""
        for subdirectory in subdirectories:
            Path(subdirectory).mkdir(parents=True, exist_ok=True)
        versions = _read_file_versions(directory)
        self._jobs[directory] = job = _RelayedJob()
        self._executor.enqueue(job, call)
        return versions

    def poll_job(self, directory: str) -> JobStatus:
        """Wait up to `POLL_SECONDS` for the job in `directory`, and return its status."""
        job = self._jobs[directory]
        outcome = job.result() if wait([job], POLL_SECONDS).done else None
        return JobStatus(job.progress, _read_file_versions(directory), outcome)

    def discard_job(self, directory: str) -> None:
        """Cancel the job in `directory` if it is still running, and delete its files."""
        if job := self._jobs.pop(directory, None):
            self._executor.cancel([job])
        shutil.rmtree(directory, ignore_errors=True)

    def pause_workers(self) -> None:
        """Block until every worker is paused."""
        self._executor.pause()

    def resume_workers(self) -> None:
        """Undo one call of `pause_workers`."""
        self._executor.resume()

    def close(self) -> None:
        """Terminate the workers, and delete the scratch directory."""
        if hasattr(self, "_executor"):
            self._executor.close()
        shutil.rmtree(self._scratch_directory, ignore_errors=True)


def _create_scratch_directory() -> Path:
    """Delete those of dead agents too. The path names the host, as nodes may share a home."""
    directory = (get_cache_directory("nodes") / socket.gethostname() / str(os.getpid())).absolute()
    for existing in directory.parent.glob("[0-9]*"):
        if existing == directory or not psutil.pid_exists(int(existing.name)):
            shutil.rmtree(existing, ignore_errors=True)
    directory.mkdir(parents=True)
    return directory


def _read_file_versions(directory: str) -> FileVersions:
    versions = {}
    for path in Path(directory).rglob("[!.]*"):  # temporary files are hidden
        with suppress(FileNotFoundError):  # the running job may delete it
            if path.is_file():
                stat, name = path.stat(), path.as_posix()
                versions[name] = FileVersion(stat.st_mtime_ns, -stat.st_size, stat.st_ino)
    return versions

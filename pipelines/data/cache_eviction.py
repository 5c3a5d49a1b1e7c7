"""Least-recently-used eviction for the cache of decoded images."""

import functools
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import filelock

from ..utils.filesystem import remove_temporary_files
from ..utils.system import get_positive_env_number

DEFAULT_CACHE_GB = 20.0
# Holds one lock per process that uses the dataset. Its mtime is the time of the last use.
USERS_DIRECTORY = ".users"


@contextmanager
def lock_cache_entry(directory: Path) -> Iterator[None]:
    """Lock the cache entry `directory` for writing, after evicting unused entries.

    The entry is protected from eviction until this process exits.
    """
    with filelock.FileLock(directory.parent / "lock"):
        (directory / USERS_DIRECTORY).mkdir(parents=True, exist_ok=True)
        _acquire_usage_lock(directory)
        os.utime(directory / USERS_DIRECTORY)
        _evict_unused_entries(directory.parent)
    with filelock.FileLock(directory / "lock"):
        remove_temporary_files(directory)
        yield


@functools.cache
def _acquire_usage_lock(directory: Path) -> filelock.BaseFileLock:
    """Mark `directory` as in use. The OS releases the lock when the process exits or is killed."""
    lock = filelock.FileLock(directory / USERS_DIRECTORY / uuid.uuid4().hex, thread_local=False)
    lock.acquire()
    return lock


def _evict_unused_entries(cache: Path) -> None:
    by_last_use = sorted(cache.glob(f"*/{USERS_DIRECTORY}"), key=lambda path: path.stat().st_mtime)
    sizes = {path.parent: _get_size(path.parent) for path in by_last_use if not _is_in_use(path)}
    total_bytes = sum(sizes.values())
    configured_bytes = 1e9 * get_positive_env_number("LPSEARCH_CACHE_GB", DEFAULT_CACHE_GB)
    max_bytes = min(configured_bytes, (total_bytes + shutil.disk_usage(cache).free) / 2)
    for directory, size in sizes.items():
        if total_bytes > max_bytes:
            shutil.rmtree(directory, ignore_errors=True)
            total_bytes -= size


def _is_in_use(users_directory: Path) -> bool:
    """Return whether a process holds a lock in `users_directory`, and delete stale locks."""
    last_use, is_locked = users_directory.stat(), False
    try:
        for path in list(users_directory.iterdir()):
            try:
                filelock.FileLock(path).acquire(blocking=False).lock.release()
                path.unlink(missing_ok=True)
            except filelock.Timeout:
                is_locked = True
        os.utime(users_directory, ns=(last_use.st_atime_ns, last_use.st_mtime_ns))
    except PermissionError:  # the entry belongs to another user
        return True
    return is_locked


def _get_size(directory: Path) -> int:
    return sum(path.stat().st_size for path in directory.iterdir() if path.is_file())

"""Atomic writes, locks, and the cache and scratch directories."""

import errno
import os
import shutil
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import platformdirs

from ...blocks.errors import InputError

TEMPORARY_FILE_PATTERN = ".*.????????.draft"
DISK_FULL_ERRNOS = errno.ENOSPC, errno.EDQUOT, errno.EFBIG
REPLACE_RETRY_DELAYS_S = tuple(0.01 * 2**attempt for attempt in range(9))  # 5.1 s in total


def get_cache_directory(kind: str) -> Path:
    """Return the cache's subdirectory `kind`, creating it. `LPSEARCH_CACHE` sets the root."""
    root = os.environ.get("LPSEARCH_CACHE") or platformdirs.user_cache_dir("lpsearch")
    directory = Path(root, kind)
    directory.mkdir(parents=True, exist_ok=True)
    return directory


def replace_with_retry(source: Path, destination: Path) -> None:
    """Rename the file or directory `source` to `destination`, atomically.

    Windows denies a rename while another process, such as a viewer or a virus scanner, has either
    path open. PermissionError is therefore raised only after `REPLACE_RETRY_DELAYS_S`.
    """
    for delay_s in REPLACE_RETRY_DELAYS_S:
        with suppress(PermissionError):
            source.replace(destination)
            return
        time.sleep(delay_s)
    source.replace(destination)


@contextmanager
def atomic_write(path: Path, durable: bool = False) -> Iterator[Path]:
    """Yield a temporary path, which is renamed to `path` if the block succeeds.

    With `durable`, the file and its directory are synced to disk, so it survives a power failure.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.draft")
    try:
        yield temporary_path
        if durable:
            _fsync(temporary_path, os.O_RDWR)
        replace_with_retry(temporary_path, path)
        if durable:
            with suppress(OSError):  # Windows cannot open a directory
                _fsync(path.parent, os.O_RDONLY)
    except OSError as error:
        if error.errno in DISK_FULL_ERRNOS:  # a failed write() has no file name
            error.filename = str(path)
        raise
    finally:
        temporary_path.unlink(missing_ok=True)


def _fsync(path: Path, flags: int) -> None:
    descriptor = os.open(path, flags)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def acquire_exclusive_lock(lock_path: Path, error_message: str) -> Iterator[None]:
    """Hold a file lock during the block. Raises `InputError(error_message)` if it is taken."""
    import filelock  # slow to import, and only writers need it

    try:
        lock = filelock.FileLock(lock_path).acquire(blocking=False)
    except filelock.Timeout as error:
        raise InputError(error_message) from error
    with lock:
        yield


def remove_temporary_files(directory: Path, recursive: bool = False) -> None:
    """Remove what a killed `atomic_write` left in `directory`. The caller must hold its lock."""
    find_files = directory.rglob if recursive else directory.glob
    for path in list(find_files(TEMPORARY_FILE_PATTERN)):
        path.unlink(missing_ok=True)


@contextmanager
def open_scratch_directory(directory: Path) -> Iterator[Path]:
    """Yield an empty subdirectory of `directory`, whose lock the caller must hold.

    Its name is fixed, so the next run removes what a killed process left.
    """
    scratch = directory / ".lpsearch-scratch"
    shutil.rmtree(scratch, ignore_errors=True)
    scratch.mkdir(exist_ok=True)
    try:
        yield scratch
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def is_disk_full_error(error: BaseException) -> bool:
    """Test `error` by its message, because libraries and workers wrap the original OSError."""
    return any(os.strerror(code) in str(error) for code in DISK_FULL_ERRNOS)

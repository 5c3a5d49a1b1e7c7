"""Writes output files without overwriting a file that lpsearch did not write, or that has changed.

Each output directory has a hidden, append-only manifest with the name and SHA-256 of every file
that lpsearch wrote there, as one JSON object per line.
"""

import functools
import hashlib
import json
import os
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from msgspec import Struct

from ...blocks.errors import InputError
from .filesystem import atomic_write, get_cache_directory
from .serialization import compute_digest, read_record

MANIFEST_NAME = ".lpsearch-outputs.jsonl"


class _CacheRecord(Struct):
    """The record that lpsearch kept in the cache before manifests existed. It is only read."""

    stamps: set[str]  # digests of each file's relative path, size and modification time


def _hash_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


class _Manifest:
    """The manifest of one directory."""

    def __init__(self, directory: Path) -> None:
        self._path = directory / MANIFEST_NAME
        self._hashes: dict[str, set[str]] = {}
        for line in self._path.read_bytes().splitlines() if self._path.is_file() else ():
            with suppress(ValueError, KeyError, TypeError):  # an interrupted append is incomplete
                entry = json.loads(line)
                self._hashes.setdefault(entry["name"], set()).add(entry["sha256"])

    def matches_file(self, path: Path) -> bool:
        hashes = self._hashes.get(path.name)
        return hashes is not None and path.is_file() and _hash_file(path) in hashes

    def add_entry(self, name: str, sha256: str) -> None:
        hashes = self._hashes.setdefault(name, set())
        if sha256 not in hashes:
            with self._path.open("ab") as file:
                # The leading newline terminates an incomplete entry.
                file.write(b"\n" + json.dumps({"name": name, "sha256": sha256}).encode())
            hashes.add(sha256)


def find_generated_files(paths: Iterable[Path]) -> set[Path]:
    """Return those of `paths` that lpsearch wrote and that have not changed since.

    The paths may be in any number of directories. Only files that a manifest names are read.
    """
    load_manifest = functools.cache(_Manifest)
    return {path for path in paths if load_manifest(path.parent).matches_file(path)}


class OutputWriter:
    """Writes files below `directory` and records them. Thread-safe.

    `flag` is the command-line option that error messages tell the user to change.
    """

    def __init__(self, directory: Path, flag: str) -> None:
        self._directory, self._flag = directory, flag
        self._load_manifest = functools.cache(_Manifest)
        self._lock = threading.Lock()

    def check_overwrite(self, path: Path) -> None:
        """Raise InputError if `path` exists and is not an unchanged output of lpsearch."""
        if not os.path.lexists(path):
            return
        with self._lock:
            manifest = self._load_manifest(path.parent)
        if path.is_symlink() or not (manifest.matches_file(path) or self._is_in_cache_record(path)):
            raise InputError(
                f"{path} would be overwritten, but lpsearch did not write it or it has changed "
                f"since. Choose another {self._flag}, or move that file."
            )

    @contextmanager
    def write_file(self, path: Path) -> Iterator[Path]:
        """Yield a temporary path, which replaces `path` if the block succeeds.

        Raises:
            InputError: `path` fails `check_overwrite` when the block ends.
        """
        with atomic_write(path) as temporary_path:
            yield temporary_path
            self.check_overwrite(path)
            sha256 = _hash_file(temporary_path)
            # Recorded before the rename, so that a kill leaves no output without an entry.
            with self._lock:
                self._load_manifest(path.parent).add_entry(path.name, sha256)

    def _is_in_cache_record(self, path: Path) -> bool:
        name, stat = path.relative_to(self._directory).as_posix(), path.stat()
        return (
            compute_digest([os.fsencode(name), stat.st_size, stat.st_mtime_ns])
            in self._cache_stamps
        )

    @functools.cached_property
    def _cache_stamps(self) -> set[str]:
        path = (
            get_cache_directory("written")
            / f"{compute_digest(os.fsencode(self._directory.resolve()))}.json"
        )
        return read_record(path, _CacheRecord).stamps if path.exists() else set()


@contextmanager
def open_output_directory(
    directory: Path, names: Iterable[str], flag: str = "--out"
) -> Iterator[OutputWriter]:
    """Yield a writer for `directory`, after checking that each of `names` in it may be written.

    Raises:
        InputError: A file would be overwritten, or the block raised OSError. It names `flag`.
    """
    writer = OutputWriter(directory, flag)
    try:
        for name in names:
            writer.check_overwrite(directory / name)
        yield writer
    except OSError as error:
        raise InputError(f"Cannot write to {directory}: {error}. Choose another {flag}.") from error

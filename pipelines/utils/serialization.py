"""Versioned JSON records, and stable digests of plain data."""

import hashlib
import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import msgspec

from ...blocks.errors import InputError
from .filesystem import atomic_write

FORMAT_VERSION = 2


class _Header(msgspec.Struct):
    format_version: int


def compute_digest(value: object) -> str:
    """Return 16 hex digits of the SHA-256 of `value` as JSON, with sorted keys."""
    return hashlib.sha256(msgspec.json.encode(value, order="deterministic")).hexdigest()[:16]


def check_format_version(version: int, path: Path) -> None:
    """Raise `InputError` if `version`, which was read from `path`, is newer than this code."""
    if version > FORMAT_VERSION:
        raise InputError(
            f"{path} has format version {version}, and this lpsearch reads up to "
            f"{FORMAT_VERSION}. Upgrade lpsearch."
        )


def build_corrupt_file_error(path: Path, error: Exception) -> InputError:
    """Return the error to raise when decoding `path` failed with `error`."""
    return InputError(f"{path} is damaged, or lpsearch did not write it: {error}")


def encode_record(record: msgspec.Struct) -> bytes:
    """Return `record` as a JSON object, with `format_version` added."""
    return msgspec.json.encode({"format_version": FORMAT_VERSION, **msgspec.to_builtins(record)})


def decode_record[T](content: bytes | str, record_type: type[T], path: Path) -> T:
    """Decode `content` as `record_type`. Fields that an older format lacks take their defaults.

    Raises:
        InputError: The content is corrupt or of a newer format. The message names `path`.
    """
    try:
        check_format_version(msgspec.json.decode(content, type=_Header).format_version, path)
        return msgspec.json.decode(content, type=record_type)
    except msgspec.DecodeError as error:
        raise build_corrupt_file_error(path, error) from error


def write_record(path: Path, record: msgspec.Struct) -> None:
    """Write `record` to `path` atomically and durably."""
    with atomic_write(path, durable=True) as temporary_path:
        temporary_path.write_bytes(msgspec.json.format(encode_record(record)))


def read_record[T](path: Path, record_type: type[T]) -> T:
    """Read `path` as `record_type`, with the errors of `decode_record`."""
    return decode_record(path.read_bytes(), record_type, path)


def compute_file_signature(paths: Iterable[Path]) -> str:
    """Return a digest that changes when a file of `paths`, or a directory's listing, changes."""
    entries = []
    for path in paths:
        with suppress(FileNotFoundError):
            stat = path.stat()
            entries.append((os.fsencode(path.name), stat.st_size, stat.st_mtime_ns))
    return compute_digest(entries)

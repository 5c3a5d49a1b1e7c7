"""Safe extraction of zip archives into the cache."""

import os
import shutil
import tempfile
import zipfile
import zlib
from contextlib import suppress
from pathlib import Path

from filelock import FileLock

from ...blocks.errors import InputError
from ..utils.filesystem import get_cache_directory, replace_with_retry
from ..utils.serialization import compute_digest
from . import limits
from .files import is_system_file
from .image_metadata import get_file_signature
from .path_names import parse_path

UTF8_NAME_FLAG = 0x800


def extract_archive(archive: Path) -> Path:
    """Extract `archive` into the cache, unless it is there and unchanged, and return its root.

    Raises:
        InputError: The archive is corrupt, exceeds a limit, or has a path outside its root.
    """
    cache = get_cache_directory("archives")
    directory = cache / compute_digest([os.fsencode(archive), get_file_signature(archive)])
    with FileLock(directory.with_suffix(".lock")):
        if not directory.exists():
            with tempfile.TemporaryDirectory(dir=cache) as scratch_directory:
                (temporary_path := Path(scratch_directory, "content")).mkdir()
                try:
                    _extract_members(archive, temporary_path)
                except (zipfile.BadZipFile, zlib.error, OSError, RuntimeError, EOFError) as error:
                    raise InputError(f"{archive} cannot be extracted: {error}") from error
                replace_with_retry(temporary_path, directory)
    # Skip a single top-level directory: its name is not a split, even if it is `test`.
    children = list(directory.iterdir())
    return children[0] if len(children) == 1 and children[0].is_dir() else directory


def _extract_members(archive: Path, directory: Path) -> None:
    with zipfile.ZipFile(archive) as zip_file:
        _check_size(archive, zip_file.infolist(), directory)
        for member in zip_file.infolist():
            name = member.filename
            if not member.flag_bits & UTF8_NAME_FLAG:  # macOS writes UTF-8 without the flag
                with suppress(UnicodeError):
                    name = name.encode("cp437").decode()
            path = parse_path(name)
            target = directory / path
            if ".." in path.parts or not target.is_relative_to(directory):
                raise InputError(f"{archive} has a member outside its root directory: {name}")
            if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
                method = f"compression method {member.compress_type}"
                raise InputError(f"{archive} uses the unsupported {method}. Extract it first.")
            if name.endswith(("/", "\\")) or any(map(is_system_file, path.parts)):
                continue
            target.parent.mkdir(parents=True, exist_ok=True)
            with zip_file.open(member) as content, target.open("wb") as output:  # never a symlink
                shutil.copyfileobj(content, output)


def _check_size(archive: Path, members: list[zipfile.ZipInfo], directory: Path) -> None:
    """Check the declared sizes, which are reliable: `zipfile` never inflates past them."""
    size = sum(member.file_size for member in members)
    max_size = max(limits.ZIP_RATIO_FLOOR_BYTES, limits.MAX_ZIP_RATIO * archive.stat().st_size)
    if len(members) > limits.MAX_ZIP_FILES or size > max_size:
        raise InputError(
            f"{archive} would extract to {len(members):,} files and {size:,} bytes. The limits are "
            f"{limits.MAX_ZIP_FILES:,} files and {limits.MAX_ZIP_RATIO} times the zip's size. If "
            "you trust it, extract it and pass the directory."
        )
    if size > shutil.disk_usage(directory).free:
        raise InputError(
            f"{archive} needs {size:,} bytes, more than is free in {directory.parents[1]}. "
            "Set LPSEARCH_CACHE to a directory on a larger disk."
        )

"""Directory traversal and file parsing, within the limits in `limits`."""

import codecs
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import cast
from xml.etree import ElementTree
from xml.parsers import expat

import msgspec
import yaml

from ...blocks.errors import InputError
from . import limits
from .dataset import Problem

SYSTEM_DIRECTORIES = {
    "__MACOSX",
    "@eaDir",
    "$RECYCLE.BIN",
    "System Volume Information",
    "lost+found",
}
NON_FINITE_NUMBER = re.compile(rb"(?<=[\s:,\[])-?(?:NaN|Infinity)(?=\s*[,\]}])")


class UnreadableFileError(InputError):
    """A file cannot be read or parsed. The loader skips it if few files are affected."""

    def __init__(self, file: Path, reason: str, line: int | None = None) -> None:
        super().__init__(file, reason, line)
        self.file, self.reason, self.line = file, reason, line

    def __str__(self) -> str:
        return str(Problem(str(self.file), self.line, self.reason))


class Element(ElementTree.Element):
    """An XML element with its line number."""

    line: int


def is_system_file(name: str) -> bool:
    """Return whether `name` is a hidden file or a directory of the operating system."""
    return name.startswith(".") or name in SYSTEM_DIRECTORIES


def iter_files(directory: Path, ancestors: tuple[Path, ...] = ()) -> Iterator[Path]:
    """Yield every file under `directory` in name order, following symlinks except in cycles.

    Args:
        directory: The root of the traversal.
        ancestors: The resolved directories that the recursion has entered.

    Raises:
        InputError: A directory cannot be listed, or is nested deeper than `MAX_DEPTH`.
    """
    if len(ancestors) > limits.MAX_DEPTH:
        raise InputError(f"{directory} is nested more than {limits.MAX_DEPTH} directories deep.")
    if (resolved := directory.resolve()) in ancestors:
        return
    try:
        entries = sorted(os.scandir(directory), key=lambda entry: entry.name)
    except OSError as error:
        raise UnreadableFileError(directory, f"cannot be listed: {error.strerror}") from error
    for entry in entries:
        if is_system_file(entry.name):
            continue
        if entry.is_symlink() and not Path(entry).exists():
            yield directory / entry.name  # a broken symlink is reported when it is read
        elif entry.is_dir():
            yield from iter_files(directory / entry.name, (*ancestors, resolved))
        elif entry.is_file():
            yield directory / entry.name


def read_bytes(file: Path, max_bytes: int) -> bytes:
    """Return the bytes of `file`. Raises UnreadableFileError if it exceeds `max_bytes`."""
    try:
        with file.open("rb", buffering=0) as stream:
            if (size := os.fstat(stream.fileno()).st_size) > max_bytes:
                raise UnreadableFileError(file, f"has {size:,} bytes; the limit is {max_bytes:,}")
            return stream.readall()
    except OSError as error:
        raise UnreadableFileError(file, f"cannot be read: {error.strerror}") from error


def read_text(file: Path, max_bytes: int = limits.MAX_TEXT_BYTES) -> str:
    """Return the UTF-8 text of `file`. Raises UnreadableFileError if it exceeds `max_bytes`."""
    try:
        return read_bytes(file, max_bytes).decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise UnreadableFileError(file, "is not UTF-8 text; save it as UTF-8") from error


def read_lines(file: Path) -> list[tuple[int, str]]:
    """Return the line number and stripped text of each nonblank line of `file`."""
    lines = enumerate(map(str.strip, read_text(file).splitlines()), start=1)
    return [(line_number, line) for line_number, line in lines if line]


def read_yaml(file: Path) -> object:
    """Parse `file`. All scalars are strings, so that `no` and `007` are valid class names."""
    try:
        return yaml.load(read_text(file, limits.MAX_YAML_BYTES), yaml.BaseLoader)
    except yaml.YAMLError as error:
        reason = " ".join(str(error).split())
        raise UnreadableFileError(file, f"is not valid YAML: {reason}") from error
    except RecursionError:
        raise UnreadableFileError(file, "is nested too deeply") from None


def read_json[T](file: Path, schema: type[T]) -> T:
    """Decode `file` as `schema`. Raises UnreadableFileError if it does not match."""
    content = read_bytes(file, limits.MAX_JSON_BYTES).removeprefix(codecs.BOM_UTF8)
    if b"NaN" in content or b"Infinity" in content:  # invalid JSON that Python's encoder writes
        content = NON_FINITE_NUMBER.sub(b"null", content)
    try:
        return msgspec.json.decode(content, type=schema, strict=False)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise UnreadableFileError(file, f"is not the expected UTF-8 JSON: {error}") from error
    except RecursionError:
        raise UnreadableFileError(file, "is nested too deeply") from None


def read_xml(file: Path) -> Element:
    """Return the root element of `file`. Raises UnreadableFileError, also for any entity."""
    content = read_bytes(file, limits.MAX_XML_BYTES).removeprefix(codecs.BOM_UTF8)
    markup = content.lstrip()  # expat rejects whitespace before the XML declaration
    line_offset = content.count(b"\n", 0, len(content) - len(markup))
    parser = expat.ParserCreate()
    builder = ElementTree.TreeBuilder(element_factory=Element)
    depth = 0

    def start_element(tag: str, attributes: dict[str, str]) -> None:
        nonlocal depth
        if (depth := depth + 1) > limits.MAX_DEPTH:
            raise ValueError(f"it is nested more than {limits.MAX_DEPTH} levels deep")
        cast(Element, builder.start(tag, attributes)).line = line_offset + parser.CurrentLineNumber

    def end_element(tag: str) -> None:
        nonlocal depth
        depth -= 1
        builder.end(tag)

    def reject_entity(*_: object) -> None:
        raise ValueError("it declares entities")

    parser.buffer_text = True
    parser.StartElementHandler, parser.EndElementHandler = start_element, end_element
    parser.CharacterDataHandler, parser.EntityDeclHandler = builder.data, reject_entity
    try:
        parser.Parse(markup, True)
    except (expat.ExpatError, ValueError, LookupError) as error:
        reason = expat.ErrorString(error.code) if isinstance(error, expat.ExpatError) else error
        line = line_offset + parser.CurrentLineNumber
        raise UnreadableFileError(file, f"cannot be read as XML: {reason}", line) from error
    return cast(Element, builder.close())

"""Numbers and commands in messages, and CSV."""

import csv
import io
import os
import shlex
import subprocess
from collections.abc import Iterable, Sequence

FORMULA_PREFIXES = "=", "+", "-", "@"


def pluralize(number: int, noun: str) -> str:
    """Return `number` followed by `noun`, as in "1 box" or "1,200 boxes"."""
    plural = "es" if noun.endswith(("s", "x")) else "s"
    return f"{number:,} {noun}{'' if number == 1 else plural}"


def format_command(arguments: list[str]) -> str:
    """Join `arguments`, quoted for this platform's shell."""
    return subprocess.list2cmdline(arguments) if os.name == "nt" else shlex.join(arguments)


def join_truncated(names: Sequence[str], max_count: int = 10) -> str:
    """Join the first `max_count` of `names` with commas, and append the count of the others."""
    suffix = f" and {len(names) - max_count:,} more" if len(names) > max_count else ""
    return ", ".join(names[:max_count]) + suffix


def format_csv(headings: Iterable[str], rows: Iterable[Iterable[object]]) -> str:
    """Return `headings` and `rows` as CSV that is safe to open in a spreadsheet.

    None is an empty cell, and text that would be parsed as a formula is escaped. Lines end in LF,
    so the result can be printed or written in text mode.
    """
    return "".join(map(_format_row, [headings, *rows]))


def _format_row(cells: Iterable[object]) -> str:
    # The writer quotes cells that contain CR or LF only with its default CRLF line terminator.
    csv.writer(line := io.StringIO()).writerow(map(_escape_formula, cells))
    return line.getvalue().removesuffix("\r\n") + "\n"


def _escape_formula(cell: object) -> object:
    if cell is None or isinstance(cell, int | float):
        return cell
    text = str(cell)
    return f"'{text}" if text.lstrip().startswith(FORMULA_PREFIXES) else text

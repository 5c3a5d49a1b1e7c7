"""Terminal output. Results go to stdout; progress and messages go to stderr."""

import sys
from itertools import compress

import click
import msgspec
from msgspec.structs import replace
from rich import box
from rich.cells import cell_len
from rich.console import Console
from rich.segment import Segments
from rich.table import Table as Grid

from ..search.reporting.table import Table

COLUMN_GAP = 2  # one character of padding, and the box's blank divider
MIN_WRAP_WIDTH = 12  # characters; a text column is not wrapped to less

# Users' names and paths are printed as plain text, never as markup.
stdout = Console(markup=False, emoji=False, highlight=False)
stderr = Console(markup=False, emoji=False, highlight=False, stderr=True)


def print_message(message: str) -> None:
    """Print `message` to stderr, above the live progress line if there is one."""
    stderr.print(message, soft_wrap=True)


def print_json(value: object) -> None:
    """Print `value`, which msgspec must be able to encode, to stdout as indented JSON."""
    click.echo(msgspec.json.format(msgspec.json.encode(value)))


def print_tables(*tables: Table) -> None:
    """Print `tables` to stdout, each note only under the first table that has it.

    Headings and text wrap to fit a terminal. If that is not enough, optional columns are omitted.
    Numbers are never wrapped or truncated, so a table may still be wider than the terminal. A file
    or a pipe gets every column, and nothing wraps.
    """
    printed_notes: set[str] = set()
    for index, table in enumerate(tables):
        if stdout.is_terminal:
            table = _omit_optional_columns(table, stdout.width)
        if index:
            stdout.print()
        if table.caption:
            stdout.print(table.caption, style="bold", soft_wrap=True)
        # At the console's own width, rich would truncate cells.
        options = stdout.options.update_width(sys.maxsize)
        stdout.print(Segments(stdout.render(_build_grid(table), options)), crop=False)
        for note in table.notes:
            if note not in printed_notes:
                stdout.print(note, soft_wrap=True)
        printed_notes.update(table.notes)


def _omit_optional_columns(table: Table, max_width: int) -> Table:
    """Return `table` without the optional columns that exceed `max_width`, and a note of them."""
    omitted = []
    for heading in filter(table.headings.__contains__, table.optional_headings):
        widths = _compute_column_widths(table, max_width)
        if sum(widths) + COLUMN_GAP * (len(widths) - 1) <= max_width:
            break
        omitted.append(heading)
        mask = [other != heading for other in table.headings]
        table = replace(
            table,
            headings=list(compress(table.headings, mask)),
            rows=[list(compress(row, mask)) for row in table.rows],
            is_text_column=list(compress(table.is_text_column, mask)),
        )
    note = f"Omitted to fit the terminal: {', '.join(omitted)}. A pipe gets every column."
    return replace(table, notes=[*table.notes, note]) if omitted else table


def _build_grid(table: Table) -> Grid:
    grid = Grid(box=box.SIMPLE_HEAD, show_edge=False, padding=(0, 1, 0, 0), pad_edge=False)
    widths = _compute_column_widths(table, stdout.width if stdout.is_terminal else sys.maxsize)
    for heading, is_text, width in zip(table.headings, table.is_text_column, widths, strict=True):
        justify = "left" if is_text else "right"
        grid.add_column(heading, justify=justify, width=width, overflow="fold")
    for row in table.rows:
        grid.add_row(*row)
    return grid


def _compute_column_widths(table: Table, max_width: int) -> list[int]:
    """Narrow the columns towards `max_width`, by wrapping numeric headings first and text last."""
    columns = list(zip(table.headings, *table.rows, strict=True))
    widths = [max(map(cell_len, column)) for column in columns]
    for index in sorted(range(len(columns)), key=lambda index: table.is_text_column[index]):
        heading, *cells = columns[index]
        if table.is_text_column[index]:
            min_width = max(MIN_WRAP_WIDTH, *map(cell_len, " ".join(columns[index]).split()))
        else:
            min_width = max(map(cell_len, [*heading.split(), *cells]))
        excess = sum(widths) + COLUMN_GAP * (len(widths) - 1) - max_width
        widths[index] = min(widths[index], max(widths[index] - excess, min_width))
    return widths

"""The terminal renderer of `Table`."""

import io

import pytest
from msgspec.structs import replace
from rich.cells import cell_len
from rich.console import Console

from lpsearch.cli import output
from lpsearch.search.reporting.table import Cell, build_table

SCORE = "0.412 (0.398-0.426)"
DESCRIPTION = "shuffle backbone, depthwise neck, anchor head"
ROWS = [
    {
        "Class": Cell(name, is_text=True),
        "Unmeasured": Cell(None),
        "Validation score with interval": Cell(score),
        "Configuration": Cell(DESCRIPTION, is_text=True),
    }
    for name, score in [("[red]猫:cat:", SCORE), ("bus", None)]
]


def render_lines(monkeypatch, width, is_terminal, optional_headings=()):
    file = io.StringIO()
    options = {"markup": False, "emoji": False, "color_system": None}
    console = Console(file=file, width=width, height=24, force_terminal=is_terminal, **options)
    monkeypatch.setattr(output, "stdout", console)
    output.print_tables(replace(build_table(ROWS), optional_headings=optional_headings))
    return file.getvalue().splitlines()


@pytest.mark.parametrize("width", [10, 40, 60, 80, 200])
def test_table_fits_the_terminal_unless_that_would_truncate_a_cell(monkeypatch, width):
    lines = render_lines(monkeypatch, width, is_terminal=True)
    assert all(text in "\n".join(lines) for text in (SCORE, *DESCRIPTION.split()))
    min_table_width = len(f"[red]xx:cat:  {SCORE}  Configuration")
    assert max(map(cell_len, lines)) <= max(width, min_table_width)


def test_table_does_not_wrap_in_a_pipe(monkeypatch):
    header, _, first, second = render_lines(monkeypatch, 20, is_terminal=False)
    assert "Unmeasured" not in header
    assert first.endswith(f"{SCORE}  {DESCRIPTION}")
    assert second.endswith(f" -  {DESCRIPTION}")


def test_names_are_not_markup_and_a_shared_note_is_printed_once(capsys):
    output.print_tables(build_table(ROWS, ["[b]shared"]), build_table([], ["[b]shared", "second"]))
    stdout = capsys.readouterr().out
    assert "[red]猫:cat:" in stdout
    assert (stdout.count("[b]shared"), stdout.count("second")) == (1, 1)


@pytest.mark.parametrize(
    ("width", "is_terminal", "is_omitted"),
    [(40, True, True), (60, True, False), (40, False, False)],
)
def test_optional_column_is_omitted_only_to_fit_a_terminal(
    monkeypatch, width, is_terminal, is_omitted
):
    text = "\n".join(render_lines(monkeypatch, width, is_terminal, ("Unmeasured", "Class")))
    assert ("bus" not in text) == ("Omitted to fit the terminal: Class." in text) == is_omitted

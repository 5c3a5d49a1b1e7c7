"""The table model that the terminal, the report and the CSV, Markdown and LaTeX files render.

`lpsearch --help` imports this module, so it must not import NumPy.
"""

from collections.abc import Iterable, Mapping
from types import MappingProxyType
from typing import NamedTuple, Self

from msgspec import Struct

from ..analysis.intervals import MeanEstimate

MISSING = "-"
NOISE_MARK = "(noise)"
# By whether a difference is significant, or None if that is unknown: its mark, and its CSV value.
VERDICTS = {
    True: ("", "beyond noise"),
    False: (f" {NOISE_MARK}", "within noise"),
    None: (" (?)", "can't tell"),
}

Values = Mapping[str, str | float | None]


class Table(Struct, frozen=True):
    """Formatted cells and their values. All text is plain, so each renderer must escape it.

    Attributes:
        name: The stem of the table's files. Empty for a table that is only printed.
        caption: The title, which may be empty.
        headings: One heading per column.
        rows: The text of each cell, by row and then by column.
        notes: Sentences to show under the table.
        is_text_column: Per column, whether it holds text (left-aligned) or numbers (right-aligned).
        values: Per row, the unrounded values by CSV key. Scores and ratios are not in percent.
        optional_headings: The columns that a terminal omits, in this order, until the table fits.
    """

    name: str
    caption: str
    headings: list[str]
    rows: list[list[str]]
    notes: list[str]
    is_text_column: list[bool]
    values: list[Values]
    optional_headings: tuple[str, ...] = ()

    @property
    def word_columns(self) -> int:
        """The number of text columns before the first numeric column."""
        return [*self.is_text_column, False].index(False)


class Cell(NamedTuple):
    """One cell of a table.

    Attributes:
        text: The formatted value, or None if it is missing.
        values: The unrounded values by CSV key, which the constructors derive from their `key`.
        is_text: Whether the cell holds text instead of a number.
    """

    text: str | None
    values: Values = MappingProxyType({})
    is_text: bool = False

    @classmethod
    def from_text(cls, key: str, text: str | None) -> Self:
        """Return a left-aligned cell that shows `text`."""
        return cls(text, {key: text}, is_text=True)

    @classmethod
    def from_number(cls, key: str, value: float | None, spec: str, scale: float = 1) -> Self:
        """Return a cell that shows `scale * value` in the format `spec`."""
        return cls(None if value is None else format(scale * value, spec), {key: value})

    @classmethod
    def from_mean(cls, key: str, mean: MeanEstimate | None, spec: str, scale: float = 1) -> Self:
        """Return a cell that shows `scale * mean` and its margin of error, as `41.2 ± 0.8`."""
        text = mean and format(scale * mean.value, spec)
        low, high = mean.interval if mean and mean.interval else (None, None)
        if mean and high is not None:
            text = f"{text} ± {scale * (high - mean.value):{spec.lstrip('+')}}"
        return cls(text, {key: mean and mean.value, f"{key}_low": low, f"{key}_high": high})

    @classmethod
    def from_difference(cls, key: str, mean: MeanEstimate | None) -> Self:
        """Return a cell that shows `mean` in percentage points, as `+0.30 ± 0.80 (noise)`."""
        text, values, _ = cls.from_mean(key, mean, "+.2f", 100)
        mark, verdict = VERDICTS[mean and mean.differs_from(0)]
        return cls(text and text + mark, {**values, f"{key}_verdict": verdict})

    @classmethod
    def from_ratio(cls, key: str, mean: MeanEstimate | None) -> Self:
        """Return a cell that shows `mean` and its interval in percent, as `34% (31-37)`."""
        text = mean and f"{mean.value:.0%}"
        if mean and mean.interval and mean.interval[0] < mean.interval[1]:
            low, high = (100 * bound for bound in mean.interval)
            # With two seeds, the upper bound can be in the millions.
            is_bounded = mean.interval[1] < 100 * mean.value
            text = f"{text} ({low:.0f}-{high:.0f})" if is_bounded else f"{text} (from {low:.0f})"
        return cls(text, cls.from_mean(key, mean, "f").values)


Row = dict[str, Cell]  # by heading


def build_table(
    rows: Iterable[Row], notes: Iterable[str] = (), name: str = "", caption: str = ""
) -> Table:
    """Build a table, without the columns in which no cell has text.

    Args:
        rows: The cells of each row by heading. All rows have the same headings.
        notes: Sentences to show under the table. Duplicates are dropped.
        name: The stem of the table's files.
        caption: The title.
    """
    rows = list(rows)
    headings = [h for h in next(iter(rows), ()) if any(row[h].text for row in rows)]
    cells = [[row[heading] for heading in headings] for row in rows]
    texts = [[MISSING if cell.text is None else cell.text for cell in row] for row in cells]
    values: list[Values] = [{k: v for cell in row for k, v in cell.values.items()} for row in cells]
    is_text_column = [rows[0][heading].is_text for heading in headings]
    return Table(name, caption, headings, texts, list(dict.fromkeys(notes)), is_text_column, values)

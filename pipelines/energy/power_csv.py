"""Parses the CSV power logs of HWiNFO, nvidia-smi, and USB and wall meters."""

import csv
import re
from collections import Counter, deque
from collections.abc import Callable, Iterable
from itertools import batched
from pathlib import Path
from typing import NamedTuple

from ...blocks.errors import InputError
from .power_series import count_rows_per_burst, is_device_column
from .power_units import find_unit, get_watts_per_unit, resembles_power_unit

DELIMITERS = ",;\t|"
RECENT_ROW_COUNT = 256  # rows that are examined for several devices
DAY_S = 86_400
# HWiNFO's totals. Its other columns in watts are components of these, or limits.
HWINFO_CPU_COLUMN, HWINFO_GPU_COLUMN = "CPU Package Power [W]", "GPU Power [W]"

TIME_COLUMN_NAME = re.compile(r"(?i)time|date|elapsed|second|millis|zeit|epoch|^(t|ts)\b")
UNIT_COLUMN_NAME = re.compile(r"(?i)units?")
MILLISECONDS = re.compile(r"milli|(?<![a-z])ms\b", re.IGNORECASE)
CLOCK_TIME = re.compile(r"(?i)(\d{1,2}):(\d{1,2}):(\d{1,2}(?:[.,]\d+)?)\s*(?:([ap])\.?m)?")
NUMBER = re.compile(r"([-+]?\d*(?:[.,\s]\d+)*(?<=\d)(?:e[-+]?\d+)?)\s*([^\W\d]*)", re.IGNORECASE)


class PowerSample(NamedTuple):
    seconds: float  # on the logger's own clock, so only differences are meaningful
    watts: float


class _Timestamp(NamedTuple):
    seconds: float
    resolution_s: float


def _split_cells(line: str, delimiter: str) -> list[str]:
    cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
    return [cell.strip() for cell in cells]


def _parse_number(text: str) -> float:
    """Parse `text` in any locale.

    The last point or comma is the decimal separator, unless it repeats. Others group thousands.
    """
    *groups, last = re.split("[.,]", "".join(text.split()))
    is_repeated = max(text.count("."), text.count(",")) == len(groups) > 1
    return float("".join(groups) + ("." if groups and not is_repeated else "") + last)


def _get_resolution(number: str) -> float:
    """Return the value of the last digit of `number`."""
    decimals = re.fullmatch(r"\d*[.,](\d+)", number)
    return 10 ** -len(decimals[1]) if decimals else 1


def _find_indices(names: list[str], predicate: Callable[[str], object]) -> list[int]:
    return [index for index, name in enumerate(names) if predicate(name)]


def _format_choices(choices: Iterable[str]) -> str:
    return "\n  ".join(["Select one with --power-column:", *filter(None, choices)])


def _number_duplicates(names: list[str]) -> list[str]:
    """Append " #1", " #2" and so on to duplicate `names`, which HWiNFO has for a second GPU."""
    totals, seen = Counter(names), Counter[str]()
    labels = []
    for name in names:
        seen[name] += 1
        labels.append(f"{name} #{seen[name]}" if totals[name] > 1 else name)
    return labels


class PowerCsvParser:
    """Parses one series of a power log.

    Args:
        path: The log's path, for error messages.
        lines: The log's first lines, which include its header.
        column: The value of --power-column: a column's name, then any `NAME=VALUE` row filters.
        device: The device that the log measures, which selects among HWiNFO's columns.

    Raises:
        InputError: The header, the column, its unit or the device is missing or ambiguous.
    """

    def __init__(
        self, path: Path, lines: list[str], column: str | None, device: str | None
    ) -> None:
        self._path = path
        self._delimiter, self._names = self._find_header(lines)
        self._labels = labels = _number_duplicates(self._names)
        column, self._filters = self._split_filters(column or "")
        label = self._choose_column(labels, column, device)
        self.column = " ".join([label, *(f"{labels[i]}={v}" for i, v in self._filters.items())])
        self._watts_index = labels.index(label)
        self._column_unit = find_unit(label)
        self._get_unit_scale(self._column_unit or "W", f"Column {label!r}")
        self._unit_indices = _find_indices(labels, UNIT_COLUMN_NAME.fullmatch)
        self._time_indices = _find_indices(self._names, TIME_COLUMN_NAME.search)
        # HWiNFO's hundreds of columns all have a unit in brackets, and identify no device.
        self._id_indices = _find_indices(self._names, lambda name: name and "[" not in name)
        self._group_separator = ""
        self._latest_s: float | None = None
        self._recent_rows = deque[tuple[_Timestamp, list[str]]](maxlen=RECENT_ROW_COUNT)
        self._excluded_rows = deque[list[str]](maxlen=RECENT_ROW_COUNT)
        self.parse_lines(lines)
        self._recent_rows.clear()  # the caller parses these lines again, or skips them
        self._excluded_rows.clear()

    def _find_header(self, lines: list[str]) -> tuple[str, list[str]]:
        """Return the delimiter and names of the last line before the data that names a time."""
        header = None
        for line in lines:
            if header and any(NUMBER.fullmatch(cell) for cell in _split_cells(line, header[0])):
                break
            delimiter = max(DELIMITERS, key=lambda candidate: len(_split_cells(line, candidate)))
            names = _split_cells(line, delimiter)
            if len(names) > 1 and any(map(TIME_COLUMN_NAME.search, names)):
                header = delimiter, names
        if header is None:
            raise InputError(
                f"{self._path} has no header that names a time column and a power column. "
                "It must be UTF-8 text that starts with a line such as: time,watts"
            )
        return header

    def _split_filters(self, column: str) -> tuple[str, dict[int, str]]:
        """Split `power index=1` into the column's name and the required cell values by index."""
        indices = {label.lower(): index for index, label in enumerate(self._labels) if label}
        pattern = rf"(?:^|\s)({'|'.join(map(re.escape, indices))})\s*="
        name, *parts = map(str.strip, re.split(pattern, column, flags=re.IGNORECASE))
        return name, {indices[key.lower()]: value for key, value in batched(parts, 2)}

    def _choose_column(self, labels: list[str], requested: str, device: str | None) -> str:
        units = {label: find_unit(label) or "" for label in labels}
        choices = [label for label in labels if resembles_power_unit(units[label])]
        if requested:
            name = requested.lower()
            matches = [label for label in labels if label.lower() in (name, f"{name} [w]")]
            problem = f"has no single column {requested!r}"
        else:
            default = device and (HWINFO_CPU_COLUMN if device == "cpu" else HWINFO_GPU_COLUMN)
            matches = (
                [label for label in choices if label == default]
                or [label for label in choices if "limit" not in label.lower()]
                or [label for label in labels if label.lower() == "power"]
                # These have an unsupported unit, which the caller reports.
                or [n for n in labels if "power" in n.lower() and units[n] and n not in choices]
            )
            problem = "has several power columns" if matches else "has no column in watts"
        if len(matches) != 1:
            raise InputError(f"{self._path} {problem}. {_format_choices(choices or labels)}")
        return matches[0]

    def _get_unit_scale(self, unit: str, description: str) -> float:
        if (scale := get_watts_per_unit(unit)) is None:
            raise InputError(
                f"{description} of {self._path} is in {unit}, not watts. "
                "Log W, mW, uW or kW, as UTF-8 text."
            )
        return scale

    def parse_lines(self, lines: Iterable[str]) -> list[PowerSample]:
        """Return the selected series' rows among the log's next `lines`.

        Raises:
            InputError: A value is ambiguous, or the recent rows are not those of one device.
        """
        if rows := list(filter(None, map(self._parse_line, lines))):
            self._check_single_device()
        elif not self._recent_rows:
            self._check_filters()
        return rows

    def _check_single_device(self) -> None:
        timestamps, rows = zip(*self._recent_rows, strict=True)
        columns = {self._labels[i]: [row[i] for row in rows] for i in self._id_indices}
        if names := [name for name, values in columns.items() if is_device_column(name, values)]:
            name = max(names, key=lambda name: len(set(columns[name])))
            choices = (f"{self.column} {name}={value}" for value in sorted(set(columns[name])))
            raise InputError(f"{self._path} logs several devices. {_format_choices(choices)}")
        times_s, resolutions_s = zip(*timestamps, strict=True)
        if (row_count := count_rows_per_burst(times_s, min(resolutions_s))) > 1:
            raise InputError(
                f"{self._path} has {row_count} rows for each poll, as from {row_count} devices, "
                "and no column that identifies them. Log one device, or add an index column: "
                "nvidia-smi --query-gpu=timestamp,index,power.draw"
            )

    def _check_filters(self) -> None:
        """Report filters that match no row, once the logger has begun its second poll."""
        keys = [
            " ".join(f"{self._labels[i]}={row[i]}" for i in self._filters)
            for row in self._excluded_rows
        ]
        if len(set(keys)) < len(keys):
            choices = (f"{self._labels[self._watts_index]} {key}" for key in sorted(set(keys)))
            raise InputError(
                f"{self._path} has no readings for {self.column!r}. {_format_choices(choices)}"
            )

    def _parse_line(self, line: str) -> PowerSample | None:
        """Return the next row, or None for a header, a footer or a row of another device."""
        cells = _split_cells(line, self._delimiter)
        cells += [""] * (len(self._names) - len(cells))
        cell = cells[self._watts_index]
        if not (watts := NUMBER.match(cell)) or not (timestamp := self._parse_timestamp(cells)):
            return None
        if any(cells[index] != value for index, value in self._filters.items()):
            self._excluded_rows.append(cells)
            return None
        # HWiNFO, whose lines end in a delimiter, adds cells when it finds a new sensor.
        if self._names[-1] and any(cells[len(self._names) :]):
            raise InputError(
                f"{self._path} has more cells than column names in {line!r}. "
                "Log with a decimal point, or with semicolons between cells."
            )
        if self._delimiter == "," and re.fullmatch(r"[1-9]\d{0,2},\d{3}", watts[1]):
            raise InputError(
                f"In {self._path}, {watts[1]!r} may have a decimal comma or a thousands comma. "
                "Log with a decimal point."
            )
        unit_cell = next((cells[index] for index in self._unit_indices), "")
        unit = cell[watts.end(1) :].strip() or self._column_unit or unit_cell or "W"
        scale = self._get_unit_scale(unit, f"The value {cell!r}")
        self._latest_s = timestamp.seconds
        self._recent_rows.append((timestamp, cells))
        return PowerSample(timestamp.seconds, self._parse_power(watts[1]) * scale)

    def _parse_power(self, number: str) -> float:
        """Parse `number`. After a value such as 5.250.000 or 1.250,5, 980.750 is 980750."""
        if len(separators := re.findall("[.,]", number)) > 1:
            self._group_separator = separators[0]
        elif separators == [self._group_separator]:
            number = number.replace(self._group_separator, "")
        return _parse_number(number)

    def _parse_timestamp(self, cells: list[str]) -> _Timestamp | None:
        """Parse the time of a row. Dates vary by locale, so day rollover is inferred instead."""
        times = [(self._names[i], cells[i]) for i in self._time_indices]
        for _, cell in times:
            if clock := CLOCK_TIME.search(cell):
                hours = int(clock[1])
                if clock[4]:
                    hours = hours % 12 + 12 * (clock[4].lower() == "p")
                seconds = 3600 * hours + 60 * int(clock[2]) + _parse_number(clock[3])
                latest_s = seconds if self._latest_s is None else self._latest_s
                seconds += DAY_S * round((latest_s - seconds) / DAY_S)
                return _Timestamp(seconds, _get_resolution(clock[3]))
        for name, cell in times:
            if name.lower() != "date" and (number := NUMBER.fullmatch(cell)):
                count = _parse_number(number[1])
                # In seconds, a Unix time this large would be thousands of years in the future.
                is_ms = MILLISECONDS.search(f"{name} {number[2]}") or count > 1e11
                divisor = 1e3 if is_ms else 1
                return _Timestamp(count / divisor, _get_resolution(number[1]) / divisor)
        return None

"""Reads power from a CSV log while another program appends to it."""

import time
from itertools import pairwise
from pathlib import Path
from statistics import fmean, median

from ...blocks.errors import InputError
from .power_csv import PowerCsvParser, PowerSample

HEAD_BYTES = TAIL_BYTES = 1 << 18  # only the header and the newest rows of a long log are read
SAMPLES_PER_WINDOW = 3
MIN_PERIOD_S = 0.1  # meters that log faster than this rarely respond to load faster
ROW_TIMEOUT_S = 15.0


def _decode_lines(content: bytes) -> list[str]:
    return content.decode("utf-8-sig", errors="replace").splitlines()


def _drop_partial_line(content: bytes) -> bytes:
    return content[: max(map(content.rfind, b"\r\n")) + 1]


class PowerLog:
    """Tails a power log.

    The logger's clock may be in any time zone, on another machine, or start at zero. So the newest
    row is assigned its arrival time, and earlier rows are timed relative to it.

    Args:
        path: The CSV file.
        column: The value of `--power-column`, or None to detect the column.
        device: The local device that the log measures, which selects among HWiNFO's columns.

    Raises:
        InputError: From any call, if the log is unreadable or ambiguous, reads zero watts, or has
            no new row for `ROW_TIMEOUT_S`.
    """

    source = "power-log"

    def __init__(self, path: Path, column: str | None, device: str | None) -> None:
        self._path = path
        head = self._read_bytes(0, HEAD_BYTES)
        lines = _decode_lines(_drop_partial_line(head) or head)
        self._parser = PowerCsvParser(path, lines, column, device)
        self.column = self._parser.column
        self._rows: list[PowerSample] = []
        self._offset = max(path.stat().st_size - TAIL_BYTES, 0)
        if self._offset:
            self._offset += self._read_bytes(self._offset).find(b"\n") + 1
        self._updated_at = time.monotonic()
        self._check_clock_rate()
        steps_s = (later.seconds - row.seconds for row, later in pairwise(self._rows))
        self.period_s = max(median(step for step in steps_s if step > 0), MIN_PERIOD_S)
        self._require_positive_power(self._rows[-1].watts)
        self.settle_s = 2 * self.period_s  # a row may average the previous period, and arrive late
        self.window_s = (SAMPLES_PER_WINDOW + 1) * self.period_s

    def read_watts(self) -> float:
        """Return the power in the newest row, and discard earlier rows."""
        self._read_new_rows()
        self._check_timeout()
        del self._rows[:-1]
        return self._rows[-1].watts

    def read_power_samples(self, spans: list[tuple[float, float]]) -> list[list[float]]:
        """Return the mean watts in up to `SAMPLES_PER_WINDOW` consecutive parts of each span.

        Args:
            spans: Past (start, end) times of `time.monotonic`.
        """
        self._wait_for_row()
        rows, self._rows = self._rows, self._rows[-1:]
        shift_s = self._updated_at - rows[-1].seconds
        # With timestamps truncated to seconds, a row from after a span can appear to be within it.
        margin_s = self.period_s if any(a.seconds == b.seconds for a, b in pairwise(rows)) else 0
        watts_by_span = (
            [row.watts for row in rows if start <= row.seconds + shift_s <= end - margin_s]
            for start, end in spans
        )
        return list(map(self._average_in_parts, watts_by_span))

    def _wait_for_row(self) -> None:
        """Block until a row arrives that is newer than this call."""
        self._read_new_rows()
        while not self._read_new_rows():
            self._check_timeout()
            time.sleep(0.01)

    def _average_in_parts(self, watts: list[float]) -> list[float]:
        if not (part_count := min(SAMPLES_PER_WINDOW, len(watts))):
            raise InputError(f"{self._path} has no row in a window. Keep the logger running.")
        edges = [len(watts) * part // part_count for part in range(part_count + 1)]
        means = [fmean(watts[start:end]) for start, end in pairwise(edges)]
        self._require_positive_power(min(means))
        return means

    def _require_positive_power(self, watts: float) -> None:
        if watts <= 0:
            raise InputError(
                f"Column {self.column!r} of {self._path} reads {watts:g} W. "
                "Check the meter, or select another column with --power-column."
            )

    def _check_clock_rate(self) -> None:
        """Reject times in days, minutes or milliseconds, which would put rows in wrong windows."""
        self._wait_for_row()
        start, first_s = self._updated_at, self._rows[-1].seconds
        time.sleep(MIN_PERIOD_S)
        self._wait_for_row()
        while self._rows[-1].seconds == first_s and self._updated_at - start < ROW_TIMEOUT_S:
            self._wait_for_row()
        logged_s, elapsed_s = self._rows[-1].seconds - first_s, self._updated_at - start
        if not 1 / 20 < logged_s / elapsed_s < 20:
            raise InputError(
                f"The time column of {self._path} advanced by {logged_s:g} in {elapsed_s:.1f} s. "
                "Log clock times or seconds, or milliseconds with (ms) in the column's name."
            )

    def _check_timeout(self) -> None:
        if time.monotonic() - self._updated_at > ROW_TIMEOUT_S:
            raise InputError(
                f"{self._path} has had no new row with a time and {self.column!r} for "
                f"{ROW_TIMEOUT_S:g} s. Start the logger, with a period of at most 2 s."
            )

    def _read_new_rows(self) -> bool:
        content = _drop_partial_line(self._read_bytes(self._offset))
        self._offset += len(content)
        if rows := self._parser.parse_lines(_decode_lines(content)):
            self._rows += rows
            self._updated_at = time.monotonic()
        return bool(rows)

    def _read_bytes(self, offset: int, size: int = -1) -> bytes:
        try:
            with self._path.open("rb") as file:
                file.seek(offset)
                return file.read(size)
        except OSError as error:
            raise InputError(f"Cannot read --power-log {self._path}: {error.strerror}.") from error

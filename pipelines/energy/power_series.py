"""Detects a power log whose rows alternate between several devices."""

import re
from collections import Counter
from collections.abc import Sequence
from itertools import groupby, pairwise

MAX_DEVICE_COUNT = 16  # an integer column with more distinct values is a row counter
MIN_CYCLE_COUNT = 3
MAX_STEP_IN_BURST_S = 0.05
MIN_BURST_INTERVAL_S = 0.018  # above the resolution of the Windows clock
MIN_REGULAR_BURST_FRACTION = 0.8

ID_COLUMN_NAME = re.compile(
    r"(?:(?:gpu|card|device|dev|channel|chan|ch|sensor|meter|port|outlet|plug|socket|rail|host|node"
    r"|source|domain|pci|bus|serial|uuid|name|label|address|index|idx|id|number|no)[\W_]*)+",
    re.IGNORECASE,
)


def is_device_column(name: str, values: Sequence[str]) -> bool:
    """Return whether the column `name`, with `values` in successive rows, identifies devices.

    A device's identifier recurs after those of other devices, and a row counter does not.
    Under a name that is not typical of identifiers, only text in a strict cycle counts.
    """
    value_count = len(set(values))
    if sum(1 for _ in groupby(values)) == value_count:
        return False
    if ID_COLUMN_NAME.fullmatch(name):
        if all(value.isdigit() for value in values):
            return value_count <= MAX_DEVICE_COUNT
        return not any(re.fullmatch(r"-?\d+[.,]\d+", value) for value in values)
    return (
        len(values) >= MIN_CYCLE_COUNT * value_count
        and values[value_count:] == values[:-value_count]
        and all(value[:1].isalpha() for value in values)
    )


def count_rows_per_burst(times_s: Sequence[float], resolution_s: float) -> int:
    """Return how many rows the logger writes at each poll, or 1 if there are no regular bursts.

    Args:
        times_s: The timestamps of successive rows.
        resolution_s: The value of their last digit. Rounding to it also makes timestamps equal.
    """
    steps_s = [later - earlier for earlier, later in pairwise(times_s)]
    threshold_s = min(MAX_STEP_IN_BURST_S, max(steps_s, default=0) / 5)
    starts = [index for index, step_s in enumerate(steps_s, 1) if step_s > threshold_s]
    if len(starts) + 1 < MIN_CYCLE_COUNT:
        return 1
    interval_s = min(steps_s[start - 1] for start in starts)
    sizes = [end - start for start, end in pairwise([0, *starts, len(times_s)])]
    [(size, burst_count)] = Counter(sizes).most_common(1)
    is_regular = burst_count >= MIN_REGULAR_BURST_FRACTION * len(sizes)
    is_resolved = interval_s > max(MIN_BURST_INTERVAL_S, 1.5 * resolution_s)
    return size if is_regular and is_resolved and size <= MAX_DEVICE_COUNT else 1

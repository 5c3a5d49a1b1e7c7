"""Results as flat records: for CSV, pandas and MLflow."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from msgspec.structs import asdict

from ...blocks.config import Candidate
from ...pipelines.utils.formatting import format_csv
from .results import Result

if TYPE_CHECKING:
    import pandas


def flatten_result(result: Result) -> dict[str, Any]:
    """Return the fields of `result` with `config` and the intervals expanded to dotted keys.

    Every result has the same keys, such as `config.neck` and `map50_95_interval.low`. Unknown
    values are None. `tied_with` stays a tuple.
    """
    flat: dict[str, Any] = {}
    for key, value in asdict(result).items():
        if key == "config":
            flat |= {f"config.{name}": (value or {}).get(name) for name in Candidate().config}
        elif "_interval" in key:
            flat[f"{key}.low"], flat[f"{key}.high"] = value or (None, None)
        else:
            flat[key] = value
    return flat


def to_csv(results: Iterable[Result]) -> str:
    """Return `results` in the CSV format of `lpsearch front --csv`."""
    return format_csv(*_build_table(results))


def to_frame(results: Iterable[Result]) -> pandas.DataFrame:
    """Return a DataFrame with one row for each of `results` and the columns of `to_csv`."""
    import pandas

    headings, rows = _build_table(results)
    return pandas.DataFrame(rows, columns=pandas.Index(headings))


def _build_table(results: Iterable[Result]) -> tuple[list[str], list[list[object]]]:
    rows = (flatten_result(r) | {"tied_with": "; ".join(r.tied_with) or None} for r in results)
    return list(flatten_result(Result(model=""))), [list(row.values()) for row in rows]

import pytest

from lpsearch.blocks import InputError
from lpsearch.search.config.constraints import format_duration, parse_duration


@pytest.mark.parametrize(
    ("text", "seconds"),
    [
        ("90s", 90),
        ("40m", 2400),
        ("1h30m", 5400),
        ("1.5H", 5400),
        ("30 min", 1800),
        ("2 hours", 7200),
    ],
)
def test_duration_round_trips_through_parse_and_format(text, seconds):
    assert parse_duration(text) == parse_duration(format_duration(seconds)) == seconds


@pytest.mark.parametrize("text", ["30", "", "0m", "-5m", "5ms", "soon"])
def test_parse_duration_rejects_invalid_text(text):
    with pytest.raises(InputError, match="Write it as"):
        parse_duration(text)

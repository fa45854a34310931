from datetime import timedelta

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fiamme.protocols.calendar.durations import (
    MAX_DURATION,
    format_duration,
    format_rate,
    parse_duration,
    parse_rate,
)
from fiamme.protocols.calendar.units import Rate
from fiamme.protocols.errors import SettingsError, UsageError
from fiamme.protocols.settings.file import parse_settings
from tests.protocols.seeded import seeded


@pytest.mark.parametrize(
    ("seconds", "spellings"),
    [
        (90, ["90s", " 90 Seconds ", "1m30s", 90, 90.0, timedelta(seconds=90)]),
        (120, ["2 min", "2\xa0min", "2 MIN", "PT2M", "1M60S"]),
        (5400, ["1h30m", "1.5h", "1h 30m", "1 hour and 30 minutes", "1 hr, 30 min", "PT1H30M"]),
        (5400, ["1H30M", "1H 30M"]),
        (86400, ["24H", "P1D"]),
        (604800, ["7 days", "1w", "P1W", "P6DT24H"]),
        (0.25, ["250ms", "250MS", ".25s"]),
        (3960, ["1.1h"]),
        (0, ["0", "0s", 0]),
    ],
)
def test_durations_as_people_write_them(seconds, spellings):
    assert [parse_duration(value) for value in spellings] == [seconds] * len(spellings)


def test_what_is_not_a_duration_is_refused_by_name():
    texts = [
        "",
        "-5s",
        "90",
        "1h30",
        "1,5h",
        "1,500s",
        "2 months",
        "P1M",
        "P",
        "PT",
        "1e3s",
        "1:30",
    ]
    for value in [*texts, "9" * 5000 + "s", -1, float("nan"), float("inf"), 10**5000, True, None]:
        with pytest.raises(UsageError, match=r"^timeout "):
            parse_duration(value, "timeout")


def test_a_capital_m_that_could_be_months_is_refused():
    with pytest.raises(SettingsError, match='retention = "6m" for minutes, or retention = "180d"'):
        parse_settings(b'[defaults]\nretention = "6M"', "fiamme.toml")
    for text in [" 6 M ", "1.5M", "6M2D", "1M 2w", "6M 12H"]:
        with pytest.raises(UsageError, match="minutes or months"):
            parse_duration(text)
    for text in ["20/M", "20 PER 1M"]:
        with pytest.raises(UsageError, match='"20/1m" for minutes, or "20/30d"'):
            parse_rate(text)
    assert parse_rate("20 PER MIN") == parse_rate("20/m") == Rate(20, 60)


def test_durations_are_written_short():
    seconds = [0, 0.25, 1.5, 120, 5400, 86400, 90061, 59.9999]
    texts = ["0s", "250ms", "1.5s", "2m", "1h30m", "1d", "1d1h1m1s", "1m"]
    assert list(map(format_duration, seconds)) == texts


@seeded
@given(st.integers(0, MAX_DURATION * 1000))
def test_every_millisecond_survives_a_round_trip(milliseconds):
    assert parse_duration(format_duration(milliseconds / 1000)) == milliseconds / 1000


@seeded
@given(st.text("0123456789.,- PTmshdwin", max_size=12))
def test_any_text_is_a_duration_in_range_or_a_usage_error(text):
    try:
        assert 0 <= parse_duration(text) <= MAX_DURATION
    except UsageError as error:
        assert str(error).startswith("duration ")


def test_rates():
    texts = ["20/min", "5 per second", "100/10m", "3 / Hour", "2 a day"]
    rates = [Rate(20, 60), Rate(5, 1), Rate(100, 600), Rate(3, 3600), Rate(2, 86400)]
    assert list(map(parse_rate, texts)) == rates
    assert list(map(format_rate, rates)) == ["20/min", "5/s", "100/10m", "3/hour", "2/day"]
    for text in ["20", "0/min", "-1/min", "5/0s", "1.5/min", "5/fortnight", 20]:
        with pytest.raises(UsageError, match="20/min"):
            parse_rate(text)

from datetime import datetime, time
from itertools import pairwise

import pytest

from fiamme.protocols.calendar.periods import Period, period_at
from fiamme.protocols.calendar.ticks import Cron
from fiamme.protocols.errors import UsageError

ROME = "Europe/Rome"
CLOCK_CHANGES = [
    (ROME, "2026-03-29T01:00Z"),
    (ROME, "2026-10-25T01:00Z"),
    ("America/Santiago", "2026-04-05T03:00Z"),  # at midnight
    ("America/Santiago", "2026-09-06T04:00Z"),
    ("Australia/Lord_Howe", "2026-04-04T15:00Z"),  # by half an hour
    ("Australia/Lord_Howe", "2026-10-03T15:30Z"),
]


def at(text):
    return datetime.fromisoformat(text).timestamp()


def ticks(cron, start, end):
    found = []
    while (start := cron.after(start)) <= end:
        found.append(start)
    return found


@pytest.mark.parametrize(
    ("kind", "now", "label", "ends"),
    [
        ("hour", "2026-12-25T03:59:59.9+01:00", "2026-12-25T03+01:00", "2026-12-25T04:00+01:00"),
        ("hour", "2026-10-25T02:30+02:00", "2026-10-25T02+02:00", "2026-10-25T02:00+01:00"),
        ("hour", "2026-10-25T02:30+01:00", "2026-10-25T02+01:00", "2026-10-25T03:00+01:00"),
        ("day", "2026-12-26T05:59+01:00", "2026-12-25", "2026-12-26T06:00+01:00"),
        ("day", "2026-12-26T06:00+01:00", "2026-12-26", "2026-12-27T06:00+01:00"),
        ("week", "2026-12-28T05:59+01:00", "2026-W52", "2026-12-28T06:00+01:00"),
        ("week", "2027-01-01T12:00+01:00", "2026-W53", "2027-01-04T06:00+01:00"),
    ],
)
def test_periods(kind, now, label, ends):
    assert period_at(kind, at(now), ROME, time(6)) == Period(label, at(ends))


@pytest.mark.parametrize(("zone", "change"), CLOCK_CHANGES)
def test_a_period_lasts_until_it_ends_and_never_returns(zone, change):
    moments = [at(change) + 900 * step for step in range(-100, 100)]
    for kind, starts in [("hour", time(0)), ("day", time(0)), ("day", time(2, 30))]:
        periods = [period_at(kind, moment, zone, starts) for moment in moments]
        for moment, (earlier, later) in zip(moments[1:], pairwise(periods), strict=True):
            assert (earlier == later) == (moment < earlier.ends)
        assert len({period.label for period in periods}) == len(set(periods))


def test_bad_periods_and_zones():
    with pytest.raises(UsageError, match='"hour", "day" or "week"'):
        period_at("month", 0, "UTC", time(0))
    for name in ("europe/rome", "Rome"):
        with pytest.raises(UsageError, match='did you mean "Europe/Rome"'):
            Cron("@daily", name)
    for name in ("", "Europe", "../x", None):
        with pytest.raises(UsageError, match="timezone"):
            Cron("@daily", name)


@pytest.mark.parametrize("expression", ["30 2 * * *", "0 30 2 * * *"])
def test_a_skipped_or_repeated_time_ticks_once(expression):
    cron = Cron(expression, ROME)
    for day, tick in [("2026-03-29", "T03:00:00+02:00"), ("2026-10-25", "T02:30:00+02:00")]:
        found = ticks(cron, at(f"{day}T00:00+02:00"), at(f"{day}T23:00Z"))
        assert [cron.local(moment).isoformat() for moment in found] == [day + tick]
    assert cron.after(at("2026-10-25T02:10+01:00")) == at("2026-10-26T02:30+01:00")


@pytest.mark.parametrize(("zone", "change"), CLOCK_CHANGES)
def test_clock_changes(zone, change):
    start, end = at(change) - 36 * 3600, at(change) + 36 * 3600
    for expression, spacing in [("*/15 * * * *", 900), ("0,30 * * * *", 1800)]:
        found = ticks(Cron(expression, zone), start, end)
        assert {later - earlier for earlier, later in pairwise(found)} == {spacing}
    for expression in ("@daily", "45 1 * * *", "15 2 * * *", "30 23 * * *"):
        cron = Cron(expression, zone)
        days = [cron.local(tick).toordinal() for tick in ticks(cron, start, end)]
        assert {later - earlier for earlier, later in pairwise(days)} == {1}


@pytest.mark.parametrize(
    "expression", ["*/20 * * * *", "*/20 2 * * *", "30 2 * * *", "0 */2 * * *"]
)
def test_latest_agrees_with_stepping(expression):
    cron = Cron(expression, ROME)
    for _, change in CLOCK_CHANGES[:2]:
        start = at(change) - 7200
        for until in range(int(start), int(start) + 18000, 900):
            assert cron.latest(start, until) == max(ticks(cron, start, until), default=None)


def test_the_ends_of_a_span():
    every_second = Cron("* * * * * *", ROME)
    now = at("2026-12-25T12:00Z")
    assert every_second.after(now) == every_second.after(now + 0.9) == now + 1
    assert every_second.latest(now - 365 * 86400, now + 0.5) == now
    assert every_second.latest(now, now + 0.5) is None
    assert Cron("*/30 0 29 2 *", ROME).after(now) == at("2028-02-29T00:00+01:00")


@pytest.mark.parametrize(
    "expression",
    ["", "daily", "@reboot", "* * * *", "61 * * * *", "0 0 30 2 *", "0 0 */20 2 1#5", 5],
)
def test_bad_schedules(expression):
    with pytest.raises(UsageError, match="schedule"):
        Cron(expression, "UTC")

"""Calendar periods: which hour, day or week a moment belongs to, and when that ends."""

from datetime import date, datetime, time, timedelta
from math import floor
from zoneinfo import ZoneInfo, available_timezones

from msgspec import Struct

from fiamme.protocols.errors import UsageError
from fiamme.protocols.hints import closest, quoted

PERIODS = ("hour", "day", "week")


class Period(Struct, frozen=True):
    label: str
    ends: float


def time_zone(name: str) -> ZoneInfo:
    try:
        return ZoneInfo(name)
    except (KeyError, ValueError, TypeError, OSError):
        known = sorted(available_timezones())
        by_city = {zone.rpartition("/")[2]: zone for zone in known} | {zone: zone for zone in known}
        guess = closest(str(name), by_city, cutoff=0.8)
        cure = f'did you mean "{by_city[guess]}"?' if guess else 'use a name such as "Europe/Rome"'
        raise UsageError(f"timezone {quoted(name)} is not known; {cure}") from None


def period_at(kind: str, now: float, timezone: str, day_starts: time) -> Period:
    """A day is named for the date on which it starts, and a week starts on Monday."""
    if kind not in PERIODS:
        raise UsageError(f'period {quoted(kind)} is not known; use "hour", "day" or "week"')
    zone = time_zone(timezone)
    local = datetime.fromtimestamp(floor(now), zone)
    if kind == "hour":
        ends = floor(now) + 3600 - local.minute * 60 - local.second
        return Period(local.isoformat(timespec="hours"), float(ends))

    def start_of(day: date) -> float:
        return datetime.combine(day, day_starts, zone).timestamp()

    # Compare Unix times, not local times, so that putting the clocks back cannot reopen a day.
    day = local.date() + timedelta(days=1)
    while start_of(day) > now:
        day -= timedelta(days=1)
    if kind == "day":
        return Period(day.isoformat(), start_of(day + timedelta(days=1)))
    year, week, weekday = day.isocalendar()
    return Period(f"{year}-W{week:02}", start_of(day + timedelta(days=8 - weekday)))

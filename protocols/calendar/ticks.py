"""The ticks of a cron expression, as Unix times.

cronsim finds the local times that match. This module decides what happens when the clocks change:

- An interval job runs in every hour, or has a minute field that starts with `*`. It ticks whenever
  the local time matches, so it keeps its spacing.
- Any other job has fixed times, and each of them ticks once. A time that occurs twice ticks on its
  first occurrence. A time that is skipped ticks at the moment of the change.
"""

from collections.abc import Iterator
from datetime import datetime, timedelta
from math import floor

from cronsim import CronSim, CronSimError

from fiamme.protocols.errors import UsageError
from fiamme.protocols.hints import quoted

from .periods import time_zone

_NICKNAMES = {
    "@hourly": "0 * * * *",
    "@daily": "0 0 * * *",
    "@midnight": "0 0 * * *",
    "@weekly": "0 0 * * 0",
    "@monthly": "0 0 1 * *",
    "@yearly": "0 0 1 1 *",
    "@annually": "0 0 1 1 *",
}
_EPOCH = datetime(1970, 1, 1)
_DAY = 86400
_HORIZON = 50 * 365 * _DAY
_SOME_MOMENT = 1_800_000_000


class Cron:
    def __init__(self, expression: str, timezone: str) -> None:
        self.expression = expression
        self.timezone = timezone
        self._zone = time_zone(timezone)
        text = str(expression).strip()
        self._fields = _NICKNAMES.get(text.lower(), text)
        try:
            hours = CronSim(self._fields, _EPOCH).hours
        except (CronSimError, ValueError) as error:
            raise UsageError(
                f"schedule {quoted(expression)} is not a cron expression ({str(error).lower()}); "
                'write minute, hour, day, month and weekday, as in "30 2 * * *", or "@daily"'
            ) from None
        self._is_interval = len(hours) == 24 or self._fields.split()[-5].startswith("*")
        self.after(_SOME_MOMENT)  # refuses a schedule that never comes due

    def after(self, moment: float) -> float:
        """The first tick strictly after `moment`."""
        search = self._next_interval if self._is_interval else self._next_fixed
        tick = search(floor(moment))
        if tick is None:
            raise UsageError(f"schedule {quoted(self.expression)} never comes due; check its days")
        return float(tick)

    def latest(self, after: float, until: float) -> float | None:
        """The last tick in (after, until], found by bisection."""
        tick, none_after = self.after(after), floor(until)
        if tick > until:
            return None
        while tick < none_after:
            middle = (int(tick) + none_after) // 2
            if (later := self.after(middle)) <= until:
                tick = later
            else:
                none_after = middle
        return tick

    def before(self, moment: float) -> float:
        """The last tick at or before `moment`."""
        span = float(_DAY)
        while (tick := self.latest(moment - span, moment)) is None:
            span *= 2
        return tick

    def is_tick(self, moment: float) -> bool:
        return self.after(moment - 1) == moment

    def local(self, tick: float) -> datetime:
        return datetime.fromtimestamp(tick, self._zone)

    def _next_fixed(self, moment: int) -> int | None:
        for local_time in self._local_times_after(moment + self._offset(moment)):
            clock = (_EPOCH + timedelta(seconds=local_time)).replace(tzinfo=self._zone)
            tick = int(clock.timestamp())
            if tick + self._offset(tick) != local_time:
                tick = self._clock_change(int(clock.replace(fold=1).timestamp()), tick)
            if tick > moment:
                return tick
        return None

    def _next_interval(self, moment: int) -> int | None:
        earliest = moment + 1
        while earliest < moment + _HORIZON:
            offset = self._offset(earliest)
            local_time = next(self._local_times_after(earliest - 1 + offset), None)
            if local_time is None:
                break
            tick = local_time - offset
            ahead = min(tick, earliest + _DAY)
            if self._offset(ahead) != offset:
                earliest = self._clock_change(earliest, ahead)
            elif ahead == tick:
                return tick
            else:
                earliest = max(ahead, tick - _DAY)
        return None

    def _local_times_after(self, local_time: int) -> Iterator[int]:
        """Yield the local times that match, as seconds since 1970-01-01 local time."""
        for match in CronSim(self._fields, _EPOCH + timedelta(seconds=local_time)):
            yield int((match - _EPOCH).total_seconds())

    def _offset(self, moment: int) -> int:
        return int((self.local(moment).utcoffset() or timedelta()).total_seconds())

    def _clock_change(self, before: int, after: int) -> int:
        """The first second in (before, after] with the new offset."""
        old = self._offset(before)
        while after - before > 1:
            middle = (before + after) // 2
            before, after = (middle, after) if self._offset(middle) == old else (before, middle)
        return after

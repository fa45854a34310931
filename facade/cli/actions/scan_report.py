"""The tables that `fiamme scan` ends with. Each takes its rows as names with their tallies."""

from collections.abc import Iterable
from statistics import median

from fiamme.cli.render.terminal import Line, table

from .replay import Scorecard

Rows = Iterable[tuple[str, Scorecard]]


def totals_table(rows: Rows) -> list[Line]:
    return table(
        ["System", "Conversations", "Warned", "Stopped"],
        ([name, str(t.conversations), str(t.warned), str(t.stopped)] for name, t in rows),
    )


def holds_table(rows: Rows) -> list[Line]:
    return table(
        ["Holds", "False holds", "Lasting loops", "All loops", "Median delay"],
        (
            [
                name,
                _share(tally.false_holds, tally.healthy),
                _share(tally.lasting_held, tally.lasting),
                _share(len(tally.hold_delays), tally.loops),
                _median(tally.hold_delays),
            ]
            for name, tally in rows
        ),
    )


def warnings_table(rows: Rows) -> list[Line]:
    return table(
        ["Warnings", "Healthy messages", "All loops", "Median delay"],
        (
            [
                name,
                _share(tally.false_warnings, tally.healthy_turns),
                _share(len(tally.warning_delays), tally.loops),
                _median(tally.warning_delays),
            ]
            for name, tally in rows
        ),
    )


def _share(part: int, whole: int) -> str:
    return f"{part / whole:.1%} ({part}/{whole})" if whole else "-"


def _median(delays: list[int]) -> str:
    return f"{median(delays):g}" if delays else "-"

"""What happens in the demo, and what it says."""

from datetime import UTC, datetime, timedelta
from pathlib import Path

from msgspec.structs import replace

from fiamme.bus.reports.session import SessionReport, session_report
from fiamme.cli.render.session import describe_session
from fiamme.cli.render.terminal import Line, say
from fiamme.client import Bus, core_of
from fiamme.demo.figures import TRIGGERS, Figure, figures
from fiamme.demo.processes import Stage


def settings() -> str:
    # Half a day away, so that the five triggers never fall on two days.
    day_starts = datetime.now(UTC) + timedelta(hours=12)
    return (
        f'day_starts = "{day_starts:%H}:00"\n\n'
        "[worker]\n"
        'settle = "1s"  # the wait before asking the blog about a post that was cut short\n'
    )


class Script:
    def __init__(self, bus: Bus, stage: Stage, folder: Path, options: str) -> None:
        self._bus, self._stage, self._folder, self._options = bus, stage, folder, options

    async def play(self) -> list[Figure]:
        night = await self._night_shift()
        self._trace(night)
        chat = await self._endless_thanks()
        self._trace(chat)
        return figures(night, chat, self._folder)

    def _trace(self, report: SessionReport) -> None:
        if not self._options:  # suggest no command about data that is about to be deleted
            report = replace(report, incidents=[])
        say("", *describe_session(report, options=self._options))

    async def _night_shift(self) -> SessionReport:
        stage = self._stage
        say(Line("1. One article a night: writer → reviewer → publisher", "bold"), "")
        writer = await stage.start("writer", doomed=True)
        publisher = await stage.start("publisher", doomed=True)
        await stage.start("reviewer", "alice", "bob")
        for _ in range(TRIGGERS):
            receipt = await self._bus.publish(
                "articles.draft", {"title": "On stopping"}, period="day"
            )
        say(f"   Tonight's job is triggered {TRIGGERS} times.")
        await stage.kill_at_its_cue(writer)
        say("   The writer has just paid for a model call.  " + _killed(writer.pid))
        await stage.start("writer")
        await stage.kill_at_its_cue(publisher)
        say("   The publisher has just posted to the blog.  " + _killed(publisher.pid))
        await stage.start("publisher")
        return await self._session(receipt.session, "the article")

    async def _endless_thanks(self) -> SessionReport:
        say("", Line("2. Two agents that would thank each other for ever", "bold"))
        receipt = await self._bus.publish("chat.alice", "Here is the report.")
        return await self._session(receipt.session, "the thanks to stop")

    async def _session(self, session: str, what: str) -> SessionReport:
        ledger, settings = (
            (await core_of(self._bus).admin()).ledger,
            core_of(self._bus).project.settings,
        )

        async def look() -> SessionReport | None:
            report = await ledger.read(lambda tx: session_report(tx, session, settings))
            return report if _is_over(report) else None

        return await self._stage.until(what, look)


def _is_over(report: SessionReport) -> bool:
    """A message that was sent, and that no agent has taken yet, will still be handled."""
    states = {message.state for message in report.messages}
    return bool(states) and states <= {"done", "skipped", "held"}


def _killed(pid: int) -> Line:
    return Line(f"kill -9 {pid}", "red") + ", and restart it."

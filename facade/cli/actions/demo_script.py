"""The demo's three scenarios, the text that it prints, and the counts that it checks."""

from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from fiamme.bus.reports.session import SessionReport, session_report
from fiamme.cli.render.session import describe_session
from fiamme.cli.render.terminal import Line, say
from fiamme.client import Bus, core_of
from fiamme.demo import agents
from fiamme.demo.processes import Processes

TRIGGERS = 5
ORDER = 1042


class Figure(NamedTuple):
    name: str
    found: int
    promised: int


def figures(night: SessionReport, chat: SessionReport, folder: Path) -> list[Figure]:
    """Count from the files as well as the ledger, because a repeat would show in a file."""
    messages = night.messages
    tasks = sum(message.hop == 0 for message in messages)
    stopped = night.duplicates.broker + night.duplicates.inbox
    takeovers = sum(event.kind == "takeover" for m in messages for event in m.events)
    posts = sum(effect.state == "done" for m in messages for effect in m.effects)
    return [
        Figure("triggers", tasks + stopped, TRIGGERS),
        Figure("duplicates stopped", stopped, TRIGGERS - 1),
        Figure("crashes recovered from", takeovers, 2),
        Figure("model calls recorded", sum(len(message.steps) for message in messages), 1),
        Figure("  and on the model's bill", len(agents.lines_of(folder / agents.BILL)), 1),
        Figure("articles published", posts, 1),
        Figure("  and on the blog", len(agents.lines_of(folder / agents.BLOG)), 1),
        Figure("refunds paid", len(agents.lines_of(folder / agents.BANK)), 1),
        Figure("loops stopped", sum(incident.kind == "loop" for incident in chat.incidents), 1),
    ]


def settings() -> str:
    # Start the day 12 hours from now, so that all five triggers fall on the same day.
    day_starts = datetime.now(UTC) + timedelta(hours=12)
    return (
        f'day_starts = "{day_starts:%H}:00"\n\n'
        "[worker]\n"
        'settle = "1s"  # the wait before asking the blog about a post that was cut short\n'
    )


class Demo:
    def __init__(self, bus: Bus, processes: Processes, folder: Path, options: str) -> None:
        self._bus, self._processes, self._folder, self._options = bus, processes, folder, options

    async def run(self) -> list[Figure]:
        night = await self._nightly_article()
        self._trace(night)
        self._trace(await self._approval())
        chat = await self._thanking_loop()
        self._trace(chat)
        return figures(night, chat, self._folder)

    def _trace(self, report: SessionReport) -> None:
        if not self._options:  # suggest no command about data that is about to be deleted
            report = replace(report, incidents=[])
        say("", *describe_session(report, options=self._options))

    async def _nightly_article(self) -> SessionReport:
        processes = self._processes
        say(Line("1. One article a night: writer → reviewer → publisher", "bold"), "")
        writer = await processes.start("writer", to_be_killed=True)
        publisher = await processes.start("publisher", to_be_killed=True)
        await processes.start("reviewer", "alice", "bob")
        for _ in range(TRIGGERS):
            receipt = await self._bus.publish(
                "articles.draft", {"title": "On stopping"}, period="day"
            )
        say(f"   Tonight's job is triggered {TRIGGERS} times.")
        await processes.kill_at_crash_point(writer)
        say("   The writer has just paid for a model call.  " + _killed(writer.pid))
        await processes.start("writer")
        await processes.kill_at_crash_point(publisher)
        say("   The publisher has just posted to the blog.  " + _killed(publisher.pid))
        await processes.start("publisher")
        return await self._session(receipt.session, "the article")

    async def _approval(self) -> SessionReport:
        say("", Line("2. A refund that needs a manager's approval", "bold"), "")
        clerk = await self._processes.start("clerk")
        receipt = await self._bus.publish("refunds.requested", ORDER)
        [wait] = await self._processes.until("the clerk's question", self._bus.waits)
        await self._processes.kill(clerk)
        say(f'   The clerk asks "{wait.ask}"  ' + Line(f"kill -9 {clerk.pid}", "red"))
        for _ in range(2):
            await self._bus.signal(wait.name, wait.key, True)
        say("   The manager approves twice while it is down. Then it is restarted.")
        await self._processes.start("clerk")
        return await self._session(receipt.session, "the refund")

    async def _thanking_loop(self) -> SessionReport:
        say("", Line("3. Two agents that would thank each other for ever", "bold"))
        receipt = await self._bus.publish("chat.alice", "Here is the report.")
        return await self._session(receipt.session, "the thanks to stop")

    async def _session(self, session: str, what: str) -> SessionReport:
        core = core_of(self._bus)
        ledger, settings = (await core.admin()).ledger, core.project.settings

        async def finished_report() -> SessionReport | None:
            report = await ledger.read(lambda tx: session_report(tx, session, settings))
            return report if _is_over(report) else None

        return await self._processes.until(what, finished_report)


def _is_over(report: SessionReport) -> bool:
    """A message in the state "sent" is not finished: an agent will still take it."""
    states = {message.state for message in report.messages}
    return bool(states) and states <= {"done", "skipped", "held"}


def _killed(pid: int) -> Line:
    return Line(f"kill -9 {pid}", "red") + ", and restart it."

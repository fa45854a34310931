"""Poll the broker in the background, so that no page request waits for it or writes to it."""

import asyncio

from fiamme.bus.admin import Admin
from fiamme.bus.ledger.transaction import Transaction
from fiamme.bus.reports.status import Status, count_pauses, status_report, wrong_ledger
from fiamme.bus.reports.subscribers import Subscribers, recorded_subscribers, subscribers
from fiamme.protocols.errors import FiammeError
from fiamme.protocols.text import describe_error

EVERY_SECONDS = 3.0
TIMEOUT_SECONDS = 10.0


class StatusPoller:
    def __init__(self, admin: Admin) -> None:
        self._admin = admin
        self._latest = Status(time=0.0)
        self._subscribers: Subscribers | None = None
        self._error: str | None = None

    async def run(self) -> None:
        while True:
            await asyncio.sleep(EVERY_SECONDS)
            await self.poll()

    async def poll(self) -> None:
        try:
            async with asyncio.timeout(TIMEOUT_SECONDS):
                # While no agent runs, nobody else records the duplicates that the broker drops.
                await self._admin.catch_up()
                self._latest = await status_report(self._admin.broker, self._admin.ledger)
                self._subscribers = await subscribers(self._admin.broker, self._admin.ledger.id)
            self._error = None
        except FiammeError as error:
            self._error = str(error)
        except TimeoutError:
            self._error = "the broker is slow to answer; check that it is healthy"
        except Exception as error:  # the page must say that its backlog is out of date
            self._error = describe_error(error)

    def subscribers(self, tx: Transaction) -> Subscribers:
        return self._subscribers or recorded_subscribers(tx, self._admin.broker.streams.rules)

    def add_broker_status(self, status: Status) -> None:
        """Add the latest poll to a status that was read from the ledger."""
        agents = {agent.name: agent for agent in status.agents}
        for seen in self._latest.agents:
            agent = agents.setdefault(seen.name, seen)
            agent.in_broker, agent.patterns = seen.in_broker, seen.patterns
            if (agent.state, seen.state) == ("stopped", "elsewhere"):
                agent.state, agent.ledger = "elsewhere", seen.ledger
        status.agents = [agents[name] for name in sorted(agents)]
        count_pauses(status)
        if problem := wrong_ledger(status.agents):
            status.problems.append(problem)
        status.problems += [line for each in self._latest.backlog for line in each.warnings()]
        if not self._admin.broker.connection.up.is_set():
            status.problems.append("the broker is out of reach, so its backlog may be out of date")
        elif self._error:
            status.problems.append(f"the backlog may be out of date: {self._error}")

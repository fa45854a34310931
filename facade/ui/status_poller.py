"""Watching the broker in the background, so that no page waits for it, or writes to it."""

import asyncio

from fiamme.bus.admin import Admin
from fiamme.bus.reports.status import Status, status_report, wrong_ledger
from fiamme.protocols.errors import FiammeError
from fiamme.protocols.text import describe_error

EVERY_SECONDS = 3.0
PATIENCE_SECONDS = 10.0


class StatusPoller:
    def __init__(self, admin: Admin) -> None:
        self._admin = admin
        self._seen = Status(time=0.0)
        self._trouble: str | None = None

    async def watch(self) -> None:
        while True:
            await asyncio.sleep(EVERY_SECONDS)
            await self.look()

    async def look(self) -> None:
        try:
            async with asyncio.timeout(PATIENCE_SECONDS):
                # While no agent runs, nobody else records the duplicates that the broker drops.
                await self._admin.catch_up()
                self._seen = await status_report(self._admin.broker, self._admin.ledger)
            self._trouble = None
        except FiammeError as error:
            self._trouble = str(error)
        except TimeoutError:
            self._trouble = "the broker is slow to answer; check that it is healthy"
        except Exception as error:  # the page must not go on showing an old backlog as new
            self._trouble = describe_error(error)

    def complete(self, status: Status) -> None:
        """Add to the ledger's status what only the broker knows."""
        agents = {agent.name: agent for agent in status.agents}
        for seen in self._seen.agents:
            agent = agents.setdefault(seen.name, seen)
            agent.in_broker, agent.patterns = seen.in_broker, seen.patterns
            if (agent.state, seen.state) == ("stopped", "elsewhere"):
                agent.state, agent.ledger = "elsewhere", seen.ledger
        status.agents = [agents[name] for name in sorted(agents)]
        if problem := wrong_ledger(status.agents):
            status.problems.append(problem)
        status.problems += [line for each in self._seen.backlog for line in each.warnings()]
        if not self._admin.broker.connection.up.is_set():
            status.problems.append("the broker is out of reach, so its backlog may be out of date")
        elif self._trouble:
            status.problems.append(f"the backlog may be out of date: {self._trouble}")

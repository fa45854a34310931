"""Open a project's broker and ledger for a command, without creating either."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import TypeVar

from fiamme.bus import once
from fiamme.bus.admin import Admin
from fiamme.bus.broker.broker import Broker
from fiamme.bus.config import Project
from fiamme.bus.ledger.ledger import Ledger
from fiamme.bus.ledger.transaction import Transaction
from fiamme.bus.local.broker import FOLDER
from fiamme.bus.reports.status import AgentStatus, mark_if_elsewhere, other_ledgers, wrong_ledger
from fiamme.cli.render.terminal import warn
from fiamme.protocols.errors import BrokerError, FiammeError, UsageError
from fiamme.protocols.secrets import redact
from fiamme.protocols.settings.addresses import is_postgres
from fiamme.protocols.settings.rules import Rules

R = TypeVar("R")

REGISTRY_TIMEOUT = 3.0

_warn_once = cache(warn)


@dataclass
class Connections:
    """`broker` is None if it is unreachable, or if this namespace has never used it."""

    ledger: Ledger | None = None
    broker: Broker | None = None
    unreachable: BrokerError | None = None


def has_broker(project: Project) -> bool:
    """False if connecting would have to create a local broker and its state folder."""
    return bool(project.settings.urls) or (project.state / FOLDER).is_dir()


@asynccontextmanager
async def open_ledger(location: str, namespace: str) -> AsyncIterator[Ledger]:
    """Open a ledger without a broker."""
    ledger = Ledger(location, namespace)
    try:
        await ledger.open()
        yield ledger
    finally:
        await ledger.close()


@asynccontextmanager
async def open_connections(project: Project) -> AsyncIterator[Connections]:
    """Open the broker and the ledger, and copy the broker's waiting notices into the ledger."""
    opened, location = Connections(), ledger_of(project)
    async with AsyncExitStack() as stack:
        try:
            opened.broker = await stack.enter_async_context(broker_of(project))
        except BrokerError as error:
            opened.unreachable = error
        if location and opened.broker:
            opened.ledger = Ledger(location, project.settings.namespace)
            admin = Admin(opened.broker, opened.ledger)
            stack.push_async_callback(admin.close)
            await admin.open()
            await admin.catch_up()
        elif location:
            opening = open_ledger(location, project.settings.namespace)
            opened.ledger = await stack.enter_async_context(opening)
        yield opened


@asynccontextmanager
async def broker_of(project: Project) -> AsyncIterator[Broker | None]:
    """Yield None for a namespace that is not in use yet. A `Bus` would set it up instead."""
    if not has_broker(project):
        yield None
        return
    broker = Broker(project)
    try:
        await broker.connection.open()
        in_use = await broker.streams.registry.get(broker.names.rules, Rules)
        if in_use:
            await broker.streams.load()
        yield broker if in_use else None
    finally:
        await broker.close()


def ledger_of(project: Project) -> str | None:
    """The ledger's location, or None if its file or its tables do not exist yet."""
    location, namespace = once.existing_ledger(project), project.settings.namespace
    if location and once.is_set_up(location, namespace):
        return location
    if named := project.settings.ledger:
        which = f" for the namespace {namespace}" if location else ""
        missing = (
            f"there is no ledger at {redact(named)}{which}; check the name or, if nothing has "
            "run yet, start an agent, which makes it"
        )
        if not (is_postgres(named) or Path(named).parent.is_dir()):
            raise UsageError(missing)
        _warn_once(missing)  # not an error: tasks can be published before an agent has run
    return None


def check_other_ledgers(project: Project, *, found: bool) -> bool:
    """Warn about agents that use other ledgers, and return whether there are any.

    It is an error if the report `found` nothing and no agent uses this ledger. An empty report
    would otherwise suggest that all is well.
    """
    try:
        agents = asyncio.run(_registered_agents(project))
    except (FiammeError, TimeoutError) as error:
        cause = str(error) or "it is slow to answer"
        warn(f"the broker could not say whether agents use other ledgers: {cause}")
        return False
    if not found and (problem := wrong_ledger(agents)):
        raise UsageError(problem)
    if others := other_ledgers(agents):
        warn(f"this leaves out other ledgers: {others}")
    return bool(others)


async def _registered_agents(project: Project) -> list[AgentStatus]:
    # A local broker may have to start first, which has a time limit of its own.
    seconds = REGISTRY_TIMEOUT if project.settings.urls else None
    async with asyncio.timeout(seconds), broker_of(project) as broker:
        records = await broker.streams.registry.agents() if broker else []
    ledger_id = None
    if records and (location := ledger_of(project)):
        async with open_ledger(location, project.settings.namespace) as ledger:
            ledger_id = ledger.id
    agents = [AgentStatus(name=record.name) for record in records]
    for agent, record in zip(agents, records, strict=True):
        mark_if_elsewhere(agent, record, ledger_id)
    return agents


def read_ledgers(project: Project, query: Callable[[Transaction], list[R]]) -> list[R]:
    """Run the query on the project's ledger and on that of `fiamme once`, if they exist."""

    async def read(location: str) -> list[R]:
        async with open_ledger(location, project.settings.namespace) as ledger:
            return await ledger.read(query)

    locations = [*filter(None, dict.fromkeys([ledger_of(project), once.separate_ledger(project)]))]
    if locations:
        once.review(project)
    return [row for location in locations for row in asyncio.run(read(location))]


def newest(rows: list[R], time: Callable[[R], float], limit: int) -> list[R]:
    """The newest `limit` rows, with a warning if there are more."""
    if len(rows) > limit:
        warn(f"these are only the newest {limit:,}; raise --limit for more")
    return sorted(rows, key=time, reverse=True)[:limit]

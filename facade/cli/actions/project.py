"""Opening a project for a report. Nothing is created where there is nothing."""

import asyncio
import os
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager, closing
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import TypeVar

from fiamme.bus import once
from fiamme.bus.admin import Admin
from fiamme.bus.broker.broker import Broker
from fiamme.bus.config import Project
from fiamme.bus.ledger.ledger import Ledger
from fiamme.bus.ledger.migrations import connect
from fiamme.bus.ledger.transaction import Transaction
from fiamme.bus.local.broker import FOLDER
from fiamme.bus.reports.status import AgentStatus, mark_if_elsewhere, other_ledgers, wrong_ledger
from fiamme.cli.render.terminal import warn
from fiamme.protocols.errors import BrokerError, FiammeError, UsageError
from fiamme.protocols.secrets import redact
from fiamme.protocols.settings.addresses import is_postgres
from fiamme.protocols.settings.rules import Rules

R = TypeVar("R")

ASKING_SECONDS = 3.0

_warn_once = cache(warn)


@dataclass
class View:
    """`broker` is None if it is unreachable, or if this namespace has never used it."""

    ledger: Ledger | None = None
    broker: Broker | None = None
    unreachable: BrokerError | None = None


def existing_ledger(project: Project) -> str | None:
    """Where the project's ledger is, or None if it is a file that nothing has made yet."""
    location = project.settings.ledger or str(project.state / "ledger.db")
    return location if is_postgres(location) or os.path.exists(location) else None


def has_broker(project: Project) -> bool:
    """False if connecting would make a local broker, and its state folder, from nothing."""
    return bool(project.settings.urls) or (project.state / FOLDER).is_dir()


@asynccontextmanager
async def open_ledger(location: str, namespace: str) -> AsyncIterator[Ledger]:
    """A ledger alone, with no broker."""
    ledger = Ledger(location, namespace)
    try:
        await ledger.open()
        yield ledger
    finally:
        await ledger.close()


@asynccontextmanager
async def view_of(project: Project) -> AsyncIterator[View]:
    """Both sides, with what was announced while no agent ran brought into the ledger."""
    view, location = View(), ledger_of(project)
    async with AsyncExitStack() as stack:
        try:
            view.broker = await stack.enter_async_context(broker_of(project))
        except BrokerError as error:
            view.unreachable = error
        if location and view.broker:
            view.ledger = Ledger(location, project.settings.namespace)
            admin = Admin(view.broker, view.ledger)
            stack.push_async_callback(admin.close)
            await view.ledger.open()
            await admin.catch_up()
        elif location:
            opening = open_ledger(location, project.settings.namespace)
            view.ledger = await stack.enter_async_context(opening)
        yield view


@asynccontextmanager
async def broker_of(project: Project) -> AsyncIterator[Broker | None]:
    """Unlike a Bus, it does not set up a namespace that it is the first to use."""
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
    """Where the ledger is, or None if opening it would have to make it."""
    location, namespace = existing_ledger(project), project.settings.namespace
    if location:
        with closing(connect(location, namespace)) as database:
            database.giving_up.set()
            database.begin(write=False)
            if database.is_set_up():
                return location
    if named := project.settings.ledger:
        which = f" for the namespace {namespace}" if location else ""
        missing = (
            f"there is no ledger at {redact(named)}{which}; check the name or, if nothing has "
            "run yet, start an agent, which makes it"
        )
        if not (is_postgres(named) or Path(named).parent.is_dir()):
            raise UsageError(missing)
        _warn_once(missing)  # tasks can be published, looked at and cancelled before a first run
    return None


def mind_other_ledgers(project: Project, *, found: bool) -> bool:
    """Warn of agents that a report on this ledger leaves out, and say whether there are any.

    Having `found` nothing where no agent writes is an error, lest it pass for an all-clear.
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
    seconds = ASKING_SECONDS if project.settings.urls else None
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
    """From the project's ledger and from that of `fiamme once`, where they exist."""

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

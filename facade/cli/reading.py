"""Opening a project for a report. Nothing is created where there is nothing."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager, closing
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from fiamme.bus import once
from fiamme.bus.broker.broker import Broker
from fiamme.bus.config import Project
from fiamme.bus.desk import Desk
from fiamme.bus.ledger.ledger import Ledger
from fiamme.bus.ledger.migrations import connect
from fiamme.bus.ledger.transaction import Transaction
from fiamme.protocols.errors import BrokerError, UsageError
from fiamme.protocols.rules import Rules

from .common import existing_ledger, has_broker, open_ledger

R = TypeVar("R")


@dataclass
class View:
    """`broker` is None if it is unreachable, or if this namespace has never used it."""

    ledger: Ledger | None = None
    broker: Broker | None = None
    unreachable: BrokerError | None = None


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
            desk = Desk(view.broker, view.ledger)
            stack.push_async_callback(desk.close)
            await view.ledger.open()
            await desk.catch_up()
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
    location, named = existing_ledger(project), project.settings.ledger
    if location is None:
        if named and not Path(named).parent.is_dir():
            raise UsageError(f"there is no ledger at {named}; check the path")
        return None
    with closing(connect(location, project.settings.namespace)) as database:
        database.giving_up.set()
        database.begin(write=False)
        return location if database.is_set_up() else None


def read_ledgers(project: Project, logic: Callable[[Transaction], R]) -> list[R]:
    """From the project's ledger and from that of `fiamme once`, where they exist."""

    async def read(location: str) -> R:
        async with open_ledger(location, project.settings.namespace) as ledger:
            return await ledger.read(logic)

    locations = [*filter(None, dict.fromkeys([ledger_of(project), once.separate_ledger(project)]))]
    if locations:
        once.review(project)
    return [asyncio.run(read(location)) for location in locations]

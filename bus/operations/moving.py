"""Moving agents to another ledger.

The broker's record of an agent decides which ledger it may start on. The record names the old
ledger, then neither while the history is copied, then the new one. So replicas never run on both.
"""

from collections.abc import Sequence

from msgspec import Struct
from msgspec.structs import replace

from fiamme.bus.admin import Admin
from fiamme.bus.broker.broker import Broker
from fiamme.bus.broker.registry import AgentRecord
from fiamme.bus.ledger.ledger import Ledger
from fiamme.bus.store import runs
from fiamme.bus.store.leases import Lease
from fiamme.protocols.errors import UsageError

from .history import Copier
from .replicas import records_of, refuse_live

MOVING = "moving from "


class Moved(Struct, frozen=True, kw_only=True):
    agents: list[str]
    rows: dict[str, int]
    """What this run copied, by table."""
    own_tables: list[str]
    """The agents that have tables of their own, which are not copied."""


async def move(admin: Admin, target: Ledger, names: Sequence[str]) -> Moved:
    """With no names, move all of the ledger's agents, its `once` keys and its unsent messages."""
    broker, source, everything = admin.broker, admin.ledger, not names
    if source.id == target.id:
        raise UsageError(
            f"{target.describe()} is the same ledger, or a copy of it; name another with --to"
        )
    at_source = (source.id, MOVING + source.id)
    records = await _chosen(broker, names, (*at_source, target.id), source)
    leaving = [record for record in records if record.ledger_id in at_source]
    agents = [record.name for record in leaving]
    must_be_stopped = None if everything else agents
    await refuse_live(source, must_be_stopped)
    halfway = f"{source.describe()} (its move is unfinished: run `fiamme ledger move` again)"
    for record in leaving:
        await assign(broker, record, MOVING + source.id, halfway)
    try:
        await refuse_live(source, must_be_stopped)  # one may have started just before the switch
    except UsageError:
        for record in leaving:
            fenced = replace(record, ledger_id=MOVING + source.id)
            await assign(broker, fenced, record.ledger_id, record.ledger)
        raise
    await source.write(Lease(0).take_over)
    await source.write(runs.review)
    await admin.catch_up()
    once = [runs.AGENT] if everything else []
    rows = await Copier(source, target, agents + once).copy_history()
    for record in leaving:
        await assign(
            broker, replace(record, ledger_id=MOVING + source.id), target.id, target.describe()
        )
    moved = [record.name for record in records]
    rest = Copier(source, target, moved + once)
    rows["outbox"] = await rest.hand_over_unsent(everything=everything)
    await rest.clear_unfinished()
    with_tables = {agent for (agent,) in await source.read(lambda tx: tx.run("agents_with_tables"))}
    return Moved(agents=moved, rows=rows, own_tables=sorted(with_tables.intersection(moved)))


async def assign(broker: Broker, seen: AgentRecord, ledger_id: str, ledger: str) -> None:
    """Record the agent's ledger, unless somebody has changed it since it was `seen`."""

    async def change(record: AgentRecord | None, _: float) -> AgentRecord:
        if record is None or record.ledger_id not in (seen.ledger_id, ledger_id):
            raise UsageError(
                f"another command has just moved or retired {seen.name}; see `fiamme doctor`"
            )
        return replace(record, ledger_id=ledger_id, ledger=ledger)

    await broker.streams.registry.update(broker.names.agent(seen.name), AgentRecord, change)


async def _chosen(
    broker: Broker, names: Sequence[str], ledgers: Sequence[str], source: Ledger
) -> list[AgentRecord]:
    if not names:
        here = await source.read(lambda tx: tx.run("agents_with_unfinished"))
        # An agent that the target already has counts only if an earlier run left work behind.
        return [
            record
            for record in await broker.streams.registry.agents()
            if record.ledger_id in ledgers[:-1]
            or (record.ledger_id == ledgers[-1] and (record.name,) in here)
        ]
    records = await records_of(broker, names)
    for record in records:
        if record.ledger_id not in ledgers:
            raise UsageError(
                f"{record.name} keeps its history in {record.ledger}, not in {source.describe()}; "
                "name that one with --ledger, or use `fiamme ledger recover` if it is lost"
            )
    return records

"""`fiamme ledger`: move agents to another ledger, recover from losing one, or retire them."""

import asyncio
import math
import os
import time
from collections import Counter
from datetime import datetime
from typing import Annotated
from zoneinfo import ZoneInfo

import typer

from fiamme.bus.config import Project, load_project
from fiamme.bus.ledger.migrations import location_of
from fiamme.bus.once import existing_ledger
from fiamme.bus.operations import moving, recovery
from fiamme.bus.operations.replicas import records_of, refuse_live
from fiamme.cli.actions.project import has_broker, open_ledger
from fiamme.cli.options import ConfigOption, LedgerOption, UrlOption
from fiamme.cli.render.terminal import say, warn
from fiamme.core import Core
from fiamme.protocols.calendar.durations import parse_duration
from fiamme.protocols.errors import UsageError
from fiamme.protocols.hints import quoted
from fiamme.protocols.secrets import redact
from fiamme.protocols.settings.addresses import is_postgres, ledger_address

app = typer.Typer(
    add_completion=False,
    rich_markup_mode=None,
    no_args_is_help=True,
    help="Move agents to another ledger, recover from losing one, or retire agents that are gone.",
)

Agents = Annotated[list[str] | None, typer.Argument(metavar="[AGENT]...", show_default=False)]
YesOption = Annotated[bool, typer.Option("--yes", help="Do it. Without this, nothing changes.")]

_COPIED = {
    "inbox": "finished",
    "work": "unfinished",
    "outbox": "unsent",
    "incidents": "incidents",
    "steps": "steps",
    "effects": "effects",
}


@app.command()
def move(
    to: Annotated[str, typer.Option("--to", metavar="PATH|URL", help="The new ledger.")],
    agents: Agents = None,
    url: UrlOption = None,
    ledger: LedgerOption = None,
    config: ConfigOption = None,
) -> None:
    """Move stopped agents, with their history, to another ledger.

    With no AGENT it moves all of this ledger's agents, and its `once` keys. It is safe to run
    again after an interruption. Tables that agents made for themselves are not copied.
    """
    core, target = _core(url, ledger, config), ledger_address(to, "--to")
    if not existing_ledger(core.project):
        raise UsageError("there is no ledger here to move from; name it with --ledger")
    target = target if is_postgres(target) else os.path.abspath(os.path.expanduser(target))

    async def run() -> moving.Moved:
        async with core, open_ledger(target, core.project.settings.namespace) as new:
            return await moving.move(await core.admin(), new, agents or [])

    moved = asyncio.run(run())
    say(
        f"moved {', '.join(moved.agents) or 'no agent'} to {redact(target)}",
        "copied: " + ", ".join(f"{moved.rows[table]} {what}" for table, what in _COPIED.items()),
        f"Now set `ledger` to it for {'these agents' if agents else 'them, `once` and bus.stage'}.",
    )
    if moved.own_tables:
        warn(
            f"the tables that {', '.join(moved.own_tables)} made with schema= were NOT copied; "
            "copy their rows yourself before the agent starts"
        )


@app.command(short_help="Recover after a ledger was lost, or restored from a backup.")
def recover(
    agents: Annotated[list[str], typer.Argument(metavar="AGENT...", show_default=False)],
    since: Annotated[
        str,
        typer.Option(
            "--since",
            metavar="WHEN",
            help='Deliver again from: all, none, a time (2030-01-31T02:00) or an age ("6h").',
        ),
    ] = "all",
    yes: YesOption = False,
    url: UrlOption = None,
    ledger: LedgerOption = None,
    config: ConfigOption = None,
) -> None:
    """Continue with this ledger, after the agents' own was lost or restored from a backup.

    Unfinished messages lived only in the ledger, so the broker delivers again what it still has.
    Work that this ledger does not remember is done again.
    """
    core = _core(url, ledger, config)
    start = _parse_since(since, core.project)

    async def run() -> None:
        async with core:
            records = await records_of(core.broker, agents)
            again: Counter[str | None] = Counter()
            for rewind in await recovery.plan_rewinds(core.broker, records, start):
                again[rewind.consumer.agent] += rewind.messages
            for record in records:
                say(
                    f"{record.name}, whose ledger was {record.ledger}: "
                    f"up to {again[record.name]} message(s) are delivered again"
                )
            say(
                f"The ledger from now on: {redact(location_of(core.project))}",
                "May repeat: each of those that this ledger does not remember, with its steps, its "
                "effects and what it publishes; and work whose key or period it has forgotten.",
                "Lost, unless this ledger has them: staged rows, agents' tables, and unfinished "
                + ("messages from earlier." if start else "messages past retention."),
            )
            _require_yes(yes)
            await recovery.recover(core.broker, (await core.admin()).ledger, records, start)
            say(f"recovered; {', '.join(agents)} can start on this ledger")

    asyncio.run(run())


@app.command(short_help="Forget agents that are gone, and leftover consumers.")
def retire(
    agents: Agents = None,
    yes: YesOption = False,
    url: UrlOption = None,
    ledger: LedgerOption = None,
    config: ConfigOption = None,
) -> None:
    """Make the broker forget agents that are gone, and remove leftover consumers.

    With no AGENT it removes only the consumers of patterns that no agent has any more. It
    deletes no message and no history.
    """
    core, names = _core(url, ledger, config), agents or []

    async def run() -> None:
        async with core:
            await records_of(core.broker, names)
            if names and existing_ledger(core.project):
                await refuse_live((await core.admin()).ledger, names)
            found = await recovery.to_retire(core.broker, names)
            for consumer in found:
                whose = consumer.agent or f"leftover {consumer.info['name']}"
                say(f"{whose}: a consumer of {consumer.pattern}, with {consumer.waiting} waiting")
            if not (found or names):
                say("nothing is left over")
                return
            if names:
                say("An agent that comes back is new: on another ledger it would repeat its work.")
            _require_yes(yes)
            await recovery.retire(core.broker, names)
            say(f"removed {len(found)} consumer(s) and {len(names)} agent(s)")

    asyncio.run(run())


def _core(url: str | None, ledger: str | None, config: str | None) -> Core:
    if not has_broker(project := load_project(url, ledger, config)):
        raise UsageError("no agent has run here; go to the project's folder, or give --url")
    return Core(project)


def _require_yes(yes: bool) -> None:
    if not yes:
        raise UsageError("nothing was changed; add --yes to go ahead")


def _parse_since(text: str, project: Project) -> float:
    if text in ("all", "none"):
        return 0.0 if text == "all" else math.inf
    try:
        moment = datetime.fromisoformat(text)
    except ValueError:
        try:
            return max(0.0, time.time() - parse_duration(text))
        except UsageError:
            raise UsageError(
                f"--since {quoted(text)} is not understood; give all, none, "
                'a time such as 2030-01-31T02:00, or an age such as "6h"'
            ) from None
    zone = moment.tzinfo or ZoneInfo(project.settings.timezone)
    if (seconds := moment.replace(tzinfo=zone).timestamp()) > time.time():
        raise UsageError(f"--since {text} is in the future, in {zone}; give an earlier time")
    return max(0.0, seconds)

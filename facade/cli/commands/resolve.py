"""`resume` and `cancel`: apply the decision to an incident or a session, and report it."""

import asyncio
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Annotated, Literal

import msgspec
import typer

from fiamme.bus import once
from fiamme.bus.store import decisions, verdicts
from fiamme.bus.store.incidents import Incident
from fiamme.cli.actions.project import has_broker, ledger_of
from fiamme.cli.options import ConfigOption, JsonOption, LedgerOption, UrlOption
from fiamme.cli.render.terminal import print_json, say
from fiamme.cli.render.words import count, short
from fiamme.client import Bus, core_of
from fiamme.protocols.errors import UsageError

Action = Literal["resumed", "cancelled"]
IdArgument = Annotated[
    str, typer.Argument(metavar="ID", help="An incident or a session. A prefix is enough.")
]


class Resolution(msgspec.Struct, kw_only=True):
    action: Action
    changed: bool
    session: str | None = None
    """Set if the id named a session, not an incident."""
    incidents: list[Incident]
    """The incidents as they were before the command."""


def resume(
    id: IdArgument,
    did: Annotated[
        bool, typer.Option("--happened", help="The effect in doubt happened: do not repeat it.")
    ] = False,
    did_not: Annotated[
        bool, typer.Option("--not-happened", help="The effect in doubt did not happen: do it.")
    ] = False,
    intent: Annotated[
        str | None, typer.Option(metavar="TEXT", help="A corrected objective for a held session.")
    ] = None,
    forget: Annotated[
        list[str] | None,
        typer.Option(metavar="STEP", help="Run this stored step again. It can be repeated."),
    ] = None,
    as_json: JsonOption = False,
    url: UrlOption = None,
    ledger: LedgerOption = None,
    config: ConfigOption = None,
) -> None:
    """Let held messages continue, with their limits reset. It is safe to repeat."""
    if did and did_not:
        raise UsageError("give --happened or --not-happened, not both")
    happened = did if did or did_not else None
    bus = Bus(url, ledger=ledger, config=config)
    apply = partial(bus.resume, happened=happened, intent=intent, forget=forget or ())
    of_once = once.resume(core_of(bus).project, id, happened)
    if of_once is None:
        _report(asyncio.run(_decide(bus, id, "resumed", apply)), as_json, happened)
    else:
        _report(_resolution("resumed", of_once), as_json, happened)


def cancel(
    id: IdArgument,
    as_json: JsonOption = False,
    url: UrlOption = None,
    ledger: LedgerOption = None,
    config: ConfigOption = None,
) -> None:
    """Skip an incident's messages, or end a session for every agent. It is safe to repeat."""
    bus = Bus(url, ledger=ledger, config=config)
    of_once = once.cancel(core_of(bus).project, id)
    if of_once is None:
        _report(asyncio.run(_decide(bus, id, "cancelled", bus.cancel)), as_json)
    else:
        _report(_resolution("cancelled", of_once), as_json)


def _resolution(action: Action, incidents: list[Incident]) -> Resolution:
    changed = any(incident.closed is None for incident in incidents)
    return Resolution(action=action, changed=changed, incidents=incidents)


async def _decide(
    bus: Bus, id: str, action: Action, apply: Callable[[str], Awaitable[list[Incident]]]
) -> Resolution:
    core, prefix = core_of(bus), decisions.check_prefix(id)
    if not (ledger_of(core.project) or has_broker(core.project)):
        raise UsageError(
            f"no incident or session starts with {prefix}, since nothing has run here; "
            "change to the project's folder, or give --config"
        )
    async with bus:
        admin = await core.admin(caught_up=True)
        target = await admin.find(id)
        before = await admin.ledger.read(lambda tx: verdicts.current(tx, target.id))
        resolution = _resolution(action, await apply(target.id))
        if target.kind == "session":
            after = await admin.ledger.read(lambda tx: verdicts.current(tx, target.id))
            resolution.session = target.id
            resolution.changed |= after != before
        return resolution


def _report(resolution: Resolution, as_json: bool, happened: bool | None = None) -> None:
    if as_json:
        print_json(resolution)
        return
    for incident in resolution.incidents:
        say(_about(incident, resolution.action, happened))
    if resolution.session:
        session = f"Session {short(resolution.session)}"
        if resolution.action == "cancelled":
            done = "is cancelled: its messages will be skipped"
            say(f"{session} {done if resolution.changed else 'was cancelled already'}.")
        elif not resolution.incidents:
            say(
                f"{session} {'is resumed' if resolution.changed else 'is not held: nothing to do'}."
            )


def _about(incident: Incident, action: Action, happened: bool | None) -> str:
    name = f"{incident.kind} incident {short(incident.id)}"
    if incident.closed is not None:
        return f"The {name} was {incident.state} already: nothing to do."
    held = count(incident.held, "message")
    if incident.session is None and action == "resumed":
        result = "it counts as done" if happened else "the next run will go ahead"
    elif action == "cancelled":
        result = f"{held} skipped"
        if incident.whole_session and incident.session:
            result += f", and session {short(incident.session)} is over"
    elif incident.state == "observed":
        result = "it had stopped nothing"
    else:
        result = f"{held} will go on as soon as an agent runs"
        if happened is not None:
            result += ", without the effect" if happened else ", and the effect will be done"
    return f"{action.capitalize()} {name}: {result}."

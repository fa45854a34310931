"""`resume` and `cancel`: apply the decision to an incident or a session, and report it."""

import asyncio
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Literal

import msgspec

from fiamme.bus import once
from fiamme.bus.store import decisions, verdicts
from fiamme.bus.store.incidents import Incident
from fiamme.cli.actions.project import has_broker
from fiamme.cli.render.json_output import print_json
from fiamme.cli.render.terminal import say
from fiamme.cli.render.words import count, short
from fiamme.client import Bus, core_of
from fiamme.protocols.errors import UsageError

from .project import ledger_of

Action = Literal["resumed", "cancelled"]


class Resolution(msgspec.Struct, kw_only=True):
    action: Action
    changed: bool
    session: str | None = None
    """Set if the id named a session, not an incident."""
    incidents: list[Incident]
    """The incidents as they were before the command."""


def resume(bus: Bus, id: str, happened: bool | None, intent: str | None) -> Resolution:
    if (incidents := once.resume(core_of(bus).project, id, happened)) is not None:
        return _resolution("resumed", incidents)
    apply = partial(bus.resume, happened=happened, intent=intent)
    return asyncio.run(_decide(bus, id, "resumed", apply))


def cancel(bus: Bus, id: str) -> Resolution:
    if (incidents := once.cancel(core_of(bus).project, id)) is not None:
        return _resolution("cancelled", incidents)
    return asyncio.run(_decide(bus, id, "cancelled", bus.cancel))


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
            resolution.session, resolution.changed = (
                target.id,
                resolution.changed or after != before,
            )
        return resolution


def report(resolution: Resolution, as_json: bool, happened: bool | None = None) -> None:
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

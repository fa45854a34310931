"""`resume` and `cancel`: apply the decision to an incident or a session, and report it."""

import asyncio
from collections.abc import Callable
from functools import partial
from typing import Annotated

import typer

from fiamme.bus import once
from fiamme.bus.ledger.transaction import Transaction
from fiamme.bus.store import decisions
from fiamme.bus.store.decisions import Target
from fiamme.bus.store.held import Action, Decided
from fiamme.bus.store.incidents import Incident
from fiamme.bus.store.resolution import Resolution, of_incidents, resolve
from fiamme.cli.actions.project import has_broker, ledger_of
from fiamme.cli.options import ConfigOption, JsonOption, LedgerOption, UrlOption
from fiamme.cli.render.terminal import print_json, say
from fiamme.cli.render.words import count, settlement, short
from fiamme.client import Bus, core_of
from fiamme.protocols.errors import UsageError

IdArgument = Annotated[
    str, typer.Argument(metavar="ID", help="An incident or a session. A prefix is enough.")
]
MessageOption = Annotated[
    str | None, typer.Option(metavar="ID", help="Only this one of the incident's messages.")
]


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
    message: MessageOption = None,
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
    apply = partial(
        resolve,
        action="resumed",
        message=message,
        happened=happened,
        intent=intent,
        forget=forget or (),
    )
    of_once = None if message is not None else once.resume(core_of(bus).project, id, happened)
    if of_once is None:
        _report(asyncio.run(_decide(bus, id, apply)), as_json, happened)
    else:
        _report(of_incidents("resumed", of_once), as_json, happened)


def cancel(
    id: IdArgument,
    message: MessageOption = None,
    as_json: JsonOption = False,
    url: UrlOption = None,
    ledger: LedgerOption = None,
    config: ConfigOption = None,
) -> None:
    """Skip an incident's messages, or end a session for every agent. It is safe to repeat."""
    bus = Bus(url, ledger=ledger, config=config)
    of_once = None if message is not None else once.cancel(core_of(bus).project, id)
    if of_once is None:
        apply = partial(resolve, action="cancelled", message=message)
        _report(asyncio.run(_decide(bus, id, apply)), as_json)
    else:
        _report(of_incidents("cancelled", of_once), as_json)


async def _decide(
    bus: Bus, id: str, apply: Callable[[Transaction, Target], Resolution]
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
        return await admin.decide(lambda tx: apply(tx, target))


def _report(resolution: Resolution, as_json: bool, happened: bool | None = None) -> None:
    if as_json:
        print_json(resolution)
        return
    if resolution.message:
        say(_about_message(resolution.message, resolution))
        return
    for incident in resolution.incidents:
        say(_about(incident, resolution.action, happened))
    if resolution.session:
        session = f"Session {short(resolution.session)}"
        if resolution.action == "cancelled":
            done = "is cancelled: its messages will be skipped"
            say(f"{session} {done if resolution.changed else 'was cancelled already'}.")
            if resolution.changed and resolution.had_finished:
                say("This ledger had already handled all that it had of it. That is not undone.")
        elif not resolution.incidents:
            say(
                f"{session} {'is resumed' if resolution.changed else 'is not held: nothing to do'}."
            )


def _about_message(message: Decided, resolution: Resolution) -> str:
    name, [incident] = f"message {short(message.id)}", resolution.incidents
    if incident.closed is not None:
        return _about(incident, resolution.action, None)
    if not resolution.changed:
        return f"The incident does not hold {name}, which is {message.state}: nothing to do."
    batch = f", with the {message.others:,} more of its batch" if message.others else ""
    return f"{resolution.action.capitalize()} {name}{batch}."


def _about(incident: Incident, action: Action, happened: bool | None) -> str:
    name = f"{incident.kind} incident {short(incident.id)}"
    if incident.closed is not None:
        said = settlement(incident.evidence.get("happened"))
        ending = f" A person said {said}." if said else ""
        return f"The {name} was {incident.state} already: nothing to do.{ending}"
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

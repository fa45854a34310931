"""`fiamme incidents`: what was stopped, why, and what to type next."""

import json
import time
from collections.abc import Iterator
from functools import partial
from typing import Annotated

import msgspec
import typer

from fiamme.bus.config import Project, load_project
from fiamme.bus.reports.session import named_incidents
from fiamme.bus.store import decisions, held, incidents
from fiamme.bus.store.incidents import HeldMessage, Incident
from fiamme.cli.actions.project import check_other_ledgers, newest, read_ledgers
from fiamme.cli.options import ConfigOption, JsonOption, LedgerOption, UrlOption
from fiamme.cli.render.terminal import Line, print_json, say, table
from fiamme.cli.render.words import count, moment, repeated_options, settlement, short, span
from fiamme.protocols.errors import UsageError
from fiamme.protocols.text import one_line


def command(
    id: Annotated[
        str | None,
        typer.Argument(metavar="ID", help="Show this incident, or this session's, in full."),
    ] = None,
    everything: Annotated[
        bool, typer.Option("--all", help="Include resumed and cancelled incidents.")
    ] = False,
    messages: Annotated[
        bool, typer.Option("--messages", help="List every message that ID holds, in full.")
    ] = False,
    limit: Annotated[int, typer.Option(min=1, metavar="N", help="List at most N.")] = 1000,
    as_json: JsonOption = False,
    url: UrlOption = None,
    ledger: LedgerOption = None,
    config: ConfigOption = None,
) -> None:
    """List the open incidents, newest first, or show one with its evidence. It needs no broker.

    With an ID, --json has the held messages' whole payloads.
    """
    project, options = load_project(url, ledger, config), repeated_options(url, ledger, config)
    if messages:
        if id is None:
            raise UsageError("--messages needs an incident's id; `fiamme incidents` lists them")
        _list_messages(project, _named(project, id), as_json)
        return
    found = _listing(project, everything, limit) if id is None else _named(project, id)
    incomplete = id is None and check_other_ledgers(project, found=bool(found))
    if as_json:
        print_json(found)
    elif id is not None:
        for place, incident in enumerate(found):
            say(*[""] * bool(place), *describe(incident, options))
    elif found:
        heading = "INCIDENT", "KIND", "STATE", "AGE", "HELD", "AGENT", "REASON"
        say(*table(heading, map(_row, found)), "")
        say(f"For the evidence and what to do: fiamme incidents {short(found[0].id)}{options}")
    else:
        say(
            f"No {'' if everything else 'open '}incidents{' in this ledger' if incomplete else ''}."
        )


def _listing(project: Project, closed: bool, limit: int) -> list[Incident]:
    found = read_ledgers(project, lambda tx: incidents.listing(tx, closed=closed, limit=limit + 1))
    return newest(found, lambda one: one.opened, limit)


def _named(project: Project, id: str) -> list[Incident]:
    prefix = decisions.check_prefix(id)
    if found := read_ledgers(project, lambda tx: named_incidents(tx, prefix)):
        return sorted(found, key=lambda one: -one.opened)
    check_other_ledgers(project, found=False)
    raise UsageError(f"no incident starts with {prefix}; `fiamme incidents --all` lists them")


def _list_messages(project: Project, found: list[Incident], as_json: bool) -> None:
    """Messages are printed as they are read, since an incident may hold more than memory does."""
    listed = 0
    for incident in found:
        for message in _held_by(project, incident.id):
            if as_json:
                print("," if listed else "[", json.dumps(msgspec.to_builtins(message)))
            else:
                say(*_describe_message(message, incident.id), "")
            listed += 1
    if as_json:
        print("]" if listed else "[]")
    elif listed:
        say(f"{count(listed, 'held message')}. For one: fiamme resume|cancel INCIDENT --message ID")
    else:
        say("No message is held.")


def _held_by(project: Project, incident: str) -> Iterator[HeldMessage]:
    after = -1
    while page := read_ledgers(project, partial(held.page_after, incident=incident, after=after)):
        after = page[-1][0]
        yield from (message for _, message in page)


def _describe_message(message: HeldMessage, incident: str) -> Iterator[Line | str]:
    yield "message " + Line(message.id, "bold")
    facts = {
        "Incident": short(incident),
        "Key": message.key,
        "Subject": f"{message.subject} → {message.agent}",
        "Tenant": message.tenant,
        "Session": short(message.session),
        "Reason": message.reason,
        "Payload": count(message.size, "byte") + (", in base64" if message.payload_base64 else ""),
    }
    yield from table((), [(name, value) for name, value in facts.items() if value])
    yield from (
        f"  {line}" for line in (message.payload or message.payload_base64 or "").split("\n")
    )


def _row(incident: Incident) -> list[Line | str]:
    return [
        short(incident.id),
        incident.kind,
        _state(incident),
        span(time.time() - incident.opened),
        f"{incident.held:,}",
        incident.agent or "",
        one_line(incident.reason, 120),
    ]


def _state(incident: Incident) -> Line:
    return Line(incident.state, "red" if incident.state == "open" else "plain")


def describe(incident: Incident, options: str = "") -> Iterator[Line | str]:
    """`options` are added to the commands that it suggests."""
    yield f"{incident.kind} incident " + Line(incident.id, "bold") + "  " + _state(incident)
    yield from table((), _facts(incident))
    evidence = incident.evidence
    repeated = [
        (each["from"], each["subject"], one_line(each["preview"], 100))
        for each in evidence.get("repeated", ())
    ]
    yield from _section("The latest messages, oldest first", table((), repeated))
    for title, name in (("Earlier attempts", "recorded"), ("This attempt", "attempted")):
        yield from _section(title, [Line(step) for step in evidence.get(name, ())])
    yield from _section("Traceback", [Line(t) for t in evidence.get("traceback", "").splitlines()])
    shown = table(
        (),
        [
            (
                short(m.session),
                m.agent,
                m.subject + (f" for {m.tenant}" if m.tenant else ""),
                one_line(m.key or "-", 40),
                one_line(m.preview, 100),
                "" if m.reason == incident.reason else one_line(m.reason, 120),
            )
            for m in incident.messages
        ],
    )
    if more := incident.held - len(incident.messages):
        shown.append(Line(f"… and {more:,} more", "dim"))
    yield from _section(f"{count(incident.held, 'held message')}, by session", shown)
    advice = [
        (f"fiamme {words}{options}", Line(f"# {why}", "dim")) for words, why in _next(incident)
    ]
    yield from _section("Next", table((), advice))


def _section(title: str, lines: list[Line]) -> Iterator[Line | str]:
    if lines:
        yield from ("", Line(f"{title}:", "bold"))
        yield from ("  " + line for line in lines)


def _facts(incident: Incident) -> Iterator[tuple[str, str]]:
    evidence = incident.evidence
    facts = {
        "Reason": incident.reason,
        "Agent": incident.agent,
        "Subject": incident.subject,
        "Tenant": incident.tenant,
        "Session": incident.session,
        "Opened": moment(incident.opened),
        "Closed": incident.closed and moment(incident.closed),
        "Settled": settlement(evidence.get("happened")),
        "Idempotency key": evidence.get("idempotency_key"),
        "Cycle": evidence.get("cycle"),
        "Messages per lap": ", ".join(map(str, evidence.get("growth", ()))),
        "Intent": evidence.get("intent"),
        "Latest content": evidence.get("latest"),
        "Most it can spend": evidence.get("bound"),
        "To allow it": (setting := evidence.get("setting")) and f"{setting}, in fiamme.toml",
    }
    return ((name, str(value)) for name, value in facts.items() if value)


def _next(incident: Incident) -> Iterator[tuple[str, str]]:
    id = short(incident.id)
    if incident.session:
        yield f"trace {short(incident.session)}", "see what led to this"
    if incident.closed is not None:
        return
    if incident.held:
        yield f"incidents {id} --messages", "list each message's key, reason and whole payload"
    if incident.kind in ("unattended", "overdue"):
        yield f"resume {id}", "dismiss it; it also closes by itself when the work moves"
        if incident.session and incident.evidence.get("cause") != "overrun":
            yield f"cancel {short(incident.session)}", "end the session that waits"
        return
    if incident.state == "observed":
        yield f"resume {id}", "dismiss it: nothing was stopped"
        return
    if incident.kind == "in_doubt":
        yield f"resume {id} --happened", "it happened: do not repeat it"
        yield f"resume {id} --not-happened", "it did not happen: do it now"
    elif incident.kind in ("failed", "invalid"):
        yield f"resume {id}", "try again, once the cause is fixed"
    elif incident.kind == "diverged":
        yield f"resume {id}", "take the new path, even if that repeats an act"
    elif incident.kind == "stale":
        yield f"resume {id}", "handle it, if you know that it was never handled"
    else:
        yield f"resume {id}", "continue, with the limits reset"
    if incident.kind == "drift":
        yield f'resume {id} --intent "..."', "continue, with a corrected objective"
    if incident.held:
        yield f"cancel {id}", "end the session" if incident.whole_session else "skip what it holds"

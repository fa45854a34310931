"""`fiamme rerun`: publish a session's task again, after showing what would repeat."""

import asyncio
from collections.abc import Iterator
from typing import Annotated

import msgspec
import typer

from fiamme.bus.config import load_project
from fiamme.bus.operations.rerun import anew, find_task
from fiamme.bus.publish import PreparedTask
from fiamme.bus.reports.outputs import Output, effects_of
from fiamme.cli.actions.project import check_other_ledgers, ledger_of
from fiamme.cli.options import ConfigOption, JsonOption, LedgerOption, UrlOption
from fiamme.cli.render.terminal import Line, print_json, say, table, warn
from fiamme.cli.render.words import count, short
from fiamme.core import Core
from fiamme.protocols.errors import UsageError


class Rerun(msgspec.Struct, kw_only=True):
    original: str
    subject: str
    repeated: list[Output]
    """The effects that happened, or may have, and that have no key."""
    kept: list[Output]
    session: str | None = None
    """The new session, once it is published."""


def command(
    session: Annotated[str, typer.Argument(metavar="SESSION", help="A prefix is enough.")],
    yes: Annotated[bool, typer.Option("--yes", help="Publish it.")] = False,
    as_json: JsonOption = False,
    url: UrlOption = None,
    ledger: LedgerOption = None,
    config: ConfigOption = None,
) -> None:
    """Publish a session's task again, as a new session.

    Without --yes, only list the effects that would repeat. Those with a key stay done.
    """
    project = load_project(url, ledger, config)
    if not ledger_of(project):
        raise UsageError(
            "there is no ledger here; change to the project's folder, or give --ledger"
        )
    check_other_ledgers(project, found=True)
    rerun = asyncio.run(_rerun(Core(project), session, yes))
    if as_json:
        print_json(rerun)
    else:
        say(*_lines(rerun))


async def _rerun(core: Core, prefix: str, publish: bool) -> Rerun:
    async with core:
        admin = await core.admin(caught_up=True)
        target, read = await admin.find(prefix), admin.ledger.read
        if target.kind != "session":
            raise UsageError(
                f"{prefix} is an incident; `fiamme incidents {prefix}` has its session"
            )
        task = await find_task(core.broker, admin.ledger, target.id)
        found = await read(lambda tx: effects_of(tx, target.id))
        effects = [effect for _, effect in found if effect.state != "not_done"]
        rerun = Rerun(
            original=target.id,
            subject=task.envelope.subject,
            repeated=[effect for effect in effects if effect.key is None],
            kept=[effect for effect in effects if effect.key is not None],
        )
        if await read(lambda tx: tx.value("session_is_unfinished", session=target.id)):
            warn(f"session {short(target.id)} is unfinished; cancel it, or both may do the work")
        if core.broker.streams.rules.plain_for(rerun.subject):
            warn(f"{rerun.subject} is a plain subject, so other services hear a rerun too")
        if publish:
            envelope = anew(task.envelope)
            span = core.tracing.send(envelope, task.body)
            message = core.broker.prepare(envelope, task.body)
            [receipt] = await core.tasks.send([PreparedTask(envelope, message, span)])
            rerun.session = receipt.session
        return rerun


def _lines(rerun: Rerun) -> Iterator[Line | str]:
    verb = "will" if rerun.session else "would"
    for effects, fate in ((rerun.repeated, "happen again"), (rerun.kept, "not, because of a key")):
        if effects:
            yield f"{count(len(effects), 'effect')} {verb} {fate}:"
            yield from table((), (["", e.agent, e.name, e.key or "", e.state] for e in effects))
    if not rerun.repeated:
        yield f"No recorded effect {verb} happen again."
    if rerun.session:
        yield Line("Published", "green") + f" to {rerun.subject} as session {rerun.session}"
    else:
        yield f"Nothing was published. To publish the task on {rerun.subject} again, add --yes."

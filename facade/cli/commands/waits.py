"""`fiamme waits` and `fiamme signal`: the open questions, and answering one."""

import asyncio
import json
import time
from typing import Annotated

import msgspec
import typer

from fiamme.bus.config import load_project
from fiamme.bus.store.waits import MOST_LISTED, Wait, open_waits
from fiamme.cli.actions.project import check_other_ledgers, read_ledgers
from fiamme.cli.options import ConfigOption, JsonOption, LedgerOption, UrlOption
from fiamme.cli.render.terminal import print_json, say, table, warn
from fiamme.cli.render.words import moment, short, span
from fiamme.client import Bus
from fiamme.protocols.errors import UsageError
from fiamme.protocols.hints import quoted
from fiamme.protocols.text import one_line
from fiamme.protocols.wire.outgoing import Receipt


def waits(
    limit: Annotated[int, typer.Option(min=1, metavar="N", help="List at most N.")] = MOST_LISTED,
    as_json: JsonOption = False,
    url: UrlOption = None,
    ledger: LedgerOption = None,
    config: ConfigOption = None,
) -> None:
    """List the questions that handlers wait on, oldest first."""
    project = load_project(url, ledger, config)
    found = read_ledgers(project, lambda tx: open_waits(tx, limit=limit + 1))
    check_other_ledgers(project, found=bool(found))
    if len(found) > limit:
        warn(f"only the oldest {limit:,} are listed; raise --limit for more")
    if as_json:
        print_json(found[:limit])
    elif found:
        heading = "NAME", "KEY", "TENANT", "AGENT", "SESSION", "AGE", "DUE", "ASK"
        say(*table(heading, map(_row, found[:limit])))
        say("", "Answer one with `fiamme signal NAME KEY JSON`.")
        if any(wait.tenant for wait in found[:limit]):
            say("A tenant's question needs `--tenant TENANT` too, or it goes on waiting.")
    else:
        say("No handler waits for an answer.")


def _row(wait: Wait) -> list[str]:
    return [
        wait.name,
        wait.key,
        wait.tenant or "-",
        wait.agent,
        short(wait.session),
        span(time.time() - wait.opened),
        moment(wait.due) if wait.due else "-",
        "" if wait.ask is None else one_line(json.dumps(wait.ask, ensure_ascii=False), 100),
    ]


def signal(
    name: Annotated[str, typer.Argument(metavar="NAME", help="The name given to ctx.wait.")],
    key: Annotated[str, typer.Argument(metavar="KEY", help="The key given to ctx.wait.")],
    answer: Annotated[str, typer.Argument(metavar="[JSON]", help="The answer.")] = "null",
    tenant: Annotated[
        str | None, typer.Option(metavar="NAME", help="The tenant whose question it is.")
    ] = None,
    as_json: JsonOption = False,
    url: UrlOption = None,
    ledger: LedgerOption = None,
    config: ConfigOption = None,
) -> None:
    """Answer a question. The first answer counts, and it may come before the wait."""
    try:
        payload = msgspec.json.decode(answer.encode(errors="replace"))
    except (ValueError, RecursionError):
        raise UsageError(
            f"the answer {quoted(answer)} is not JSON; write true, false, a number, "
            "an object, or text in quotes such as '\"yes\"'"
        ) from None

    async def send() -> Receipt:
        async with Bus(url, ledger=ledger, config=config) as bus:
            return await bus.signal(name, key, payload, tenant=tenant)

    receipt = asyncio.run(send())
    question = f"{name} {key}" + (f" of tenant {tenant}" if tenant else "")
    if as_json:
        print_json(receipt)
    elif receipt.duplicate:
        say(f"Duplicate: {question} has an answer already, which stands.")
    else:
        say(f"Answered {question}.")

"""`fiamme publish`: one task, or a file of them."""

import asyncio
import os
import signal
import sys
import time
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Annotated

import msgspec
import typer

from fiamme.bus.config import load_project
from fiamme.bus.publish import Maker
from fiamme.bus.telemetry.export import Export
from fiamme.cli.actions import bulk_publish
from fiamme.cli.actions.follow import follow as print_chunks
from fiamme.cli.options import ConfigOption, JsonOption, LedgerOption, UrlOption, seconds
from fiamme.cli.render.terminal import Line, print_json, say, warn
from fiamme.core import Core
from fiamme.protocols.calendar.durations import format_duration
from fiamme.protocols.calendar.periods import period_at
from fiamme.protocols.codec.canonical import check_json
from fiamme.protocols.codec.content import kind_of
from fiamme.protocols.codec.payloads import encode_payload
from fiamme.protocols.errors import UsageError
from fiamme.protocols.hints import closest
from fiamme.protocols.subjects import check_subject, matches
from fiamme.protocols.text import decode_text, printable
from fiamme.protocols.wire.envelope import check_key
from fiamme.protocols.wire.notices import Answer
from fiamme.protocols.wire.outgoing import Receipt
from fiamme.protocols.wire.terms import Terms

LONGEST_INPUT = 64 << 20  # the largest message that any broker accepts


def command(
    subject: Annotated[str, typer.Argument(metavar="SUBJECT", help="Such as articles.draft.")],
    payload: Annotated[
        str | None, typer.Argument(metavar="JSON", help="The payload, or - to read it from stdin.")
    ] = None,
    key: Annotated[
        str | None,
        typer.Option(metavar="TEXT", help="The same key is the same work, whatever the content."),
    ] = None,
    period: Annotated[
        str | None, typer.Option(metavar="hour|day|week", help="Once in this calendar period.")
    ] = None,
    intent: Annotated[
        str | None, typer.Option(metavar="TEXT", help="The session's objective.")
    ] = None,
    cause: Annotated[
        str | None,
        typer.Option(metavar="TOKEN", help="A handler's ctx.token, whose chain this continues."),
    ] = None,
    tenant: Annotated[str | None, typer.Option(metavar="NAME", help="Whose work it is.")] = None,
    meta: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME=TEXT", help="A pair for ctx.meta. Repeat it for more."),
    ] = None,
    budget: Annotated[
        list[str] | None,
        typer.Option(metavar="cost=N,tokens=N", help="This session's limits: either, or both."),
    ] = None,
    delay: Annotated[
        str | None, typer.Option(metavar="TIME", help="No agent starts it before this has passed.")
    ] = None,
    no_dedup: Annotated[
        bool, typer.Option("--no-dedup", help="Count it as new work, even if it repeats.")
    ] = False,
    text: Annotated[bool, typer.Option("--text", help="The payload is text, not JSON.")] = False,
    wait: Annotated[bool, typer.Option("--wait", help="Print what the handler returns.")] = False,
    follow: Annotated[
        bool, typer.Option("--follow", help="Print what its handlers emit, as it comes.")
    ] = False,
    timeout: Annotated[
        str | None, typer.Option(metavar="TIME", help="A limit for --follow, or for --wait (1m).")
    ] = None,
    file: Annotated[
        str | None,
        typer.Option(
            metavar="PATH", help="Publish each task in a JSON Lines file, or in stdin: -."
        ),
    ] = None,
    key_field: Annotated[
        str | None, typer.Option(metavar="NAME", help="With --file: the field that is the key.")
    ] = None,
    as_json: JsonOption = False,
    url: UrlOption = None,
    ledger: LedgerOption = None,
    config: ConfigOption = None,
) -> None:
    """Publish a task, and print its session. A duplicate is reported, and is not an error."""
    check_subject(subject)
    for conflicts, message in (
        (file is not None and payload is not None, "give a payload or --file, not both"),
        (file is not None and key is not None, "with --file, use --key-field instead of --key"),
        (file is not None and (wait or text), "--wait and --text do not go with --file"),
        (file is None and key_field is not None, "--key-field goes with --file; or use --key"),
        (follow and (wait or file is not None), "--follow does not go with --wait or --file"),
        (timeout is not None and not (wait or follow), "--timeout goes with --wait or --follow"),
        (
            no_dedup and (key, key_field, period) != (None, None, None),
            "--no-dedup contradicts a key or a period; leave one out",
        ),
    ):
        if conflicts:
            raise UsageError(message)
    core = Core(load_project(url, ledger, config))
    # Check the options before a broker is started.
    check_key(key)
    pairs, limits = _pairs(meta or [], "--meta", "NAME=TEXT"), _budget(budget or [])
    Terms.of(tenant, pairs, limits)
    delay_seconds = None if delay is None else seconds(delay, "--delay")
    if period is not None:
        period_at(period, time.time(), "UTC", core.project.settings.day_starts)

    async def publish(work: Callable[[Maker], Awaitable[None]]) -> None:
        async with core:
            make = core.tasks.maker(
                subject,
                period=period,
                intent=intent,
                cause=cause,
                dedup=not no_dedup,
                reply=wait,
                tenant=tenant,
                meta=pairs,
                budget=limits,
                delay=delay_seconds,
            )
            if file is not None:
                await _warn_if_no_subscriber(core, subject)
            await work(make)

    export = Export()
    export.start()
    try:
        if file is not None:
            with bulk_publish.open_input(file) as source:
                asyncio.run(
                    publish(partial(bulk_publish.load, core, subject, source, key_field, as_json))
                )
        elif follow:
            limit = None if timeout is None else seconds(timeout, "--timeout")
            asyncio.run(
                publish(partial(_follow, core, _content(payload, text), key, limit, as_json))
            )
        else:
            content = _content(payload, text)
            wait_seconds = seconds(timeout or "1m", "--timeout") if wait else None
            asyncio.run(publish(partial(_publish_one, core, content, key, wait_seconds, as_json)))
    except asyncio.CancelledError:
        raise typer.Exit(128 + signal.SIGTERM) from None
    finally:
        export.finish()


def _pairs(given: list[str], option: str, form: str) -> dict[str, str]:
    if not all("=" in pair for pair in given):
        raise UsageError(f"{option} takes {form}; add the =")
    return dict(pair.split("=", 1) for pair in given)


def _budget(given: list[str]) -> dict[str, float]:
    form = "cost=0.5, tokens=20000, or both"
    pairs = _pairs([pair.strip() for each in given for pair in each.split(",")], "--budget", form)
    try:
        return {name: (int if name == "tokens" else float)(text) for name, text in pairs.items()}
    except ValueError:
        raise UsageError(f"--budget takes numbers, as in {form}") from None


def _content(payload: str | None, text: bool) -> tuple[bytes, str]:
    if payload is None:
        return encode_payload("" if text else None)
    data = sys.stdin.buffer.read(LONGEST_INPUT + 1) if payload == "-" else os.fsencode(payload)
    if len(data) > LONGEST_INPUT:
        raise UsageError("the payload is over 64 MB; for a file of many tasks, use --file")
    try:
        written = decode_text(data)
    except UnicodeError:
        raise UsageError(
            "the payload is not UTF-8; convert it, or publish bytes from Python"
        ) from None
    if text:
        return encode_payload(written)
    body = written.strip().encode()
    try:
        check_json(body)
    except UsageError as error:
        if body.startswith((b"{", b"[")):
            raise
        raise UsageError(f"{error}; for plain text, add --text") from None
    return bulk_publish.as_from_python(body)


async def _warn_if_no_subscriber(core: Core, subject: str) -> None:
    streams = core.broker.streams
    patterns = [pattern for agent in await streams.registry.agents() for pattern in agent.patterns]
    if not any(matches(pattern, subject) for pattern in patterns):
        retention = format_duration(streams.route(subject)[0].retention)
        guess = closest(subject, patterns, cutoff=0.8)
        cure = f"did you mean {guess}?" if guess else "start one with `fiamme run`"
        warn(f"no agent subscribes to {subject} yet, and a task waits {retention} at most; {cure}")


async def _publish_one(
    core: Core,
    content: tuple[bytes, str],
    key: str | None,
    wait_seconds: float | None,
    as_json: bool,
    make: Maker,
) -> None:
    task = make(*content, key)
    await _warn_if_no_subscriber(core, task.envelope.subject)
    receipts: list[Receipt] = []

    def stored(receipt: Receipt) -> None:
        receipts.append(receipt)
        if not as_json:
            say(_describe(receipt, task.envelope.subject), stderr=wait_seconds is not None)

    if wait_seconds is None:
        stored((await core.tasks.send([task]))[0])
        if as_json:
            print_json(receipts[0])
        return
    answer = await core.tasks.ask(task, wait_seconds, stored)
    if as_json:
        print_json(msgspec.structs.asdict(receipts[0]) | {"result": _result(answer)})
    else:
        _print_answer(answer)


async def _follow(
    core: Core,
    content: tuple[bytes, str],
    key: str | None,
    timeout: float | None,
    as_json: bool,
    make: Maker,
) -> None:
    task = make(*content, key)
    await _warn_if_no_subscriber(core, task.envelope.subject)
    [receipt] = await core.tasks.send([task])
    say(_describe(receipt, task.envelope.subject), stderr=True)
    await print_chunks(core, receipt.session, timeout, as_json)


def _describe(receipt: Receipt, subject: str) -> Line:
    if receipt.duplicate:
        opening = Line("Duplicate", "yellow") + f", not published again: {subject} has it as"
    else:
        opening = Line("Published", "green") + f" to {subject} as"
    return opening + " session " + Line(receipt.session, "bold")


def _result(answer: Answer) -> object:
    """The answer as a value for --json, which prints bytes as base64."""
    kind = kind_of(answer.content_type)
    if kind == "json":
        return msgspec.json.decode(answer.body)
    return answer.body.decode(errors="replace") if kind == "text" else answer.body


def _print_answer(answer: Answer) -> None:
    """Write the raw bytes to a pipe, and only printable text to a terminal."""
    if sys.stdout.isatty():
        shown = printable(answer.body.decode(errors="replace"), sys.maxsize, keep="\n")
        say(*shown.split("\n"))
    else:
        ended = kind_of(answer.content_type) == "binary" or answer.body.endswith(b"\n")
        sys.stdout.buffer.write(answer.body if ended else answer.body + b"\n")

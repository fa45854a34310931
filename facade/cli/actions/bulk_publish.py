"""`fiamme publish --file`: streaming a file of tasks to the broker."""

import asyncio
import os
import signal
import sys
from collections.abc import AsyncGenerator, Callable, Iterable, Iterator
from contextlib import aclosing, contextmanager
from typing import BinaryIO, NamedTuple

import msgspec

from fiamme.bus.publish import Maker, PreparedTask
from fiamme.cli.input import task_file
from fiamme.cli.input.pipes import as_they_come
from fiamme.cli.render.json_output import print_json
from fiamme.cli.render.terminal import say
from fiamme.cli.render.words import count
from fiamme.core import Core
from fiamme.protocols.codec.content import JSON
from fiamme.protocols.codec.payloads import encode_payload
from fiamme.protocols.errors import FiammeError, UsageError
from fiamme.protocols.wire.outgoing import Receipt


class Source(NamedTuple):
    name: str
    stream: BinaryIO


class Tally(msgspec.Struct):
    stored: int = 0
    duplicates: int = 0
    complete: bool = False

    def __str__(self) -> str:
        return f"{count(self.stored, 'task')} stored, {count(self.duplicates, 'duplicate')} dropped"


def as_from_python(body: bytes) -> tuple[bytes, str]:
    """Python sends a `str` as text, and a JSON string must get the same fingerprint."""
    return encode_payload(msgspec.json.decode(body)) if body.startswith(b'"') else (body, JSON)


@contextmanager
def opened(path: str) -> Iterator[Source]:
    if path == "-":
        # Unbuffered, as Python cannot exit while a thread waits on a buffered stdin.
        yield Source("stdin", getattr(sys.stdin.buffer, "raw", sys.stdin.buffer))
        return
    try:
        stream = open(path, "rb", buffering=0)  # noqa: SIM115
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}; check its path") from None
    with stream:
        yield Source(path, stream)


async def load(
    core: Core, subject: str, source: Source, key_field: str | None, as_json: bool, make: Maker
) -> None:
    """Whatever stops it, what was stored until then is reported."""
    tally, floor = Tally(), "at least "  # a round that is cut short may be stored in part
    if loading := asyncio.current_task():
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, loading.cancel)
    try:
        with _progress(source.stream) as show:
            async with aclosing(_rounds(core, source, key_field, make)) as rounds:
                async for receipts in rounds:
                    duplicates = sum(receipt.duplicate for receipt in receipts)
                    tally.stored += len(receipts) - duplicates
                    tally.duplicates += duplicates
                    show(tally)
        tally.complete = True
    except UsageError:
        floor = ""
        raise
    finally:
        if as_json:
            print_json(tally)
        elif tally.complete:
            say(f"{subject}: {tally}.")
        elif key_field:
            say(f"{subject}: {floor}{tally} before it stopped. It is safe to load the file again.")
        else:
            say(
                f"{subject}: {floor}{tally} before it stopped. Without --key-field, "
                "loading them again after the dedup window repeats them."
            )


async def _rounds(
    core: Core, source: Source, key_field: str | None, make: Maker
) -> AsyncGenerator[list[Receipt], None]:
    tasks = task_file.read_tasks(source.stream, source.name, key_field)
    async with aclosing(as_they_come(tasks, may_wait=not source.stream.seekable())) as bursts:
        async for burst in bursts:
            async with aclosing(core.tasks.stream(_made(burst, source, make))) as rounds:
                async for receipts in rounds:
                    yield receipts


def _made(tasks: Iterable[task_file.Task], source: Source, make: Maker) -> Iterator[PreparedTask]:
    for task in tasks:
        try:
            made = make(*as_from_python(task.body), task.key)
        except FiammeError as error:
            raise UsageError(f"{source.name}, line {task.line}: {error}") from None
        yield made


@contextmanager
def _progress(stream: BinaryIO) -> Iterator[Callable[[Tally], None]]:
    if not sys.stderr.isatty():
        yield lambda tally: None
        return
    from rich import progress
    from rich.console import Console

    size = os.fstat(stream.fileno()).st_size if stream.seekable() else None
    columns = progress.BarColumn(), progress.TaskProgressColumn(), "{task.description}"
    with progress.Progress(*columns, console=Console(stderr=True), transient=True) as bar:
        line = bar.add_task("", total=size)
        yield lambda tally: bar.update(
            line, completed=stream.tell() if size else 0, description=str(tally)
        )

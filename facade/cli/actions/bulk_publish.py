"""`fiamme publish --file`: stream a file of tasks to the broker."""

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
from fiamme.cli.input.pipes import read_in_batches
from fiamme.cli.render.terminal import print_json, say
from fiamme.cli.render.words import count
from fiamme.core import Core
from fiamme.protocols.codec.content import JSON
from fiamme.protocols.codec.payloads import encode_payload
from fiamme.protocols.errors import FiammeError, UsageError
from fiamme.protocols.wire.outgoing import Receipt

_REPEATS = "Without --key-field, loading them again after the dedup window repeats them."


class InputFile(NamedTuple):
    name: str
    stream: BinaryIO


class LoadCounts(msgspec.Struct):
    stored: int = 0
    duplicates: int = 0
    complete: bool = False

    def __str__(self) -> str:
        return f"{count(self.stored, 'task')} stored, {count(self.duplicates, 'duplicate')} dropped"


def as_from_python(body: bytes) -> tuple[bytes, str]:
    """Encode a JSON string as text, as Python sends a `str`, so both have one fingerprint."""
    return encode_payload(msgspec.json.decode(body)) if body.startswith(b'"') else (body, JSON)


@contextmanager
def open_input(path: str) -> Iterator[InputFile]:
    if path == "-":
        # Unbuffered, because Python cannot exit while a thread waits on a buffered stdin.
        yield InputFile("stdin", getattr(sys.stdin.buffer, "raw", sys.stdin.buffer))
        return
    try:
        stream = open(path, "rb", buffering=0)  # noqa: SIM115
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}; check its path") from None
    with stream:
        yield InputFile(path, stream)


async def load(
    core: Core, subject: str, source: InputFile, key_field: str | None, as_json: bool, make: Maker
) -> None:
    """Publish the file. The counts are printed even if the load is interrupted or fails."""
    counts, qualifier = LoadCounts(), "at least "  # an interrupted batch may be partly stored
    if loading := asyncio.current_task():
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, loading.cancel)
    try:
        with _progress(source.stream) as show:
            async with aclosing(_rounds(core, source, key_field, make)) as rounds:
                async for receipts in rounds:
                    duplicates = sum(receipt.duplicate for receipt in receipts)
                    counts.stored += len(receipts) - duplicates
                    counts.duplicates += duplicates
                    show(counts)
        counts.complete = True
    except UsageError:
        qualifier = ""
        raise
    finally:
        if as_json:
            print_json(counts)
        elif counts.complete:
            say(f"{subject}: {counts}.")
        else:
            advice = "It is safe to load the file again." if key_field else _REPEATS
            say(f"{subject}: {qualifier}{counts} before it stopped. {advice}")


async def _rounds(
    core: Core, source: InputFile, key_field: str | None, make: Maker
) -> AsyncGenerator[list[Receipt], None]:
    tasks = task_file.read_tasks(source.stream, source.name, key_field)
    async with aclosing(read_in_batches(tasks, may_block=not source.stream.seekable())) as batches:
        async for batch in batches:
            async with aclosing(core.tasks.stream(_prepare(batch, source, make))) as rounds:
                async for receipts in rounds:
                    yield receipts


def _prepare(
    tasks: Iterable[task_file.Task], source: InputFile, make: Maker
) -> Iterator[PreparedTask]:
    for task in tasks:
        try:
            prepared = make(*as_from_python(task.body), task.key)
        except FiammeError as error:
            raise UsageError(f"{source.name}, line {task.line}: {error}") from None
        yield prepared


@contextmanager
def _progress(stream: BinaryIO) -> Iterator[Callable[[LoadCounts], None]]:
    if not sys.stderr.isatty():
        yield lambda counts: None
        return
    from rich import progress
    from rich.console import Console

    size = os.fstat(stream.fileno()).st_size if stream.seekable() else None
    columns = progress.BarColumn(), progress.TaskProgressColumn(), "{task.description}"
    with progress.Progress(*columns, console=Console(stderr=True), transient=True) as bar:
        line = bar.add_task("", total=size)
        yield lambda counts: bar.update(
            line, completed=stream.tell() if size else 0, description=str(counts)
        )

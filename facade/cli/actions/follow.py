"""`fiamme publish --follow`: printing a session's chunks as they come."""

import asyncio
import json
import sys
from contextlib import aclosing

import msgspec

from fiamme.cli.render.terminal import Line, print_json, say
from fiamme.cli.render.words import short
from fiamme.core import Core
from fiamme.protocols.errors import FiammeError, NoAnswer
from fiamme.protocols.text import printable
from fiamme.protocols.wire.chunks import Chunk
from fiamme.protocols.wire.queries import Progress


async def follow(core: Core, session: str, timeout: float | None, as_json: bool) -> None:
    progress: dict[str, Progress] = {}
    printer, see = _Printer(), f"see `fiamme trace {short(session)}`"
    chunks = core.follower.stream(session, None, progress)
    try:
        async with asyncio.timeout(timeout), aclosing(chunks):
            async for chunk in chunks:
                (print_json if as_json else printer.show)(chunk)
    except TimeoutError:
        raise NoAnswer(f"the session is still going after {timeout:g} s; {see}") from None
    finally:
        printer.end_line()
    states = {each.state for each in progress.values()}
    for state in states & {"held", "cancelled"}:
        raise FiammeError(f"the session is {state}; {see}")
    if "parked" in states:
        say(f"The session is parked; {see}", stderr=True)


class _Printer:
    """Text runs on within a part. Any other chunk is a line of JSON."""

    def __init__(self) -> None:
        self._open_part: str | None = None
        """The part whose text has not ended its line."""

    def show(self, chunk: Chunk) -> None:
        is_text = isinstance(chunk.data, str)
        if chunk.reset or not is_text or chunk.part != self._open_part:
            self.end_line()
        if chunk.reset:
            say(
                Line(f"{chunk.part} starts again, so its earlier text is void", "yellow"),
                stderr=True,
            )
        elif text := chunk.data if is_text else json.dumps(msgspec.to_builtins(chunk.data)) + "\n":
            self._open_part = None if text.endswith("\n") else chunk.part
            _write(printable(text, sys.maxsize, keep="\n\t") if sys.stdout.isatty() else text)

    def end_line(self) -> None:
        if self._open_part is not None:
            self._open_part = None
            _write("\n")


def _write(text: str) -> None:
    sys.stdout.buffer.write(text.encode(sys.stdout.encoding, "backslashreplace"))
    sys.stdout.buffer.flush()

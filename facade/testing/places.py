"""Finding the line of the user's code that is running."""

import linecache
import os
import sys
import sysconfig
from functools import cache
from types import CodeType, FrameType
from typing import NamedTuple

_LIBRARIES = tuple(sysconfig.get_path(name) + os.sep for name in ("stdlib", "purelib", "platlib"))


class Place(NamedTuple):
    file: str
    line: int

    def __str__(self) -> str:
        source = linecache.getline(self.file, self.line).strip()
        file = self.file.removeprefix(os.getcwd() + os.sep)
        return f"{file}:{self.line}" + (f": {source}" if source else "")


def is_ours(frame: FrameType) -> bool:
    return str(frame.f_globals.get("__name__")).partition(".")[0] == "fiamme"


def users_place(handlers: frozenset[CodeType]) -> Place | None:
    """The innermost frame that is a handler, or is neither Fiamme's nor a library's."""
    frame: FrameType | None = sys._getframe(1)
    while frame:
        code = frame.f_code
        if code in handlers or not (is_ours(frame) or _is_library(code.co_filename)):
            return Place(code.co_filename, frame.f_lineno)
        if frame.f_globals.get("__name__") == "asyncio.events":
            break  # outer frames belong to the event loop's caller, not to this task
        frame = frame.f_back
    return None


@cache
def _is_library(file: str) -> bool:
    return file.startswith((*_LIBRARIES, "<frozen"))

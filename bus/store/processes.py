"""Telling whether a process on this machine is gone, which saves waiting for its lease."""

import contextlib
import os
import socket
from functools import cache
from pathlib import Path

ENDED = "ended"


@cache
def this_machine() -> str:
    """Equal for processes that see the same process ids. Empty where that cannot be told."""
    with contextlib.suppress(OSError):
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{boot} {socket.gethostname()} {os.readlink('/proc/self/ns/pid')}"
    return ""


def is_dead(machine: str, pid: int) -> bool:
    """True only if that is certain."""
    if not machine or machine != this_machine():
        return False
    try:
        os.kill(pid, 0)
    except OSError as error:
        return isinstance(error, ProcessLookupError)
    return False


def birth(pid: int) -> str | None:
    """When a process started, or ENDED for a zombie. None if /proc does not show it."""
    with contextlib.suppress(OSError):
        fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].decode().split()
        return ENDED if fields[0] in "ZX" else fields[19]
    return None

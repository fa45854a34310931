"""Finding a usable nats-server on this machine."""

import logging
import os
import re
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path

from fiamme.protocols.errors import BrokerError

from .locks import FileLock

NAME = "nats-server"
OLDEST = (2, 9, 0)
SYSTEM_FOLDER = "/usr/sbin"  # where Debian installs it, off an ordinary user's PATH
HOW_TO_INSTALL = (
    "install nats-server 2.9 or later (`apt install nats-server`, `brew install nats-server`), "
    "or set FIAMME_NATS_SERVER to its path"
)

log = logging.getLogger("fiamme.state")


def find_server(*, fetch: bool = True) -> Path:
    """Try $FIAMME_NATS_SERVER, PATH, /usr/sbin and the cache, in that order. Then download."""
    if chosen := os.environ.get("FIAMME_NATS_SERVER"):
        try:
            return _usable(Path(shutil.which(chosen) or chosen).expanduser().absolute())
        except BrokerError as error:
            raise BrokerError(f"FIAMME_NATS_SERVER: {error}; {HOW_TO_INSTALL}") from None

    unusable = ""
    for candidate in _installed():
        try:
            return _usable(candidate)
        except BrokerError as error:
            unusable += f" ({error})"
    missing = f"No usable nats-server was found{unusable}"
    if not fetch:
        forbidden = "`[broker] fetch = false` or FIAMME_FETCH_BROKER=0 forbids fetching one"
        raise BrokerError(f"{missing}, and {forbidden}; {HOW_TO_INSTALL}")
    try:
        return _fetch_into(cache_folder())
    except (BrokerError, OSError) as error:
        raise BrokerError(f"{missing}, and fetching failed ({error}); {HOW_TO_INSTALL}") from None


def server_version(binary: Path) -> tuple[int, ...]:
    try:
        answer = subprocess.run(
            [binary, "-v"], stdin=subprocess.DEVNULL, capture_output=True, timeout=30
        )
    except OSError as error:
        raise BrokerError(f"{binary} cannot be run: {error.strerror}") from None
    except subprocess.TimeoutExpired:
        raise BrokerError(f"{binary} does not answer to -v") from None
    found = re.search(rb"nats-server\D*(\d+)\.(\d+)\.(\d+)", answer.stdout)
    if not found:
        raise BrokerError(f"{binary} is not a nats-server")
    return tuple(int(part) for part in found.groups())


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache").absolute() / "fiamme"


def _installed() -> Iterator[Path]:
    for folders in (os.environ.get("PATH", os.defpath), SYSTEM_FOLDER):
        if found := shutil.which(NAME, path=folders):
            yield Path(found).absolute()
    if os.path.exists(cached := cache_folder() / NAME):
        yield cached


def _usable(binary: Path) -> Path:
    version = server_version(binary)
    if version < OLDEST:
        raise BrokerError(f"{binary} is version {'.'.join(map(str, version))}, which is too old")
    return binary


def _fetch_into(cache: Path) -> Path:
    from . import download  # slow to import, and needed once

    cache.mkdir(parents=True, exist_ok=True)
    target = cache / NAME
    with FileLock(cache / "fetch.lock") as lock:
        lock.take()
        try:
            return _usable(target)  # another process fetched it while this one waited
        except BrokerError:
            log.warning("No nats-server is installed: fetching one into %s", cache)
        failures = []
        for source, obtain in (
            ("the system's package", download.from_apt),
            ("the makers' release", download.from_release),
        ):
            with tempfile.TemporaryDirectory(dir=cache) as scratch:
                try:
                    _usable(obtain(Path(scratch))).replace(target)
                except BrokerError as error:
                    failures.append(f"{source}: {error}")
                else:
                    log.warning("Fetched nats-server from %s", source)
                    return target
        raise BrokerError("; ".join(failures))

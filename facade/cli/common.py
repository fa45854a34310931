"""What the commands share: their options, opening a bus or a ledger, and printing JSON."""

import json
import os
import re
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import TYPE_CHECKING, Annotated

import msgspec
import typer

from fiamme.protocols.calendar.durations import parse_duration
from fiamme.protocols.settings.addresses import is_postgres

if TYPE_CHECKING:
    from fiamme.bus.config import Project
    from fiamme.bus.ledger.ledger import Ledger
    from fiamme.client import Bus

UrlOption = Annotated[
    str | None,
    typer.Option(
        "--url", metavar="URL", help="The broker. Default: FIAMME_URL, the settings, a local one."
    ),
]
LedgerOption = Annotated[
    str | None,
    typer.Option(
        "--ledger",
        metavar="PATH|URL",
        help="A SQLite file or PostgreSQL URL. Default: FIAMME_LEDGER, the settings, .fiamme/.",
    ),
]
ConfigOption = Annotated[
    str | None,
    typer.Option(
        "--config",
        metavar="FILE",
        help="The settings. Default: FIAMME_CONFIG, the nearest fiamme.toml.",
    ),
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON.")]


def seconds(text: str, option: str) -> float:
    """A duration such as 90s. On a command line a bare number is seconds, as it is for `sleep`."""
    return parse_duration(float(text) if re.fullmatch(r"[0-9]*\.?[0-9]+", text) else text, option)


def open_bus(url: str | None, ledger: str | None, config: str | None) -> "Bus":
    """For `async with`."""
    from fiamme.client import Bus

    return Bus(url, ledger=ledger, config=config)


def existing_ledger(project: "Project") -> str | None:
    """Where the project's ledger is, or None if it is a file that nothing has made yet."""
    location = project.settings.ledger or str(project.state / "ledger.db")
    return location if is_postgres(location) or os.path.exists(location) else None


def has_broker(project: "Project") -> bool:
    """False if connecting would make a local broker, and its state folder, from nothing."""
    from fiamme.bus.local.broker import FOLDER

    return bool(project.settings.urls) or (project.state / FOLDER).is_dir()


@asynccontextmanager
async def open_ledger(location: str, namespace: str) -> AsyncIterator["Ledger"]:
    """A ledger alone, with no broker."""
    from fiamme.bus.ledger.ledger import Ledger

    ledger = Ledger(location, namespace)
    try:
        await ledger.open()
        yield ledger
    finally:
        await ledger.close()


def print_json(value: object) -> None:
    """Indented for a terminal, one line otherwise. ASCII, so that it holds no escape codes."""
    indent = 2 if sys.stdout.isatty() else None
    print(json.dumps(msgspec.to_builtins(value), indent=indent), flush=True)

"""The options that several commands share."""

import re
from typing import Annotated

import typer

from fiamme.protocols.calendar.durations import parse_duration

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
HttpOption = Annotated[
    str | None,
    typer.Option(
        "--http",
        metavar="[HOST:]PORT",
        help="Serve /healthz, /readyz and /metrics, on loopback unless a host is given.",
    ),
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON.")]


def seconds(text: str, option: str) -> float:
    """Parse a duration such as 90s. A bare number is seconds, as it is for `sleep`."""
    return parse_duration(float(text) if re.fullmatch(r"[0-9]*\.?[0-9]+", text) else text, option)

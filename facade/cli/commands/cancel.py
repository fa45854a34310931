"""`fiamme cancel`."""

from typing import Annotated

import typer

from fiamme.cli.actions import resolve
from fiamme.cli.options import ConfigOption, JsonOption, LedgerOption, UrlOption
from fiamme.client import Bus


def command(
    id: Annotated[
        str, typer.Argument(metavar="ID", help="An incident or a session. A prefix is enough.")
    ],
    as_json: JsonOption = False,
    url: UrlOption = None,
    ledger: LedgerOption = None,
    config: ConfigOption = None,
) -> None:
    """Skip an incident's messages, or end a session for every agent. It is safe to repeat."""
    bus = Bus(url, ledger=ledger, config=config)
    resolve.report(resolve.cancel(bus, id), as_json)

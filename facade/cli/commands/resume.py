"""`fiamme resume`."""

from typing import Annotated

import typer

from fiamme.cli.actions import resolve
from fiamme.cli.options import ConfigOption, JsonOption, LedgerOption, UrlOption
from fiamme.client import Bus
from fiamme.protocols.errors import UsageError


def command(
    id: Annotated[
        str, typer.Argument(metavar="ID", help="An incident or a session. A prefix is enough.")
    ],
    did: Annotated[
        bool, typer.Option("--happened", help="The effect in doubt happened: do not repeat it.")
    ] = False,
    did_not: Annotated[
        bool, typer.Option("--not-happened", help="The effect in doubt did not happen: do it.")
    ] = False,
    intent: Annotated[
        str | None, typer.Option(metavar="TEXT", help="A corrected objective for a held session.")
    ] = None,
    as_json: JsonOption = False,
    url: UrlOption = None,
    ledger: LedgerOption = None,
    config: ConfigOption = None,
) -> None:
    """Let held messages continue, with their limits reset. It is safe to repeat."""
    if did and did_not:
        raise UsageError("give --happened or --not-happened, not both")
    happened = did if did or did_not else None
    bus = Bus(url, ledger=ledger, config=config)
    resolve.report(resolve.resume(bus, id, happened, intent), as_json, happened)

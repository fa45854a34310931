"""`fiamme cancel`."""

from typing import Annotated

import typer

from fiamme.bus import once
from fiamme.cli import deciding
from fiamme.cli.common import ConfigOption, JsonOption, LedgerOption, UrlOption
from fiamme.client import Bus, core_of


def command(
    id: Annotated[
        str, typer.Argument(metavar="ID", help="An incident or a session. A prefix will do.")
    ],
    as_json: JsonOption = False,
    url: UrlOption = None,
    ledger: LedgerOption = None,
    config: ConfigOption = None,
) -> None:
    """Skip an incident's messages, or end a session for every agent. It is safe to repeat."""
    bus = Bus(url, ledger=ledger, config=config)
    settled = once.cancel(core_of(bus).project, id)
    if settled is not None:
        decision = deciding.of_incidents("cancelled", settled)
    else:
        decision = deciding.decide(bus, id, "cancelled", bus.cancel)
    deciding.report(decision, as_json)

"""`fiamme scan`: its options, and the limits that they choose."""

from pathlib import Path
from typing import Annotated

import typer
from msgspec.structs import replace

from fiamme.bus.config import load_project
from fiamme.cli.actions.scan import scan
from fiamme.cli.options import ConfigOption


def command(
    file: Annotated[
        list[Path], typer.Argument(metavar="FILE...", help="JSON lines, a conversation on each.")
    ],
    patience: Annotated[
        int | None,
        typer.Option(min=0, metavar="N", help="About how many messages with nothing new stop it."),
    ] = None,
    max_hops: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="The longest chain allowed.")
    ] = None,
    config: ConfigOption = None,
    as_json: Annotated[
        bool, typer.Option("--json", help="Print a line of JSON for each conversation.")
    ] = False,
) -> None:
    """Run the bus's own loop detector over logged conversations. It needs no broker.

    Messages have `from` and `text`, or the OpenAI or Anthropic chat shape.
    The limits are those under [loops] in the settings, unless an option changes them.
    """
    limits = load_project(config=config).settings.loops
    if patience is not None:
        limits = replace(limits, patience=patience)
    if max_hops is not None:
        limits = replace(limits, max_hops=max_hops)
    scan(file, as_json=as_json, limits=limits)

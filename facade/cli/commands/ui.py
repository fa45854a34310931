"""`fiamme ui`: the dashboard."""

import asyncio
import os
import sys
import threading
import webbrowser
from importlib import import_module
from typing import Annotated

import typer

from fiamme.bus.config import load_project
from fiamme.cli.actions.project import check_other_ledgers, ledger_of
from fiamme.cli.options import ConfigOption, LedgerOption, UrlOption
from fiamme.cli.process.shutdown import stop_event
from fiamme.cli.render.terminal import say
from fiamme.client import Bus
from fiamme.protocols.errors import UsageError


def command(
    port: Annotated[
        int,
        typer.Option("--port", min=0, max=65535, metavar="PORT", help="0 is any free port."),
    ] = 0,
    no_open: Annotated[bool, typer.Option("--no-open", help="Only print the address.")] = False,
    url: UrlOption = None,
    ledger: LedgerOption = None,
    config: ConfigOption = None,
) -> None:
    """Serve the dashboard on this machine, and open it in a browser."""
    require_extra()
    # Serving would create an empty ledger, and `status --check` would then wrongly pass.
    if not ledger_of(project := load_project(url, ledger, config)):
        check_other_ledgers(project, found=False)
        raise UsageError(
            "there is no ledger here yet; start an agent with `fiamme run`, give --ledger, "
            "or try `fiamme demo --ui`"
        )

    async def serve() -> None:
        async with Bus(url, ledger=ledger, config=config) as bus:
            await show(bus, port, open_browser=not no_open)

    asyncio.run(serve())


def require_extra() -> None:
    """Fail before anything starts if the `ui` extra is not installed."""
    import_module("fiamme.ui.server")


async def show(bus: Bus, port: int = 0, *, open_browser: bool = True) -> None:
    """Print the dashboard's address, and serve it until interrupted."""
    from fiamme.ui.server import dashboard  # needs the `ui` extra

    async with dashboard(bus, port) as address:
        stop = stop_event()
        say(
            f"The dashboard is at {address}",
            "Whoever has this address can resume and cancel work. Ctrl-C stops it.",
        )
        sys.stdout.flush()
        if open_browser and _has_screen():
            threading.Thread(target=webbrowser.open, args=[address], daemon=True).start()
        await stop.wait()


def _has_screen() -> bool:
    """Without a screen, `webbrowser` would start a text browser in this terminal."""
    return sys.platform != "linux" or any(
        os.environ.get(name) for name in ("DISPLAY", "WAYLAND_DISPLAY", "BROWSER")
    )

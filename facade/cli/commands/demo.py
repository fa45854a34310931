"""`fiamme demo`."""

import asyncio
import contextlib
import os
import shlex
import signal
import tempfile
from collections.abc import Coroutine, Iterator
from pathlib import Path
from typing import Annotated

import typer

from fiamme.bus.config import SETTINGS_FILE, STATE_FOLDER
from fiamme.cli.actions.demo_script import Demo, Figure, settings
from fiamme.cli.render.terminal import Line, say, table
from fiamme.client import Bus
from fiamme.demo.processes import Processes
from fiamme.protocols.errors import FiammeError, UsageError

from .ui import require_extra, show

# These locate nats-server. The other variables configure the user's project, so they are unset.
_KEPT_VARIABLES = ("FIAMME_NATS_SERVER", "FIAMME_NATS_MIRROR", "FIAMME_FETCH_BROKER")


def command(
    ui: Annotated[bool, typer.Option("--ui", help="Then open the dashboard on its data.")] = False,
    keep: Annotated[
        str | None,
        typer.Option("--keep-in", metavar="FOLDER", help="Leave its data in this new folder."),
    ] = None,
) -> None:
    """Watch duplicates, crashes, an approval and a loop being handled, in real processes.

    It uses a broker and a ledger of its own, and exits non-zero if a promise is not kept.
    """
    if ui:
        require_extra()
    for name in list(os.environ):
        if name.startswith(("FIAMME_", "OTEL_")) and name not in _KEPT_VARIABLES:
            del os.environ[name]

    async def run() -> None:
        with _folder(keep) as folder:  # removed while a second Ctrl-C is still ignored
            await _run_demo(folder, ui=ui, kept=keep is not None)

    raise typer.Exit(asyncio.run(_interruptible(run())))


async def _interruptible(work: Coroutine[None, None, None]) -> int:
    """Cancel `work` on the first signal. Ignore later ones, which would interrupt the clean-up."""
    task, received = asyncio.create_task(work), list[int]()

    def stop(number: int) -> None:
        if not received:
            received.append(number)
            task.cancel()

    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        asyncio.get_running_loop().add_signal_handler(number, stop, number)
    with contextlib.suppress(asyncio.CancelledError):
        await task
    return 128 + received[0] if received else 0


@contextlib.contextmanager
def _folder(keep: str | None) -> Iterator[Path]:
    with contextlib.ExitStack() as stack:
        if keep is None:
            keep = stack.enter_context(tempfile.TemporaryDirectory(prefix="fiamme-demo-"))
        folder = Path(keep).expanduser().absolute()
        try:
            folder.mkdir(parents=True, exist_ok=True)
            if any(folder.iterdir()):
                raise UsageError(f"{folder} is not empty; give --keep-in a new folder")
            (folder / SETTINGS_FILE).write_text(settings())
            (folder / STATE_FOLDER).mkdir(mode=0o700)
        except OSError as error:
            raise UsageError(
                f"cannot use {folder}: {error.strerror}; give --keep-in a new folder"
            ) from None
        yield folder


async def _run_demo(folder: Path, *, ui: bool, kept: bool) -> None:
    place = shlex.quote(str(folder))
    async with Bus(config=folder) as bus, Processes(folder) as processes:
        options = f" --config {place}" if kept or ui else ""
        figures = await Demo(bus, processes, folder, options).run()
        say("", Line("Read back from the ledger", "bold"), "", *table((), map(_row, figures)), "")
        if broken := [figure.name.strip() for figure in figures if figure.found != figure.promised]:
            raise FiammeError(f"not as promised: {', '.join(broken)}; please report this")
        if kept:
            say(f"To explore: cd {place}, then `fiamme status`, `outputs` or `incidents`.")
        elif not ui:
            say("To explore: `fiamme demo --ui`, or `fiamme demo --keep-in FOLDER`.")
        if ui:
            await show(bus)


def _row(figure: Figure) -> tuple[str, Line]:
    if figure.found == figure.promised:
        return f"   {figure.name}", Line(str(figure.found), "green")
    return f"   {figure.name}", Line(f"{figure.found}, and not {figure.promised}", "red")

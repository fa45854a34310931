"""`fiamme once`: a command, once for a key or a period."""

import contextlib
import signal
import sys
from datetime import datetime
from typing import Annotated

import typer

from fiamme.agents.once import ActiveRun, Job
from fiamme.bus.config import load_project
from fiamme.bus.ledger.blocking import SyncLedger
from fiamme.bus.once import open_sync_ledger, resume_command
from fiamme.bus.store.incidents import Incident
from fiamme.bus.store.runs import RunStatus, describe
from fiamme.cli.options import ConfigOption
from fiamme.cli.process import child
from fiamme.protocols.calendar.periods import time_zone
from fiamme.protocols.errors import LedgerError
from fiamme.protocols.text import printable

NOT_NOW = 75  # EX_TEMPFAIL
CANNOT_RUN, NOT_FOUND = 126, 127

app = typer.Typer(add_completion=False, rich_markup_mode=None)


@app.command(context_settings={"allow_interspersed_args": False})
def command(
    arguments: Annotated[list[str], typer.Argument(metavar="-- COMMAND...", show_default=False)],
    key: Annotated[str, typer.Option("--key", metavar="KEY", help="The name of the work.")],
    period: Annotated[
        str | None,
        typer.Option(
            "--period", metavar="hour|day|week", help="Once per period. Default: only once."
        ),
    ] = None,
    retry_failed: Annotated[
        bool,
        typer.Option("--retry-failed", help="Run it although an earlier run failed or was killed."),
    ] = False,
    quiet: Annotated[
        bool, typer.Option("--quiet", "-q", help="Say nothing if it is done or running.")
    ] = False,
    ledger: Annotated[
        str | None,
        typer.Option(
            "--ledger",
            metavar="PATH|URL",
            help="Default: FIAMME_LEDGER, the project's if it has a fiamme.toml, the user's own.",
        ),
    ] = None,
    config: ConfigOption = None,
) -> None:
    """Run a command once for a key, or once in each period. It needs no broker.

    If the work is done or running, this says so and exits 0. A run that was killed or exited
    non-zero may have acted: later runs exit 75, and say how to resolve it.
    """
    job = Job(load_project(None, ledger, config), key, period)
    with open_sync_ledger(job.project) as sync_ledger:
        found = job.begin(sync_ledger, retry=retry_failed)
        if found.action == "run":
            status = _run(job, sync_ledger, ActiveRun(job, sync_ledger, found), arguments)
        else:
            status = _decline(job, sync_ledger, found, quiet=quiet)
    if status < 0:
        child.die_of(-status)
    raise typer.Exit(status if status >= 0 else 128 - status)


def _run(job: Job, ledger: SyncLedger, run: ActiveRun, arguments: list[str]) -> int:
    try:
        pid = child.start(arguments)
    except (OSError, ValueError) as error:
        run.end("not_done")
        reason = error.strerror if isinstance(error, OSError) else "its name is empty"
        _tell(
            f"cannot start {arguments[0]!r}: {reason}; nothing was done, so the next run will try"
        )
        return NOT_FOUND if isinstance(error, FileNotFoundError | ValueError) else CANNOT_RUN
    run.started(pid)
    status = child.wait(pid)
    try:
        if status == 0:
            run.end("done")
        elif incident := run.end("unknown", cause=_cause(status)):
            _explain(job, ledger, incident)
    except LedgerError as error:
        _tell(str(error))
        return status or NOT_NOW
    return status


def _cause(status: int) -> str:
    if status > 0:
        return f"its command exited with status {status}"
    return f"its command was killed by signal {-status} ({signal.strsignal(-status)})"


def _decline(job: Job, ledger: SyncLedger, found: RunStatus, *, quiet: bool) -> int:
    run = found.run
    if found.incident:
        _explain(job, ledger, found.incident)
        if found.process:
            _tell(f"its command lives on as {found.process}; let that end, or end it, first")
        return NOT_NOW
    moment = datetime.fromtimestamp(
        run.started if found.action == "running" else run.finished or run.started,
        time_zone(job.project.settings.timezone),
    )
    when = f"{moment:%Y-%m-%d %H:%M:%S %Z}"
    if run.period != job.period:
        # This period's work is not being done, so a hung earlier run must not exit with 0.
        _tell(
            f"{job} was not started: {describe(job.key, run.period)} is still running as "
            f"{found.process}, since {when}; let that end, or end it"
        )
        return NOT_NOW
    if not quiet and found.action == "done":
        _tell(f"{job} is already done ({when})")
    elif not quiet:
        _tell(f"{job} is already running as {found.process}, since {when}")
    return 0


def _explain(job: Job, ledger: SyncLedger, incident: Incident) -> None:
    resume = resume_command(job.project, ledger.location, incident.id)
    _tell(
        f"in doubt: {incident.reason}. Find out, then run one of:",
        f"  {resume} --happened",
        f"  {resume} --not-happened",
    )


def _tell(first: str, *more: str) -> None:
    """Print to standard error, because standard output belongs to the command."""
    lines = (printable(line, 20_000) for line in (f"fiamme once: {first}", *more))
    with contextlib.suppress(OSError):  # a closed pipe must not change the exit status
        print("\n".join(lines), file=sys.stderr, flush=True)

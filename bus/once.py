"""Finding the ledger of `once`, and deciding its incidents with no broker."""

import contextlib
import os
import shlex
import shutil
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

from fiamme.bus.ledger.blocking import SyncLedger
from fiamme.bus.ledger.migrations import connect, location_of
from fiamme.bus.ledger.transaction import Transaction
from fiamme.bus.store.decisions import Target
from fiamme.bus.store.incidents import Incident
from fiamme.protocols.errors import SettingsError
from fiamme.protocols.secrets import redact
from fiamme.protocols.settings.addresses import is_postgres
from fiamme.protocols.settings.model import Settings

from .config import Project, load_project
from .store import decisions, incidents, runs

# XDG_STATE_HOME is not followed: a shell has it and cron does not, and they must agree.
USER_LEDGER = "~/.local/state/fiamme/once.db"


def open_sync_ledger(project: Project) -> SyncLedger:
    """Creates the ledger if need be."""
    if not _uses_user_ledger(project):
        return SyncLedger(location_of(project), project.settings.namespace)
    path = _user_ledger()
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise SettingsError(
            f"cannot create {path.parent}: {error.strerror}; name another ledger with FIAMME_LEDGER"
        ) from None
    return SyncLedger(str(path), project.settings.namespace)


def separate_ledger(project: Project) -> str | None:
    """The user's own ledger, if `once` would use it here and has done so."""
    return _existing(project) if _uses_user_ledger(project) else None


def review(project: Project) -> None:
    """Open an incident for each run that was killed. Writes only if there is one."""
    if location := _existing(project):
        with SyncLedger(location, project.settings.namespace) as ledger:
            if ledger.read(runs.abandoned):
                ledger.write(runs.review)


def resume(project: Project, id: str, happened: bool | None) -> list[Incident] | None:
    """Like `Bus.resume`. None if `id` is not an incident of `once`."""
    return _decide(project, id, lambda tx, target: decisions.resume(tx, target, happened, None))


def cancel(project: Project, id: str) -> list[Incident] | None:
    return _decide(project, id, decisions.cancel)


def resume_command(project: Project, location: str, incident: str) -> str:
    """The command, less --happened or --not-happened. It works from any folder."""
    command = f"{_program()} resume {incident[:12]}"
    if project.file:
        command += f" --config {shlex.quote(str(project.file))}"
    if redact(location) == location:
        return f"{command} --ledger {shlex.quote(location)}"
    # A password is never printed, so point to where it came from.
    if os.environ.get("FIAMME_LEDGER", "").strip() == location:
        return f'{command} --ledger "$FIAMME_LEDGER"'
    if project.file and load_project(config=project.file).settings.ledger == location:
        return command
    return f"{command} --ledger {shlex.quote(redact(location))}"


def _program() -> str:
    """A full path, unless `fiamme` is on PATH: the reader may not be in the virtual environment."""
    script = Path(sys.executable).with_name("fiamme")
    with contextlib.suppress(OSError):
        if (found := shutil.which("fiamme")) and script.samefile(found):
            return "fiamme"
    if script.is_file():
        return shlex.quote(str(script))
    return f"{shlex.quote(sys.executable)} -m fiamme"


def _decide(
    project: Project, id: str, decide: Callable[..., list[Incident]]
) -> list[Incident] | None:
    prefix = decisions.check_prefix(id)

    def find(tx: Transaction) -> Target | None:
        target = decisions.find(tx, prefix)
        if target and target.kind == "incident":
            return target if incidents.load(tx, target.id).agent == runs.AGENT else None
        return None

    # The folder that the person is in may have settings which the job never saw.
    here, usual = _existing(project), Settings().namespace
    places = [(here, project.settings.namespace), (here, usual), (_existing_user_ledger(), usual)]
    for location, namespace in dict.fromkeys(places):
        if location and is_set_up(location, namespace):
            with SyncLedger(location, namespace) as ledger:
                if target := ledger.read(find):
                    return ledger.write(partial(decide, target=target))
    return None


def existing_ledger(project: Project) -> str | None:
    """The project's ledger, or None if it is a file that does not exist yet."""
    location = project.settings.ledger or str(project.state / "ledger.db")
    return location if is_postgres(location) or os.path.exists(location) else None


def is_set_up(location: str, namespace: str) -> bool:
    with contextlib.closing(connect(location, namespace)) as database:
        database.begin(write=False)
        return database.is_set_up()


def _uses_user_ledger(project: Project) -> bool:
    return not (project.file or project.settings.ledger)


def _user_ledger() -> Path:
    path = Path(os.path.expanduser(USER_LEDGER))
    if not path.is_absolute():
        raise SettingsError("this user has no home folder; name a ledger with FIAMME_LEDGER")
    return path


def _existing_user_ledger() -> str | None:
    path = os.path.expanduser(USER_LEDGER)
    return path if os.path.exists(path) else None


def _existing(project: Project) -> str | None:
    return _existing_user_ledger() if _uses_user_ledger(project) else existing_ledger(project)

"""The ledger of `once`: where it is, and using it with no broker and no event loop."""

import contextlib
import os
import shlex
import shutil
import sys
import threading
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Self, TypeVar

from fiamme.bus.ledger.database import Unavailable
from fiamme.bus.ledger.migrations import connect, location_of, migrate
from fiamme.bus.ledger.transaction import Transaction
from fiamme.bus.store.decisions import Target
from fiamme.bus.store.incidents import Incident
from fiamme.protocols.errors import SettingsError
from fiamme.protocols.secrets import redact
from fiamme.protocols.settings.addresses import is_postgres
from fiamme.protocols.settings.model import Settings

from .config import Project, load_project
from .store import decisions, incidents, runs

R = TypeVar("R")

# XDG_STATE_HOME is not followed: a shell has it and cron does not, and they must agree.
USER_LEDGER = "~/.local/state/fiamme/once.db"
LOCK_WAIT_SECONDS = 30.0


class SyncLedger:
    """One blocking connection, which threads take in turn."""

    def __init__(self, location: str, namespace: str) -> None:
        self.location = location
        self._owner = os.urandom(8).hex()
        self._database = connect(location, namespace)
        self._database.giving_up.set()
        self._turn = threading.Lock()

    def __enter__(self) -> Self:
        try:
            _when_unlocked(lambda: migrate(self._database, self.location))
        except BaseException:
            self._database.close()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        with self._turn:
            self._database.close()

    def read(self, logic: Callable[[Transaction], R]) -> R:
        return _when_unlocked(lambda: self._transact(logic, write=False))

    def write(self, logic: Callable[[Transaction], R]) -> R:
        return _when_unlocked(lambda: self._transact(logic, write=True))

    def _transact(self, logic: Callable[[Transaction], R], *, write: bool) -> R:
        database = self._database
        with self._turn:
            try:
                result = logic(Transaction(database, database.begin(write=write), self._owner))
                database.commit()
            except BaseException:
                database.rollback()
                raise
        return result


def _when_unlocked(attempt: Callable[[], R]) -> R:
    """Jobs that cron starts in the same second all want the ledger at once."""
    deadline = time.monotonic() + LOCK_WAIT_SECONDS
    while True:
        try:
            return attempt()
        except Unavailable as error:
            if "is locked" not in str(error) or time.monotonic() > deadline:
                raise
            time.sleep(0.05)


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
        with SyncLedger(location, project.settings.namespace) as book:
            if book.read(runs.abandoned):
                book.write(runs.review)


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
    """Cron's PATH seldom holds a virtual environment, and nor need the reader's."""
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
        is_incident = target and target.kind == "incident"
        ours = target and is_incident and incidents.load(tx, target.id).agent == runs.AGENT
        return target if ours else None

    # The folder that the person is in may have settings which the job never saw.
    here, usual = _existing(project), Settings().namespace
    places = [(here, project.settings.namespace), (here, usual), (_existing_user_ledger(), usual)]
    for location, namespace in dict.fromkeys(places):
        if location and _is_set_up(location, namespace):
            with SyncLedger(location, namespace) as book:
                if target := book.read(find):
                    return book.write(partial(decide, target=target))
    return None


def _is_set_up(location: str, namespace: str) -> bool:
    with contextlib.closing(connect(location, namespace)) as database:
        database.giving_up.set()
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
    if _uses_user_ledger(project):
        return _existing_user_ledger()
    location = project.settings.ledger or str(project.state / "ledger.db")
    return location if is_postgres(location) or os.path.exists(location) else None

"""Joining and leaving a project's local broker. supervisor.py explains the locks."""

import contextlib
import subprocess
import sys
import threading
import time
from dataclasses import dataclass, field
from pathlib import Path

from fiamme.protocols.errors import BrokerError

from . import supervisor
from .binary import find_server, server_version
from .locks import FileLock
from .supervisor import HOST, LOG, POLL, STOP_TIME, STORE, SUPERVISOR, USERS

FOLDER = "broker"
START_TIME = 120.0  # a large store is checked before the server listens
FIRST_WITH_SYNC = (2, 10)


@dataclass(frozen=True)
class BrokerInfo:
    url: str = field(repr=False)  # holds the token
    pid: int
    version: str


class LocalBroker:
    """The broker under a state folder. Every method blocks."""

    def __init__(self, state: Path, *, fetch: bool = True) -> None:
        self._state = state.absolute()
        self._folder = self._state / FOLDER
        self._fetch = fetch
        self._users_lock: FileLock | None = None
        self._busy = threading.Lock()

    @staticmethod
    def running(state: Path) -> BrokerInfo | None:
        """The broker that is serving this state folder now, if any. Starts nothing."""
        folder = str(state / FOLDER)
        try:
            pid = supervisor.server_pid(folder)
            address = supervisor.read_address(folder) if pid else None
        except OSError as error:
            raise _unusable(folder, error) from None
        if pid and address and (version := supervisor.greeting_version(address)):
            return BrokerInfo(f"nats://{address['token']}@{HOST}:{address['port']}", pid, version)
        return None

    def join(self) -> str:
        """Become a user, start whatever is not running, and return the URL once it answers."""
        with self._busy:
            was_user = self._users_lock is not None
            try:
                return self._ready_broker().url
            except BaseException as error:
                if not was_user:
                    self._release_users_lock()
                if isinstance(error, OSError):
                    raise _unusable(str(self._folder), error) from None
                raise

    def leave(self) -> None:
        """Stop being a user. The last user's call returns when the server has stopped."""
        with self._busy:
            try:
                if self._users_lock and self._users_lock.is_current():
                    # Without this lock, two that leave together each count the other as a user.
                    with (
                        contextlib.suppress(FileNotFoundError),  # the folder was just deleted
                        FileLock(self._folder / "leaving.lock") as lock,
                    ):
                        lock.take()
                        self._release_users_lock()
                        self._wait_for_server_exit()
            finally:
                self._release_users_lock()

    def _ready_broker(self) -> BrokerInfo:
        deadline = time.monotonic() + START_TIME
        while True:
            self._take_users_lock()
            if not self._is_held(SUPERVISOR):
                self._start_supervisor()
                deadline = time.monotonic() + START_TIME
            if info := self.running(self._state):
                return info
            if time.monotonic() > deadline:
                raise self._failed(f"no answer in {START_TIME:.0f} s")
            time.sleep(POLL)

    def _take_users_lock(self) -> None:
        if self._users_lock and self._users_lock.is_current():
            return
        self._release_users_lock()
        self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._users_lock = FileLock(self._folder / USERS)
        self._users_lock.take(shared=True)

    def _release_users_lock(self) -> None:
        if self._users_lock:
            self._users_lock.release()
            self._users_lock = None

    def _start_supervisor(self) -> None:
        binary = find_server(fetch=self._fetch)
        sync = "sync" if server_version(binary) >= FIRST_WITH_SYNC else "no-sync"
        script = [sys.executable, "-I", "-S", supervisor.__file__]
        with contextlib.closing(FileLock(self._folder / SUPERVISOR)) as lock:
            while not lock.take(wait=False):
                if self._is_held(SUPERVISOR):
                    return  # another user was quicker
                time.sleep(POLL)
            try:
                failure = subprocess.run(
                    [*script, str(self._folder), str(binary), sync, str(lock.fd)],
                    stdin=subprocess.DEVNULL,
                    stdout=subprocess.DEVNULL,
                    stderr=subprocess.PIPE,
                    pass_fds=[lock.fd],
                    start_new_session=True,  # so that the terminal's Ctrl-C does not stop it
                    timeout=START_TIME,
                )
            except subprocess.TimeoutExpired:
                raise self._failed(f"no answer in {START_TIME:.0f} s") from None
        if failure.stderr or failure.returncode:
            reason = failure.stderr.decode(errors="replace").strip().rpartition("\n")[2]
            raise self._failed(reason or f"its supervisor exited with status {failure.returncode}")

    def _wait_for_server_exit(self) -> None:
        deadline = time.monotonic() + 2 * STOP_TIME
        while (self._is_held(SUPERVISOR) or self._is_held(STORE)) and time.monotonic() < deadline:
            with FileLock(self._folder / USERS) as users:
                if users.take(wait=False):
                    if not self._is_held(SUPERVISOR):
                        supervisor.stop_server(str(self._folder))
                elif users.take(shared=True, wait=False):
                    return  # others still use it
            time.sleep(POLL)

    def _is_held(self, lock: str) -> bool:
        return supervisor.is_held(str(self._folder / lock))

    def _failed(self, reason: str) -> BrokerError:
        return BrokerError(f"The local broker did not start: {reason}; see {self._folder / LOG}")


def _unusable(folder: str, error: OSError) -> BrokerError:
    return BrokerError(
        f"The local broker cannot use {folder}: {error.strerror or error}; "
        "make it a folder that you can write to, or set FIAMME_URL to use another broker"
    )

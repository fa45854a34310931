"""File locks that are released when their process dies, and that forked children do not inherit."""

import fcntl
import os
import threading
from pathlib import Path
from typing import Self

_open: set["FileLock"] = set()
_forking = threading.RLock()


class FileLock:
    def __init__(self, path: Path) -> None:
        self._path = path
        with _forking:
            self.fd = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
            _open.add(self)

    def take(self, *, shared: bool = False, wait: bool = True) -> bool:
        mode = fcntl.LOCK_SH if shared else fcntl.LOCK_EX
        try:
            fcntl.flock(self.fd, mode if wait else mode | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        return True

    def is_current(self) -> bool:
        """False once the lock is closed, or its file has been deleted or replaced."""
        try:
            return self in _open and os.path.samestat(os.fstat(self.fd), self._path.stat())
        except FileNotFoundError:
            return False

    def release(self) -> None:
        """Unlock at once, even if a child that is just starting still has a copy."""
        if self in _open:
            fcntl.flock(self.fd, fcntl.LOCK_UN)
        self.close()

    def close(self) -> None:
        """Drop this process's copy. A child that was handed `fd` keeps the lock."""
        with _forking:
            if self in _open:
                _open.remove(self)
                os.close(self.fd)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.release()


def _close_in_child() -> None:
    for lock in list(_open):
        lock.close()
    _forking.release()


os.register_at_fork(
    before=_forking.acquire, after_in_parent=_forking.release, after_in_child=_close_in_child
)

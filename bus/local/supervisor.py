"""The detached process that keeps a nats-server alive for as long as it has users.

It runs as a script and imports only the standard library, so that it starts quickly. Three file
locks in the broker's folder say who is alive, and the kernel drops each when its holder dies:

    USERS       shared by every user. The supervisor waits to take it alone, which means that
                all have gone, and keeps it until the server has stopped: a newcomer waits.
    SUPERVISOR  held by the supervisor, which is handed it by the user that starts it.
    STORE       held by the server process itself, so that no second one opens its files.
"""

import contextlib
import fcntl
import json
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable

USERS, SUPERVISOR, STORE = "users.lock", "supervisor.lock", "store.lock"
ADDRESS, CONFIG, LOG = "address.json", "nats.conf", "nats.log"
HOST = "127.0.0.1"
PORTS = range(20000, 32768)  # below those that the kernel lends to outgoing connections
POLL = 0.003
STOP_TIME = 20.0
START_ATTEMPTS = 3
LARGEST_LOG = 2**20

Address = dict[str, str]  # name, port, token


def is_held(path: str) -> bool:
    """Whether a process holds this lock for itself alone."""
    try:
        with open(path) as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            fcntl.flock(file, fcntl.LOCK_UN)
    except BlockingIOError:
        return True
    except (FileNotFoundError, NotADirectoryError):
        pass
    return False


def server_pid(folder: str) -> int | None:
    store = os.path.join(folder, STORE)
    with contextlib.suppress(FileNotFoundError, ValueError):
        if is_held(store):
            with open(store) as file:
                return int(file.read())
    return None


def stop_server(folder: str) -> None:
    """End whichever server has the store open: politely, then by force."""
    for how in (signal.SIGTERM, signal.SIGKILL):
        if pid := server_pid(folder):
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, how)
        deadline = time.monotonic() + STOP_TIME
        while is_held(os.path.join(folder, STORE)) and time.monotonic() < deadline:
            time.sleep(POLL)


def read_address(folder: str) -> Address | None:
    try:
        with open(os.path.join(folder, ADDRESS)) as file:
            saved = json.load(file)
        address = {key: saved[key] for key in ("name", "port", "token")}
        sound = all(map(str.isalnum, address.values())) and 0 < int(address["port"]) < 2**16
    except (FileNotFoundError, ValueError, KeyError, TypeError):
        return None
    return address if sound else None


def greeting_version(address: Address) -> str | None:
    """The version of our server if it answers. It listens only once JetStream is ready."""
    try:
        with (
            socket.create_connection((HOST, int(address["port"])), timeout=2) as connection,
            connection.makefile("rb") as lines,
        ):
            info = json.loads(lines.readline(2**16).removeprefix(b"INFO "))
        return str(info["version"]) if info["server_name"] == address["name"] else None
    except (OSError, ValueError, KeyError, TypeError):
        return None


class Supervisor:
    """Works inside the broker's folder by relative paths, and so does the server. Thus no path
    needs quoting, and neither can write into a new folder that takes a deleted one's place."""

    def __init__(self, folder: str, binary: str, can_sync: bool) -> None:
        os.chdir(folder)
        self.users_path = os.path.join(folder, USERS)
        self.users = os.open(USERS, os.O_RDWR)
        self.binary = binary
        self.can_sync = can_sync
        self.unwanted = threading.Event()

    def run(self) -> None:
        threading.Thread(target=self._wait_for_last_user, daemon=True).start()
        try:
            server = self._start()
            _report_ready()
            while not self.unwanted.wait(0.1) and self._folder_exists():
                if server.poll() is not None:
                    server = self._start()
            server.terminate()  # the store's lock file may have gone with the folder
            try:
                server.wait(STOP_TIME)
            except subprocess.TimeoutExpired:
                server.kill()
        finally:
            stop_server(".")

    def _wait_for_last_user(self) -> None:
        fcntl.flock(self.users, fcntl.LOCK_EX)
        self.unwanted.set()

    def _folder_exists(self) -> bool:
        try:
            return os.path.samestat(os.fstat(self.users), os.stat(self.users_path))
        except OSError:
            return False

    def _start(self) -> subprocess.Popen[bytes]:
        stop_server(".")  # one may have outlived a supervisor that was killed
        for _ in range(START_ATTEMPTS):  # another program may take the port first
            address = self._configure()
            server = self._spawn()
            while server.poll() is None:
                if greeting_version(address) or self.unwanted.wait(POLL):
                    return server
        with open(LOG, errors="replace") as log:
            last_words = log.read().strip().rpartition("\n")[2]
        raise ChildProcessError(last_words or f"it exited with status {server.returncode}")

    def _configure(self) -> Address:
        address = read_address(".") or {
            "name": f"fiamme{os.urandom(6).hex()}",
            "port": _random_port(),
            "token": os.urandom(24).hex(),
        }
        for _ in range(100):
            if _is_free(int(address["port"])):
                break
            address["port"] = _random_port()
        sync = "sync_interval: always" if self.can_sync else ""
        _write_private(ADDRESS, json.dumps(address))
        _write_private(
            CONFIG,
            f'server_name: "{address["name"]}"\n'
            f'listen: "{HOST}:{address["port"]}"\n'
            f'authorization {{ token: "{address["token"]}" }}\n'
            f'jetstream {{\n  store_dir: "store"\n  {sync}\n}}\n',
        )
        return address

    def _spawn(self) -> subprocess.Popen[bytes]:
        if os.path.exists(LOG) and os.path.getsize(LOG) > LARGEST_LOG:
            os.replace(LOG, f"{LOG}.old")
        with open(STORE, "ab", buffering=0) as store, open(LOG, "ab") as log:
            store.truncate(0)
            fcntl.flock(store, fcntl.LOCK_EX)
            die_with_parent = _parent_death_signal()

            def before_exec() -> None:
                die_with_parent()
                store.write(b"%d" % os.getpid())

            return subprocess.Popen(
                [self.binary, "-c", CONFIG],
                stdout=log,
                stderr=log,
                pass_fds=[store.fileno()],
                preexec_fn=before_exec,
            )


def _parent_death_signal() -> Callable[[], object]:
    """On Linux a server ends with its supervisor. Elsewhere the next join or leave ends it."""
    if sys.platform == "linux":
        with contextlib.suppress(ImportError, OSError):
            import ctypes

            prctl, set_parent_death_signal = ctypes.CDLL(None).prctl, 1
            return lambda: prctl(set_parent_death_signal, int(signal.SIGTERM))
    return lambda: None


def _random_port() -> str:
    return str(PORTS[int.from_bytes(os.urandom(4)) % len(PORTS)])


def _is_free(port: int) -> bool:
    try:
        socket.create_server((HOST, port)).close()
    except OSError:
        return False
    return True


def _write_private(name: str, text: str) -> None:
    with open(os.open(f"{name}.new", os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "w") as file:
        file.write(text)
    os.replace(f"{name}.new", name)


def _report_ready() -> None:
    """The starter reads our stderr to its end: silence means ready, and text is the failure."""
    os.dup2(os.open(LOG, os.O_WRONLY | os.O_APPEND), sys.stderr.fileno())


def main(folder: str, binary: str, sync: str, lock: str) -> None:
    if os.fork():  # leave the starter no child to reap
        os._exit(0)
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    try:
        Supervisor(folder, binary, sync == "sync").run()
    except OSError as error:
        print(error, file=sys.stderr)
    finally:
        # Before USERS, which goes at exit: a waiting newcomer must find the post vacant.
        fcntl.flock(int(lock), fcntl.LOCK_UN)


if __name__ == "__main__":
    main(*sys.argv[1:])

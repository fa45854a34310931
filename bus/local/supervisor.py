"""The detached process that keeps a nats-server alive for as long as it has users.

It runs as a script and imports only the standard library, so that it starts quickly. Three file
locks in the broker's folder say who is alive, and the kernel drops each when its holder dies:

    USERS       shared by every user. The supervisor gets it exclusively once all users have left,
                and keeps it until the server has stopped. A new user waits for that.
    SUPERVISOR  held by the supervisor, which inherits it from the user that starts it.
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
PORTS = range(20000, 32768)  # below the kernel's ephemeral ports
POLL = 0.003
STOP_TIME = 20.0
START_ATTEMPTS = 3
LARGEST_LOG = 2**20

Address = dict[str, str]  # name, port, token


def is_held(path: str) -> bool:
    """Whether a process holds this lock exclusively."""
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
    """Stop the server that has the store open, with SIGTERM and then SIGKILL."""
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
        valid = all(map(str.isalnum, address.values())) and 0 < int(address["port"]) < 2**16
    except (FileNotFoundError, ValueError, KeyError, TypeError):
        return None
    return address if valid else None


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
    """The supervisor and the server use paths relative to the broker's folder.

    So no path needs quoting. If the folder is deleted, neither writes into its replacement.
    """

    def __init__(self, folder: str, binary: str, can_sync: bool) -> None:
        os.chdir(folder)
        self.users_path = os.path.join(folder, USERS)
        self.users = os.open(USERS, os.O_RDWR)
        self.binary = binary
        self.can_sync = can_sync
        self.no_users = threading.Event()

    def run(self) -> None:
        threading.Thread(target=self._wait_for_last_user, daemon=True).start()
        try:
            server = self._start()
            _report_ready()
            while not self.no_users.wait(0.1) and self._folder_exists():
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
        self.no_users.set()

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
                if greeting_version(address) or self.no_users.wait(POLL):
                    return server
        with open(LOG, errors="replace") as log:
            last_line = log.read().strip().rpartition("\n")[2]
        raise ChildProcessError(last_line or f"it exited with status {server.returncode}")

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
    """Close stderr, which the parent reads to its end. No text means ready; text is an error."""
    os.dup2(os.open(LOG, os.O_WRONLY | os.O_APPEND), sys.stderr.fileno())


def main(folder: str, binary: str, sync: str, lock: str) -> None:
    if os.fork():  # so that the parent has no child to reap
        os._exit(0)
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    try:
        Supervisor(folder, binary, sync == "sync").run()
    except OSError as error:
        print(error, file=sys.stderr)
    finally:
        # A user that waits for USERS, which the exit releases, must then find SUPERVISOR free.
        fcntl.flock(int(lock), fcntl.LOCK_UN)


if __name__ == "__main__":
    main(*sys.argv[1:])

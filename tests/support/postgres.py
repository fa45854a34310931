"""A real PostgreSQL server on loopback."""

import os
import pwd
import secrets
import shutil
import subprocess
import tempfile
from pathlib import Path

from .ports import free_port


def find_postgres():
    """The folder that holds the server's programs, or None."""
    if chosen := os.environ.get("FIAMME_TEST_POSTGRES_BIN"):
        return Path(chosen)
    on_path = [Path(found).resolve()] if (found := shutil.which("postgres")) else []
    debian = sorted(Path("/usr/lib/postgresql").glob("*/bin/postgres"), reverse=True)
    return next((server.parent for server in on_path + debian), None)


class PostgresServer:
    """`url` is the maintenance database; `new_database()` gives an empty one.

    It syncs its writes, as PostgreSQL does by default, unless `fsync=False`. As root it runs as
    `nobody`, who may not be able to reach `folder`: the data then lives in a temporary folder,
    which `close()` and the end of a `with` block remove.
    """

    def __init__(self, folder, *, fsync=True):
        self.bin = find_postgres()
        if not self.bin:
            raise RuntimeError("PostgreSQL is not installed: see FIAMME_TEST_POSTGRES_BIN")
        self.folder = Path(folder).absolute()
        self.fsync = fsync
        self.port = free_port()
        self.url = self._url("postgres")
        self._as_user = {}
        self._borrowed = None
        if os.geteuid() == 0:
            nobody = pwd.getpwnam("nobody")
            self._as_user = {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}
        self.data = None

    @property
    def pid(self):
        """None unless it is running."""
        if self.data and (file := self.data / "postmaster.pid").exists():
            return int(file.read_text().split()[0])
        return None

    def start(self):
        if not self.data:
            self._create()
        if not self.pid:
            self._run("pg_ctl", "start", "-w", "-D", self.data, "-l", self.data / "server.log")
        return self

    def stop(self, immediate=False):
        """`immediate` is a crash: the next start recovers from the write-ahead log."""
        if self.pid:
            mode = "immediate" if immediate else "fast"
            self._run("pg_ctl", "stop", "-w", "-D", self.data, "-m", mode)

    def restart(self, immediate=False):
        self.stop(immediate)
        return self.start()

    def close(self):
        self.stop(immediate=True)
        if self._borrowed:
            shutil.rmtree(self._borrowed)
            self._borrowed = self.data = None

    def new_database(self, options=""):
        name = f"test_{secrets.token_hex(6)}"
        self._execute(f"CREATE DATABASE {name} {options}")
        return self._url(name)

    def drop_database(self, url):
        self._execute(f"DROP DATABASE {url.rpartition('/')[2]} WITH (FORCE)")

    def __enter__(self):
        try:
            return self.start()
        except BaseException:
            self.close()
            raise

    def __exit__(self, *_):
        self.close()

    def _url(self, database):
        return f"postgresql://fiamme@127.0.0.1:{self.port}/{database}"

    def _execute(self, sql):
        import psycopg  # an extra, which users of the other parts need not have

        with psycopg.connect(self.url, autocommit=True) as connection:
            connection.execute(sql)

    def _create(self):
        data = self.folder / "postgres"
        data.mkdir(parents=True, exist_ok=True)
        if self._as_user:
            if not all(parent.stat().st_mode & 0o001 for parent in data.parents):
                data = self._borrowed = Path(tempfile.mkdtemp(prefix="fiamme-postgres-"))
            os.chown(data, self._as_user["user"], self._as_user["group"])
        self.data = data
        if not (data / "PG_VERSION").exists():
            options = ["--auth=trust", "--encoding=UTF8", "--no-locale", "--no-sync"]
            self._run("initdb", "-D", data, "-U", "fiamme", *options)
        (data / "postgresql.auto.conf").write_text(
            f"listen_addresses = '127.0.0.1'\nport = {self.port}\nunix_socket_directories = ''\n"
            f"max_connections = 200\nfsync = {'on' if self.fsync else 'off'}\n"
            "wal_level = logical\n"
        )

    def _run(self, program, *arguments):
        done = subprocess.run(
            [self.bin / program, *arguments],
            cwd="/",
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            **self._as_user,
        )
        if done.returncode:
            log = self.data / "server.log"
            said = log.read_text()[-2000:] if log.exists() else ""
            raise RuntimeError(f"{program} failed:\n{done.stderr}{said}")

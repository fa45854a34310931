"""What trials run on. Each gets an empty broker and ledger, which are removed when it ends."""

import subprocess
import sys
import tempfile
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import ExitStack, asynccontextmanager, contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Literal

from tests.release.versions import TODAY, Version, unpack_release
from tests.support import NatsServer, PostgresServer

from .ledgers import Sql
from .processes import ROOT, started
from .stream import Stream, watching
from .workload import Job

Figures = dict[str, float]
Store = Literal["sqlite", "postgres", "distant"]
"""`distant` is PostgreSQL behind the delaying link."""

ROUND_TRIP_SECONDS = 0.005


class Rig(ExitStack):
    def __init__(self, *, quick: bool, py_spy: Sequence[str]) -> None:
        super().__init__()
        self.quick, self.py_spy = quick, py_spy
        self.folder = Path(self.enter_context(tempfile.TemporaryDirectory(prefix="fiamme-bench-")))
        self.postgres: PostgresServer | None = None

    def scaled(self, size: int) -> int:
        return size // 10 if self.quick else size

    @cached_property
    def release(self) -> Version:
        return unpack_release(self.folder / "release")

    @asynccontextmanager
    async def bench(self, store: Store = "sqlite") -> AsyncIterator["Bench"]:
        with ExitStack() as stack:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=self.folder)))
            ledger = direct = str(folder / "ledger.db")
            if store != "sqlite":
                server = self._started_postgres()
                ledger = direct = server.new_database()
                stack.callback(server.drop_database, direct)
                if store == "distant":
                    port = stack.enter_context(delaying(server.port))
                    ledger = direct.replace(f":{server.port}/", f":{port}/")
            broker = stack.enter_context(NatsServer(folder))
            async with watching(broker.url) as stream:
                yield Bench(folder, broker, stream, ledger, Sql(direct), self.py_spy)

    def _started_postgres(self) -> PostgresServer:
        if not self.postgres:
            self.postgres = self.enter_context(PostgresServer(self.folder))
            # The default of 1 GB would take half of the cap on disk.
            Sql(self.postgres.url).run(
                "ALTER SYSTEM SET max_wal_size = '256MB'", "SELECT pg_reload_conf()"
            )
        return self.postgres


@contextmanager
def delaying(port: int) -> Iterator[int]:
    command = [sys.executable, "-m", "benchmarks.link", str(port), str(ROUND_TRIP_SECONDS)]
    with subprocess.Popen(command, cwd=ROOT, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as link:
        yield int(link.stdout.readline())


@dataclass
class Bench:
    folder: Path
    broker: NatsServer
    stream: Stream
    ledger: str
    sql: Sql
    """The ledger's database, without the link's delay."""
    py_spy: Sequence[str]

    async def load(
        self, contender: str, count: int, size: int = 256, keyed: bool = False, typed: bool = True
    ) -> None:
        if contender.startswith("ours."):
            await self.stream.load_with_fiamme(count, size, keyed, typed)
        else:
            await self.stream.load_plain(count)

    def start(self, contender: str, count: int = 0, version: Version = TODAY, **options):
        url = self.broker.url
        job = Job(contender=contender, url=url, ledger=self.ledger, count=count, **options)
        return started(job, self.folder / "contender.log", self.py_spy, version)

"""What trials run on. Each gets a broker with an empty store, so none inherits another's."""

import tempfile
from collections.abc import AsyncIterator, Sequence
from contextlib import ExitStack, asynccontextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from tests.release.versions import TODAY, Version, unpack_release
from tests.support import NatsServer, PostgresServer

from .processes import Failed, started
from .stream import Stream, watching
from .workload import Job


class Rig(ExitStack):
    def __init__(self, *, quick: bool, py_spy: Sequence[str]) -> None:
        super().__init__()
        self.quick, self.py_spy = quick, py_spy
        self.folder = Path(self.enter_context(tempfile.TemporaryDirectory(prefix="fiamme-bench-")))

    def scaled(self, size: int) -> int:
        return size // 10 if self.quick else size

    @cached_property
    def postgres(self) -> PostgresServer:
        return self.enter_context(PostgresServer(self.folder))

    @cached_property
    def release(self) -> Version:
        return unpack_release(self.folder / "release")

    @asynccontextmanager
    async def bench(self, *, sync_always: bool = False) -> AsyncIterator["Bench"]:
        with (
            tempfile.TemporaryDirectory(dir=self.folder) as folder,
            NatsServer(folder, sync_always=sync_always) as broker,
        ):
            if sync_always and not broker.sync_always:
                raise Failed("sync_interval needs nats-server 2.10 or later")
            async with watching(broker.url) as stream:
                yield Bench(Path(folder), broker, stream, self.py_spy)


@dataclass
class Bench:
    folder: Path
    broker: NatsServer
    stream: Stream
    py_spy: Sequence[str]

    @property
    def ledger(self) -> str:
        return str(self.folder / "ledger.db")

    async def load(self, contender: str, count: int, size: int = 256, keyed: bool = False) -> None:
        if contender.startswith("ours."):
            await self.stream.load_with_fiamme(count, size, keyed)
        else:
            await self.stream.load_plain(count)

    def start(
        self,
        contender: str,
        count: int,
        ledger: str | None = None,
        version: Version = TODAY,
        **options,
    ):
        url, ledger = self.broker.url, ledger or self.ledger
        job = Job(contender=contender, url=url, ledger=ledger, count=count, **options)
        return started(job, self.folder / "contender.log", self.py_spy, version)

"""How fast the dashboard answers on a large ledger, which is filled with SQL.

    python -m benchmarks.dashboard sqlite|postgres [ROWS]

Sessions have four messages, and a key each. A quarter of the subjects are unique. One session has
5,000 messages, and there is one duplicate for every ten rows.
"""

import asyncio
import os
import sys
import tempfile
import time
from contextlib import ExitStack
from statistics import median

import httpx

from fiamme import Agent, Bus
from fiamme.client import core_of
from fiamme.ui.server import dashboard
from tests.support import NatsServer, PostgresServer

BIG = 5000
REPEATS = 5
SCATTER = 2654435761

HEX = {
    "sqlite": "printf('%08x%024x', ({0}) * {scatter} % 4294967296, {0})",
    "postgres": "lpad(to_hex(({0}) * {scatter} % 4294967296), 8, '0') "
    "|| lpad(to_hex({0}), 24, '0')",
}
SETUP = {"sqlite": "PRAGMA cache_size = -500000", "postgres": "SET LOCAL work_mem = '200MB'"}
FILL = """
WITH RECURSIVE numbers (n) AS (
    SELECT CAST(0 AS bigint) UNION ALL SELECT n + 1 FROM numbers WHERE n + 1 < {rows}),
placed AS (
    SELECT n, CASE WHEN n < {big} THEN 0 ELSE n - n % 4 END AS root,
        CASE WHEN n >= {big} THEN n % 4 WHEN n > 0 THEN 1 ELSE 0 END AS hop FROM numbers)
INSERT INTO fiamme.inbox (seq, agent, id, session, parent, subject, source, rule, hop, key, time,
    latest, kept_from, position, started, finished, attempts, outcome, sent, preview)
SELECT 2 * n + 1, 'agent' || hop, {id}, {session}, CASE WHEN hop > 0 THEN {parent} END,
    'stage' || hop || '.' || CASE WHEN hop = 3 THEN 'customer' || n ELSE 'new' END,
    CASE WHEN hop = 0 THEN 'client' ELSE 'agent' || (hop - 1) END, 'default', hop,
    CASE WHEN hop = 0 THEN 'order-' || n || '-eu' END, {time}, {time}, {time}, n, {time},
    {time} + 0.1, 1, 'done',
    CASE WHEN hop < 3 AND n >= {big}
        THEN '[["' || {next} || '","stage' || (hop + 1) || '.new"]]' END,
    {preview}
FROM placed;
INSERT INTO fiamme.sessions (session, begun, messages, reentries, depth, tokens, cost)
SELECT session, time, 4, 0, 3, 0, 0 FROM fiamme.inbox WHERE hop = 0;
INSERT INTO fiamme.duplicates (token, layer, id, session, source, subject, rule, time)
SELECT id, 'broker', id, session, source, subject, rule, time FROM fiamme.inbox WHERE seq % 20 = 1;
"""


def id_of(n: int) -> str:
    return f"{n * SCATTER % 2**32:08x}{n:024x}"


def fill_sql(kind: str, rows: int) -> str:
    ids = {"id": "n", "session": "root", "parent": "root + hop - 1", "next": "n + 1"}
    return FILL.format(
        rows=rows,
        big=BIG,
        time=f"{time.time() - rows / 10} + n / 10.0",
        preview=f"CAST('{'x' * 160}' AS {'blob' if kind == 'sqlite' else 'bytea'})",
        **{name: HEX[kind].format(n, scatter=SCATTER) for name, n in ids.items()},
    )


def agent(hop: int) -> Agent:
    made = Agent(f"agent{hop}")

    @made.on(f"stage{hop}.*")
    async def handle(payload: bytes, ctx: object) -> None:
        pass

    return made


async def fetch(client: httpx.AsyncClient, path: str) -> list[float]:
    """Seconds for each answer. A search is followed to its end, as the page does."""
    url, times, found = path, [], []
    while True:
        answer = (await client.get(url)).raise_for_status()
        times.append(answer.elapsed.total_seconds())
        if "?q=" not in path:
            return times
        found += answer.json()["sessions"]
        if not answer.json()["cut_short"]:
            assert found, f"{path} found nothing"
            return times
        url = f"{path}&before={answer.json()['before']}"


async def measure(kind: str, rows: int, url: str, location: str) -> None:
    pages = {
        "overview": "overview",
        "sessions": "sessions",
        "search: start of an id": f"sessions?q={id_of(BIG)[:12]}",
        "search: oldest key": f"sessions?q=order-{BIG}-eu",
        "search: oldest unique subject": f"sessions?q=stage3.customer{BIG + 3}",
        "search: common subject": "sessions?q=stage1.*",
        "session of 4": f"sessions/{id_of(BIG)}",
        "session of 5,000": f"sessions/{id_of(0)}",
        "incidents": "incidents",
        "rules": "rules",
    }
    async with Bus(url, ledger=location, config={}) as bus:
        await bus.serve(*map(agent, range(4)), until_idle=True)
        ledger = (await core_of(bus).admin()).ledger
        script = ledger.translate(f"{SETUP[kind]}; {fill_sql(kind, rows)}")
        if kind == "postgres":
            script += "ANALYZE"
        await ledger.write(lambda tx: tx.database.script(script))
        async with dashboard(bus) as address:
            base, token = address.split("?token=")
            headers = {"Authorization": f"Bearer {token}"}
            async with httpx.AsyncClient(
                base_url=base + "api/", headers=headers, timeout=60, trust_env=False
            ) as client:
                print(f"{kind}, {rows:,} rows: ms (median of {REPEATS}, slowest answer, own CPU)")
                for name, path in pages.items():
                    cpu = time.process_time()
                    runs = [await fetch(client, path) for _ in range(REPEATS)]
                    cpu = (time.process_time() - cpu) / REPEATS
                    figures = median(map(sum, runs)), max(map(max, runs)), cpu
                    print(f"{name:32}", *(f"{figure * 1000:6.0f}" for figure in figures))
    print(f"load average {os.getloadavg()[0]:.1f} on {os.cpu_count()} cores")


def main(kind: str = "sqlite", rows: str = "1000000") -> None:
    with ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        nats = stack.enter_context(NatsServer(f"{folder}/nats"))
        location = f"{folder}/ledger.db"
        if kind == "postgres":
            location = stack.enter_context(PostgresServer(f"{folder}/postgres")).new_database()
        asyncio.run(measure(kind, int(rows), nats.url, location))


if __name__ == "__main__":
    main(*sys.argv[1:])

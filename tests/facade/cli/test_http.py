"""`run --http` and `status --http`, asked as Kubernetes and Prometheus ask."""

import re
import shlex
import subprocess
from pathlib import Path
from urllib.error import HTTPError

import pytest

from fiamme import SyncBus
from tests.support import free_port, wait_until
from tests.support.prometheus import direct, scraping

pytestmark = pytest.mark.once_only

ROOT = Path(__file__).parents[3]
PROGRAM = """
import asyncio, os, time
from contextlib import asynccontextmanager
from fiamme import Agent, Reject

@asynccontextmanager
async def lifespan():
    while os.path.exists("starting"):
        await asyncio.sleep(0.02)
    yield

agent = Agent("clerk", lifespan=lifespan)

@agent.on("jobs")
async def work(job: str, ctx):
    print("working on", job)
    if job == "bad":
        raise Reject("a secret reason")
    if job == "ask":
        await ctx.wait("go", "1")
    while os.path.exists(job):
        time.sleep(0.02) if job == "block" else await asyncio.sleep(0.02)

@agent.every("0 0 1 1 *", within="1h")
async def yearly(tick):
    pass
"""


@pytest.fixture(autouse=True)
def program():
    Path("clerk.py").write_text(PROGRAM)


def get(port, path):
    try:
        with direct.open(f"http://127.0.0.1:{port}{path}", timeout=10) as response:
            return response.status, response.read().decode()
    except HTTPError as error:
        with error:
            return error.code, error.read().decode()


def probes(port):
    return get(port, "/healthz")[0], get(port, "/readyz")[0]


def gauge(port, name):
    found = re.findall(rf"^{name}(?:{{.*}})? (\S+)$", get(port, "/metrics")[1], re.MULTILINE)
    return sum(map(float, found)) if found else None


def test_probes_follow_the_start_a_blocked_loop_an_outage_and_the_drain(cli, own_nats):
    Path("fiamme.toml").write_text(f'url = "{own_nats.url}"\n[worker]\nlease = "2s"\n')
    for name in ("starting", "block", "slow"):
        Path(name).touch()
    port = free_port()
    worker = cli.start("run", "clerk.py", "--http", port).until(f"http://127.0.0.1:{port}")
    [line] = re.findall(r"test: \[CMD, python, -c, (.*)\]", (ROOT / "compose.yaml").read_text())
    check = [worker.process.args[0], "-c", shlex.split(line)[0].replace("9464", str(port))]
    assert probes(port) == (200, 503) and subprocess.call(check) == 1
    Path("starting").unlink()
    worker.until("ready:")
    assert probes(port) == (200, 200) and subprocess.call(check) == 0
    assert get(port, "/incidents")[0] == 404

    cli("publish", "jobs", '"block"')
    wait_until(lambda: probes(port) == (503, 503))
    Path("block").unlink()
    wait_until(lambda: probes(port) == (200, 200))

    own_nats.stop()
    wait_until(lambda: get(port, "/readyz") == (503, "the broker is away\n"))
    assert get(port, "/healthz")[0] == 200
    own_nats.start()
    wait_until(lambda: probes(port) == (200, 200))

    cli("publish", "jobs", '"slow"')
    worker.until("working on slow").process.terminate()
    wait_until(lambda: get(port, "/readyz") == (503, "draining\n"))
    assert get(port, "/healthz")[0] == 200
    Path("slow").unlink()
    assert worker.process.wait(30) == 0


@pytest.mark.once_only
def test_prometheus_scrapes_both_and_raises_the_shipped_alert(cli, project, tmp_path):
    ports, rules = (free_port(), free_port()), ROOT / "deploy" / "alerts.yml"
    with scraping(tmp_path, ports, rules) as ask, SyncBus() as bus:
        cli.start("status", "--http", ports[1])  # before any ledger exists
        cli.start("run", "clerk.py", "--http", ports[0]).until("ready:")
        bus.publish_many("jobs", ["a secret payload", "two", "bad"])

        def values(query):
            data = ask("query", query=query) or {"result": []}
            return [float(each["value"][1]) for each in data["result"]]

        done = 'messaging_client_consumed_messages_total{fiamme_outcome="done"}'
        wait_until(lambda: values(done) == [2], timeout=60)
        wait_until(lambda: values('ALERTS{alertname="FiammeIncidentOpen"}'), timeout=60)
        wait_until(lambda: values("fiamme_backlog") == [0, 0])
        assert values("up") == [1, 1]
        assert values('messaging_client_consumed_messages_total{error_type="Reject"}') == [1]
        for name in set(re.findall(r"\b(?:fiamme|messaging_client)_\w+", rules.read_text())):
            assert name == "fiamme_schedule" or values(name), f"no series is named {name}"
        for port in ports:
            assert [gauge(port, "fiamme_backlog") for _ in range(3)] == [0, 0, 0]
            assert "secret" not in get(port, "/metrics")[1]


@pytest.mark.once_only
def test_status_shows_what_needs_a_worker_while_none_runs(cli, own_nats):
    Path("fiamme.toml").write_text(f'url = "{own_nats.url}"')
    port = free_port()
    with SyncBus() as bus:
        bus.publish("jobs", "ask")
        cli("run", "clerk.py", "--until-idle")
        monitor = cli.start("status", "--http", port).until("Serving")
        wait_until(lambda: gauge(port, "fiamme_wakeups") == 0)
        bus.publish_many("jobs", ["a", "b", "c"])
        bus.signal("go", "1")
    cli("tick", "clerk")
    wait_until(lambda: (gauge(port, "fiamme_backlog"), gauge(port, "fiamme_wakeups")) == (3, 2))
    assert (gauge(port, "fiamme_up"), gauge(port, "fiamme_replicas")) == (1, 0)
    own_nats.stop()
    wait_until(lambda: gauge(port, "fiamme_up") == 0, timeout=60)
    assert probes(port) == (200, 503)
    own_nats.start()
    wait_until(lambda: gauge(port, "fiamme_up") == 1)
    monitor.process.terminate()
    assert monitor.process.wait(30) == 0


def test_a_provider_of_the_users_is_scraped_too(cli, project):
    Path("clerk.py").write_text(
        PROGRAM + "from opentelemetry import metrics\n"
        "from opentelemetry.sdk.metrics import MeterProvider\n"
        "metrics.set_meter_provider(MeterProvider())\n"
    )
    port = free_port()
    cli.start("run", "clerk.py", "--http", f"localhost:{port}").until("ready:")
    wait_until(lambda: gauge(port, "fiamme_backlog") == 0)


@pytest.mark.once_only
def test_a_bad_address_is_refused(cli, project, nats):
    assert "is not [HOST:]PORT" in cli.refusal("run", "clerk.py", "--http", "70000")
    assert "cannot listen" in cli.refusal("status", "--http", nats.url.rpartition(":")[2])

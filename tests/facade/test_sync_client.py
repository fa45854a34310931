"""`SyncBus` under threads, forks, Flask, gunicorn and Django."""

import asyncio
import inspect
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import aiosqlite
import httpx
import pytest
from opentelemetry import baggage, context

from fiamme import Bus, NoAnswer, SyncBus, UsageError
from tests.release.versions import TODAY
from tests.support import wait_until

pytestmark = pytest.mark.once_only

WEB = Path(__file__).with_name("web")
SERVING = {"serve", "running"}


@pytest.fixture
def project(nats, namespace, tmp_path):
    (tmp_path / "fiamme.toml").write_text(f'url = "{nats.url}"\nnamespace = "{namespace}"\n')
    return tmp_path


@pytest.fixture
def desk(project):
    with TODAY.started("-m", "fiamme", "run", WEB / "desk.py", cwd=project):
        yield


def test_it_has_every_method_of_the_bus_with_the_same_arguments():
    for name in {name for name in dir(Bus) if not name.startswith("_")} - SERVING:
        assert hasattr(SyncBus, name), f"add {name} to facade/sync_client.py"
        ours, theirs = (
            inspect.signature(getattr(kind, name)).parameters for kind in (SyncBus, Bus)
        )
        assert list(ours) == list(theirs) or name == "publish_many"


def test_it_publishes_asks_follows_and_decides(desk):
    with SyncBus() as bus:
        attached = context.attach(baggage.set_baggage("user", "ann"))
        assert bus.request("echo", 1, tenant="a", returns=tuple) == (1, "a", "ann")
        context.detach(attached)
        threads = set()
        receipts = bus.publish_many(
            "echo", iter([1, 1, 2]), key=lambda n: threads.add(threading.get_ident()) or n
        )
        assert [receipt.duplicate for receipt in receipts] == [False, True, False]
        assert threads == {threading.get_ident()}
        session = bus.publish("refund", key=1).session
        assert [wait.name for wait in wait_until(bus.waits)] == ["approval"]
        bus.signal("approval", 1, True)
        assert bus.result(session) is True
        assert [chunk.data for chunk in bus.stream(session) if not chunk.reset] == ["yes"]
        assert bus.session(session).state == "done"
        with pytest.raises(NoAnswer):
            bus.request("nobody", timeout=0.05)


@pytest.mark.parametrize(
    "server",
    [
        ["flask_app.py"],
        ["-m", "gunicorn", "--preload", "--workers=2", "--threads=4", "--no-control-socket"],
    ],
    ids=["flask", "gunicorn"],
)
def test_a_web_server_shares_one(desk, project, server):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        fd, url = listener.fileno(), f"http://127.0.0.1:{listener.getsockname()[1]}"
        if "gunicorn" in server:
            arguments = [*server, f"--bind=fd://{fd}", f"--pythonpath={WEB}", "flask_app:app"]
        else:
            arguments = [WEB / server[0], fd]
        with (
            TODAY.started(*arguments, cwd=project, pass_fds=[fd]) as process,
            httpx.Client(trust_env=False, timeout=60) as client,
            ThreadPoolExecutor(8) as pool,
        ):
            try:
                answers = list(pool.map(lambda n: client.get(f"{url}/{n}").json(), range(40)))
            finally:
                process.terminate()
                process.wait(30)
    assert answers == [[n, f"t{n % 3}", None] for n in range(40)]


def test_a_fork_during_a_call_disturbs_neither_process(desk, project):
    assert TODAY.python(WEB / "forking.py", cwd=project).split() == ["child", "True", "parent"]


def test_it_runs_the_local_broker_and_exits_quietly_while_open(nats_binary, tmp_path):
    program = (
        "import fiamme; bus = fiamme.SyncBus(); print(bus.publish('a').duplicate, bus.waits())"
    )
    merged = "import os; os.dup2(1, 2); " + program
    assert TODAY.python("-c", merged, cwd=tmp_path) == "False []\n"


def test_stage_takes_djangos_connection(project, ledger):
    env = {"FIAMME_LEDGER": ledger}
    assert TODAY.python(WEB / "django_orders.py", cwd=project, env=env) == "[('kept', 'acme')]\n"


async def test_stage_refuses_an_async_connection(project):
    async with aiosqlite.connect(":memory:") as connection:
        with SyncBus() as bus, pytest.raises(UsageError, match="async connection"):
            bus.stage(connection, "orders")


async def test_a_bus_in_another_loop_points_to_it(project):
    async with Bus() as bus:
        with pytest.raises(UsageError, match="SyncBus"):
            await asyncio.to_thread(asyncio.run, bus.publish("a"))

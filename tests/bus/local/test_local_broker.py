"""The local broker's life, with real processes and real signals."""

import contextlib
import fcntl
import os
import shutil
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from urllib.parse import urlsplit

import nats
import pytest

from fiamme.bus.local.binary import server_version
from fiamme.bus.local.broker import LocalBroker
from fiamme.protocols.errors import BrokerError
from tests.support import wait_until

running = LocalBroker.running

USER = """
import os, pathlib, sys
from fiamme.bus.local.broker import LocalBroker
broker = LocalBroker(pathlib.Path(sys.argv[1]))
url = broker.join()
if "fork" in sys.argv and os.fork() == 0:
    sys.stdin.read()
    os._exit(0)
print(url, flush=True)
sys.stdin.read()
broker.leave()
"""


@pytest.fixture
def state(nats_binary, tmp_path):
    return tmp_path / 'it\'s a "state" $folder é'


@pytest.fixture
def new_broker(state):
    with contextlib.ExitStack() as stack:

        def make():
            broker = LocalBroker(state)
            stack.callback(broker.leave)
            return broker

        yield make


@pytest.fixture
def broker(new_broker):
    return new_broker()


@pytest.fixture
def new_user(state):
    """Starts a process that joins, prints the URL, and leaves when its input is closed."""
    with contextlib.ExitStack() as stack:
        yield lambda *arguments: stack.enter_context(
            subprocess.Popen(
                [sys.executable, "-c", USER, state, *arguments],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                text=True,
                start_new_session=True,
            )
        )


def url_of(user):
    url = user.stdout.readline().strip()
    assert url, user.stderr.read()
    return url


def about(pid, field):
    """One of a process's details, or nothing if it has gone."""
    if not Path("/proc/self").exists():
        command = ["ps", "-ww", "-o", f"{field}=", "-p", str(pid)]
        return subprocess.run(command, capture_output=True, text=True).stdout.strip()
    with contextlib.suppress(OSError):
        if field == "args":
            return Path(f"/proc/{pid}/cmdline").read_text()
        details = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
        return details[("stat", "ppid").index(field)]
    return ""


def is_gone(pid):
    """A process looks like a zombie as soon as its first thread ends, so count the others."""
    with contextlib.suppress(OSError):
        if len(os.listdir(f"/proc/{pid}/task")) > 1:
            return False
    return about(pid, "stat")[:1] in ("", "Z")


def supervisor_of(server):
    return int(about(server, "ppid"))


def log_of(state):
    return (state / "broker/nats.log").read_text()


async def store_one_more(url):
    async with await nats.connect(url) as client:
        await client.jetstream().add_stream(name="s")
        return (await client.jetstream().publish("s", b"kept")).seq


async def test_messages_and_address_survive_a_clean_stop(broker, state):
    assert running(state) is None
    assert not state.exists()
    url = broker.join()
    info = running(state)
    assert (broker.join(), info.url) == (url, url)
    assert await store_one_more(url) == 1

    broker.leave()
    assert is_gone(info.pid)
    assert "JetStream Shutdown" in log_of(state)
    assert running(state) is None
    broker.leave()

    assert broker.join() == url
    assert await store_one_more(url) == 2


def test_it_is_private_and_syncs_its_writes(broker, state, nats_binary):
    url = urlsplit(broker.join())
    info = running(state)
    assert f"Listening for client connections on 127.0.0.1:{url.port}" in log_of(state)
    with socket.create_connection((url.hostname, url.port)) as stranger:
        stranger.sendall(b"CONNECT {}\r\nPING\r\n")
        with stranger.makefile() as answer:
            assert "Authorization Violation" in answer.read()

    token = url.username
    files = [path for path in state.rglob("*") if path.is_file()]
    assert {path.stat().st_mode & 0o777 for path in files if token in path.read_text()} == {0o600}
    for shown in (about(info.pid, "args"), about(supervisor_of(info.pid), "args"), repr(info)):
        assert shown
        assert token not in shown

    syncs = "sync_interval: always" in (state / "broker/nats.conf").read_text()
    assert syncs == (server_version(nats_binary) >= (2, 10))


def test_users_that_start_together_get_one_broker(new_user, state):
    users = [new_user() for _ in range(4)]
    assert len({url_of(user) for user in users}) == 1
    assert log_of(state).count("Starting nats-server") == 1


def test_users_that_leave_together_see_it_stopped(new_broker, state):
    brokers = [new_broker() for _ in range(4)]
    with ThreadPoolExecutor(4) as pool:
        assert len(set(pool.map(LocalBroker.join, brokers))) == 1
        server = running(state).pid
        list(pool.map(LocalBroker.leave, brokers))
    assert is_gone(server)


def test_joining_while_others_leave_gives_a_broker_that_stays(new_broker, state):
    def come_and_go(broker):
        for _ in range(8):
            broker.join()
            first = running(state)
            assert first is not None
            assert running(state) == first
            broker.leave()

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(come_and_go, [new_broker() for _ in range(3)]))
    assert running(state) is None


def test_it_outlives_ctrl_c_to_its_starter_and_holds_no_pipe(new_user, broker, state):
    starter = new_user()
    assert url_of(starter) == broker.join()
    before = running(state)
    os.killpg(starter.pid, signal.SIGINT)
    starter.communicate(timeout=30)  # reads both pipes to their end
    assert running(state) == before


@pytest.mark.parametrize("child", ["none", "fork"])
def test_it_goes_when_its_last_user_is_killed(new_user, state, child):
    user = new_user(child)
    url_of(user)
    server = running(state).pid
    supervisor = supervisor_of(server)
    user.kill()
    wait_until(lambda: is_gone(server) and is_gone(supervisor))


async def test_it_comes_back_by_itself_after_kill_9(broker, state):
    url = broker.join()
    await store_one_more(url)
    killed = running(state).pid
    os.kill(killed, signal.SIGKILL)
    wait_until(lambda: (info := running(state)) and info.pid != killed)
    assert await store_one_more(url) == 2


@pytest.mark.parametrize("server_too", [False, True])
async def test_join_revives_it_after_its_supervisor_is_killed(broker, state, server_too):
    url = broker.join()
    await store_one_more(url)
    server = running(state).pid
    supervisor = supervisor_of(server)
    if server_too:
        os.killpg(os.getpgid(server), signal.SIGKILL)
    else:
        os.kill(supervisor, signal.SIGKILL)
    wait_until(lambda: is_gone(supervisor))
    assert broker.join() == url
    assert running(state).pid != server
    assert await store_one_more(url) == 2


@pytest.mark.parametrize("then", [LocalBroker.join, LocalBroker.leave])
def test_a_server_that_outlives_its_supervisor_is_ended(broker, state, nats_binary, then):
    broker.join()
    server = running(state).pid
    supervisor = supervisor_of(server)
    os.killpg(os.getpgid(server), signal.SIGKILL)
    wait_until(lambda: is_gone(server) and is_gone(supervisor))
    # Linux leaves no such orphan, so put one in place as a supervisor would have.
    with (state / "broker/store.lock").open("w") as store:
        fcntl.flock(store, fcntl.LOCK_EX)
        orphan = subprocess.Popen(
            [nats_binary, "-c", "nats.conf"], cwd=state / "broker", pass_fds=[store.fileno()]
        )
        store.write(str(orphan.pid))
    try:
        wait_until(lambda: running(state))
        then(broker)
        orphan.wait(30)
    finally:
        orphan.kill()
    assert bool(running(state)) == (then is LocalBroker.join)


def test_it_moves_when_its_port_is_taken(broker):
    before = urlsplit(broker.join())
    broker.leave()
    with socket.create_server((before.hostname, before.port)):
        after = urlsplit(broker.join())
    assert after.port != before.port
    assert after.username == before.username


async def test_deleting_the_state_folder_ends_it_and_join_starts_afresh(broker, state):
    await store_one_more(broker.join())
    server = running(state).pid
    wait_until(lambda: shutil.rmtree(state, ignore_errors=True) or not state.exists())
    url = broker.join()
    wait_until(lambda: is_gone(server))
    assert await store_one_more(url) == 1


@pytest.mark.parametrize("damage", ["", "[]", '{"name": "a", "port": 1, "token": "b"}'])
def test_a_damaged_address_is_replaced(broker, state, damage):
    (state / "broker").mkdir(parents=True)
    (state / "broker/address.json").write_text(damage)
    assert broker.join() == running(state).url


def test_a_server_that_cannot_start_is_quoted_and_can_be_tried_again(broker, state):
    (state / "broker").mkdir(parents=True)
    (state / "broker/store").write_text("not a folder")
    with pytest.raises(BrokerError, match=r"did not start: .*JetStream.*nats\.log$"):
        broker.join()
    (state / "broker/store").unlink()
    assert broker.join()


def test_a_state_folder_that_cannot_be_made_is_named(broker, state):
    state.write_text("not a folder")
    with pytest.raises(BrokerError, match=r"cannot use .*folder.*FIAMME_URL"):
        broker.join()

"""The release knows no tenants or delays, so it must never get a message that has one."""

import os
import signal
import sqlite3
import subprocess
from contextlib import closing

import pytest

from fiamme import SyncBus
from tests.support import wait_until

from .versions import PROGRAMS, TODAY

RUN = ("-m", "fiamme", "run", PROGRAMS / "tenants.py")
EXPECTED = ["child acme", "first acme", "later None", "staged acme"]


@pytest.fixture
def bus(nats, namespace, ledger, tmp_path):
    settings = f'url = "{nats.url}"\nnamespace = "{namespace}"\nledger = "{ledger}"\n'
    (tmp_path / "fiamme.toml").write_text(settings + '[worker]\nlease = "2s"\n')
    with SyncBus() as bus:
        yield bus


def handled(folder):
    lines = (folder / "handled").read_text().splitlines()
    return sorted(line for line in lines if not line.startswith("plain"))


def publish_all(bus, ledger):
    bus.publish("jobs", "first", tenant="acme")
    bus.publish("jobs", "later", delay=0.1)
    if ledger.startswith("postgresql:"):
        import psycopg
    with closing(psycopg.connect(ledger) if "://" in ledger else sqlite3.connect(ledger)) as ours:
        bus.stage(ours, "jobs", "staged", tenant="acme")
        bus.stage(ours, "jobs", "plain, staged")
        ours.commit()


def wait_for_plain_work(bus, folder):
    """The release has then passed all that `publish_all` sent."""
    wait_until(lambda: "plain, staged" in (folder / "handled").read_text())
    bus.request("jobs", "plain")


def test_the_release_leaves_them_for_todays_worker(release, bus, ledger, tmp_path):
    with release.started(*RUN, cwd=tmp_path):
        bus.request("jobs", "plain")
        publish_all(bus, ledger)
        wait_for_plain_work(bus, tmp_path)
    assert handled(tmp_path) == []
    TODAY.python(*RUN, "--until-idle", cwd=tmp_path)
    assert handled(tmp_path) == EXPECTED


def test_they_wait_until_the_release_has_left_a_shared_ledger(release, bus, ledger, tmp_path):
    with release.started(*RUN, cwd=tmp_path, stderr=subprocess.PIPE) as old:
        bus.request("jobs", "plain")
        publish_all(bus, ledger)
        with TODAY.started(*RUN, cwd=tmp_path, stderr=subprocess.PIPE) as new:
            assert any("wait in the broker" in line for line in new.stderr)
            wait_for_plain_work(bus, tmp_path)
            assert handled(tmp_path) == []
            old.terminate()
            wait_until(lambda: handled(tmp_path) == EXPECTED)


@pytest.mark.parametrize("ledger", ["ledger.db"])
def test_a_release_worker_that_was_given_up_cannot_rejoin(release, bus, ledger, tmp_path):
    with release.started(*RUN, cwd=tmp_path, stderr=subprocess.PIPE) as old:
        bus.request("jobs", "plain")
        # Stopped in a transaction, it would keep the write lock. So stop it while we hold that.
        with closing(sqlite3.connect(ledger)) as ours:
            ours.execute("BEGIN IMMEDIATE")
            old.send_signal(signal.SIGSTOP)
            os.waitpid(old.pid, os.WUNTRACED)
        with TODAY.started(*RUN, cwd=tmp_path):
            bus.request("jobs", "late", tenant="acme")
        old.send_signal(signal.SIGCONT)
        bus.publish("jobs", "plain again")  # it ignores a failed heartbeat, but not a failed claim
        assert "upgrade_fiamme_to_rejoin" in old.communicate(timeout=60)[1]


@pytest.mark.parametrize("ledger", ["ledger.db"])
def test_the_release_refuses_a_tenants_token(release, bus, tmp_path):
    with TODAY.started(*RUN, cwd=tmp_path):
        token = bus.request("jobs", "plain", tenant="acme")
    [result] = release.commands([["publish", "jobs", "--cause", token]], cwd=tmp_path)
    assert "not a token" in result["stderr"]


@pytest.mark.parametrize("ledger", ["ledger.db"])
def test_a_rule_change_by_the_release_strands_nothing(release, bus, tmp_path):
    bus.publish("jobs", "waiting", tenant="acme")
    settings = (tmp_path / "fiamme.toml").read_text()
    (tmp_path / "other.toml").write_text(settings + '[subjects.x]\ndedup_window = "1h"\n')
    release.fiamme("subjects", "--apply", "--config", "other.toml", cwd=tmp_path)
    TODAY.python(*RUN, "--until-idle", cwd=tmp_path)
    assert handled(tmp_path) == ["waiting acme"]

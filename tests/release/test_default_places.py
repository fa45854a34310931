"""With no settings, today's code finds what the release stored in the default places."""

import json
import sqlite3
from contextlib import closing

import pytest

from tests.support import wait_until

from .versions import PROGRAMS, TODAY


@pytest.mark.usefixtures("nats_binary")
def test_the_local_broker_and_its_ledger_open_whole(release, tmp_path):
    def publish(key):
        return ["publish", "notes.new", key, "--text", "--key", key, "--json"]

    def run(version, *lines):
        results = version.commands(lines, cwd=tmp_path)
        assert [result for result in results if result["status"]] == []
        wait_until(lambda: version.commands([["broker"]], cwd=tmp_path)[0]["status"] == 1)
        return [result["stdout"] for result in results]

    serve = ["run", f"{PROGRAMS / 'shop.py'}:helper", "--until-idle"]
    (tmp_path / ".fiamme").mkdir()
    run(release, publish("handled"), serve, publish("waiting"))
    copy, _ = run(TODAY, publish("waiting"), serve)
    assert json.loads(copy)["duplicate"]
    with closing(sqlite3.connect(".fiamme/ledger.db")) as ledger:
        notes = ledger.execute("SELECT what FROM commits WHERE what LIKE 'note%'").fetchall()
    assert sorted(notes) == [("note handled",), ("note waiting",)]


def test_a_users_once_keys_stay_done(release, tmp_path):
    job = ("once", "--key", "nightly", "--", "echo", "ran")
    home = {"HOME": str(tmp_path / "home")}
    assert release.fiamme(*job, cwd=tmp_path, env=home) == "ran\n"
    assert TODAY.fiamme(*job, cwd=tmp_path, env=home) == ""

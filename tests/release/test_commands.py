"""The same command lines, on the same stored work, give the release's exit codes and JSON."""

import json
import re
import shutil
import signal
import subprocess
from contextlib import contextmanager

import httpx
import pytest
from nats import connect

from tests.support import NatsServer

from .comparing import changes
from .project import Project
from .versions import PROGRAMS, TODAY

pytestmark = pytest.mark.once_only

MAY_DIFFER = ("time", "oldest_age", "problems", "text", "cure", "reason", "stopped_at")
CHAT = {"id": "chat", "messages": [{"from": name, "text": "Thank you!"} for name in "ab" * 8]}
LOG_FIELDS = {"time", "level", "logger", "message", "agent", "session", "trace_id"}

# Each line has the status that the release exits with. `{name}` is one of the shop's sessions.
LINES = {
    "status --json": 0,
    "status --check": 1,
    "doctor --json": 0,
    "subjects --json": 0,
    "subjects orders.new --json": 0,
    "broker --json": 0,
    "incidents {invalid} --json": 0,
    "outputs --agent shop --name welcome --date today --json": 0,
    "trace 000000000000": 1,
    "scan chats.jsonl --json": 0,
    "resume {rejected} --json": 0,
    "resume {dropped}": 1,
    "cancel {loop} --json": 0,
    "publish notes.new sweep --text --json": 0,
    "publish notes.new 1 --key N-1 --json": 0,
    "publish notes.new --file chats.jsonl --key-field id --json": 0,
    "publish notes.new not-json": 1,
    "publish notes.new 2 --wait --timeout 10ms": 1,
    "publish": 2,
    "status --nonsense": 2,
    "nonsense": 2,
    "once --key launch -- false": 0,
    "once --key print -- true": 75,
    "once --key other -- sh exit-3.sh": 3,
    "once --key absent -- ./absent": 127,
    "once --key unusable -- ./chats.jsonl": 126,
}
JSON_LINES = [line for line in LINES if "--json" in line]
# Statuses only: the dashboard's JSON is its page's own.
ROUTES = {
    "GET /": 200,
    "GET /api/pulse": 200,
    "GET /api/overview": 200,
    "GET /api/incidents?page=0": 200,
    "GET /api/incidents/{incident}": 200,
    "GET /api/sessions?q=orders": 200,
    "GET /api/sessions/{order}": 200,
    "GET /api/rules": 200,
    "POST /api/resume/{rejected}": 200,
    "POST /api/cancel/{loop}": 200,
    "GET /api/cancel/{loop}": 405,
    "GET /api/nonsense": 404,
}


@pytest.fixture(scope="module")
def stored(release, nats_binary, tmp_path_factory):
    """Enters with the project as the release left it, whatever was done to it before."""
    live, saved = tmp_path_factory.mktemp("live"), tmp_path_factory.mktemp("saved") / "copy"
    with NatsServer(live / "broker", binary=nats_binary) as broker:
        project = Project(live / "project", broker)
        project.leave_work(release)
    (project.folder / "chats.jsonl").write_text(json.dumps(CHAT))
    (project.folder / "exit-3.sh").write_text("exit 3")
    shutil.copytree(live, saved)

    @contextmanager
    def restored():
        shutil.rmtree(live)
        shutil.copytree(saved, live)
        with broker:
            yield project

    return restored


def run_lines(version, stored, lines):
    with stored() as project:
        filled = [line.format(**project.sessions).split() for line in lines]
        results = dict(zip(lines, version.commands(filled, cwd=project.folder), strict=True))
    printed = {line: json.loads(results[line]["stdout"]) for line in JSON_LINES}
    # A later version may add checks, in any order.
    doctor = printed["doctor --json"]
    doctor["findings"] = {finding["check"]: finding for finding in doctor["findings"]}
    return {line: result["status"] for line, result in results.items()}, printed


def test_exit_codes_and_json_are_the_releases(release, stored):
    _, release_json = run_lines(release, stored, JSON_LINES)
    statuses, printed = run_lines(TODAY, stored, LINES)
    assert statuses == LINES
    # A correction: the release left the messages behind a `serial` key out of the backlog.
    corrected = ["$.status --json.backlog[6].in_ledger was 0, and is 3"]
    assert changes(release_json, printed, may_differ=MAY_DIFFER) == corrected


def test_run_logs_json_answers_and_stops_with_0(stored):
    run = ("-m", "fiamme", "run", PROGRAMS / "shop.py", "--log-format", "json")
    order = ("publish", "orders.new", "{}", "--key", "A-1", "--wait", "--json")
    with (
        stored() as project,
        TODAY.started(*run, cwd=project.folder, stderr=subprocess.PIPE) as worker,
    ):
        records = map(json.loads, worker.stderr)
        ready = next(record for record in records if record["message"].startswith("ready:"))
        printed = json.loads(TODAY.fiamme(*order, cwd=project.folder))
        worker.terminate()
        worker.communicate()
    assert ready.keys() >= LOG_FIELDS
    assert worker.returncode == 0
    session, result = project.sessions["order"], {"order": 1, "welcome": "welcome Zoë"}
    expected = {"id": session, "session": session, "duplicate": False, "result": result}
    assert changes(expected, printed) == []


def heed_ctrl_c():
    """A shell makes its background jobs ignore it, and their children inherit that."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)


@pytest.mark.parametrize(("number", "status"), [(signal.SIGINT, 130), (signal.SIGTERM, 143)])
async def test_a_signal_during_a_load_has_its_status(nats, namespace, tmp_path, number, status):
    (tmp_path / "elsewhere.toml").write_text(f'namespace = "{namespace}"')
    env = {"FIAMME_URL": nats.url, "FIAMME_CONFIG": "elsewhere.toml"}
    load = ("-m", "fiamme", "publish", "tasks", "--file", "-")
    async with await connect(nats.url) as client:
        heard = await client.subscribe(f"{namespace}.default.tasks")
        await client.flush()
        with TODAY.started(
            *load, cwd=tmp_path, env=env, stdin=subprocess.PIPE, preexec_fn=heed_ctrl_c
        ) as loader:
            print(*range(1500), sep="\n", file=loader.stdin, flush=True)
            await heard.next_msg(timeout=30)
            loader.send_signal(number)
            assert loader.wait() == status


def test_the_dashboard_keeps_its_routes(stored):
    ui = ("-m", "fiamme", "ui", "--no-open")
    with (
        stored() as project,
        TODAY.started(*ui, cwd=project.folder, stdout=subprocess.PIPE) as server,
    ):
        address = httpx.URL(re.search(r"http://\S+", server.stdout.readline())[0])
        listed = TODAY.fiamme("incidents", "--json", cwd=project.folder)
        ids = {**project.sessions, "incident": json.loads(listed)[0]["id"]}
        token = {"Authorization": f"Bearer {address.params['token']}"}
        with httpx.Client(base_url=address.copy_with(query=None), trust_env=False) as client:
            statuses = {
                route: client.request(*route.format(**ids).split(), headers=token).status_code
                for route in ROUTES
            }
            assert client.get(address).status_code == 200
            assert client.get("/api/overview").status_code == 401
    assert statuses == ROUTES


@pytest.mark.parametrize(
    ("new", "found"),
    [
        ({"id": 1.0, "time": 9, "tags": [{"a": "x", "b": 1}], "more": 1}, []),
        ({"time": 5, "tags": [{"a": "x"}]}, ["$.id is gone"]),
        ({"id": True, "time": 5, "tags": [{"a": "x"}]}, ["$.id was 1, and is True"]),
        ({"id": 1, "time": "5", "tags": [{"a": "x"}]}, ["$.time was 5, and is '5'"]),
        ({"id": 1, "time": 5, "tags": [{"a": "y"}]}, ["$.tags[0].a was 'x', and is 'y'"]),
        ({"id": 1, "time": 5, "tags": []}, ["$.tags was [{'a': 'x'}], and is []"]),
    ],
)
def test_json_may_gain_fields_and_nothing_else(new, found):
    assert changes({"id": 1, "time": 5, "tags": [{"a": "x"}]}, new, may_differ=["time"]) == found

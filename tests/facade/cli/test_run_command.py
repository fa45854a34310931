"""`fiamme run`: finding agents, logging, and stopping."""

import json
import signal
import sys
from pathlib import Path
from textwrap import dedent

import pytest

from fiamme import FiammeError
from fiamme.cli.input.loading import load_agents

from .conftest import NEWSROOM, report_on

pytestmark = pytest.mark.once_only

AGENT = "from fiamme import Agent\n{0} = Agent('{0}')\n"
WORKER = """
import asyncio, pathlib
from fiamme import Agent

worker = Agent("worker")

@worker.on("jobs")
async def work(job: dict, ctx):
    print("started")
    while not pathlib.Path("go").exists():
        try:
            await asyncio.sleep(0.01)
        except asyncio.CancelledError:
            if not job.get("stubborn"):
                raise
"""


@pytest.fixture
def write(monkeypatch, tmp_path):
    """Writes files to import, and forgets their modules afterwards."""

    def write(name, text=""):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(dedent(text))

    monkeypatch.setattr(sys, "path", list(sys.path))
    yield write
    for name, module in list(sys.modules.items()):
        if str(vars(module).get("__file__")).startswith(str(tmp_path)):
            del sys.modules[name]


def names(*targets):
    return [agent.name for agent in load_agents(targets)]


def test_agents_are_found_once_in_files_modules_and_siblings(write):
    write("crew/helper.py", AGENT.format("aide"))
    write(
        "crew/boss.py", "from helper import aide\n" + AGENT.format("chief") + "both = [aide, chief]"
    )
    write("pack/__init__.py")
    write("pack/first.py", AGENT.format("first"))
    write("pack/second.py", "from .first import first\n" + AGENT.format("second"))
    write("json.py", AGENT.format("namesake"))

    assert names("crew/boss.py", "crew/helper.py") == ["aide", "chief"]
    assert names("crew/boss.py:chief") == ["chief"]
    assert names("crew/boss.py:both") == ["aide", "chief"]
    assert names("pack/second.py", "pack.first") == ["first", "second"]
    assert names("json.py") == ["namesake"]
    assert sys.modules["json"] is json


@pytest.mark.parametrize(
    ("text", "target", "words"),
    [
        ("x = 1", "app.py", "app.py has no agent"),
        ("\ndef f(:", "app.py", "app.py, line 2: SyntaxError"),
        ("import json\n\njson.loads('')", "app", "app.py, line 3: JSONDecodeError"),
        ("import absent_thing", "app", "app.py, line 1: ModuleNotFoundError"),
        ("import sys\nsys.exit(3)", "app.py", "app.py, line 2: SystemExit"),
        ("import fiamme\nfiamme.Agent('')", "app.py", "app.py, line 2: '' cannot name an agent"),
        (AGENT.format("a"), "app.py:b", "has no agent 'b'; its agents are: a"),
        ("", "ap.py", "did you mean app.py?"),
        ("", "absent.module", "there is no file or module"),
    ],
)
def test_what_cannot_be_loaded_is_explained(write, text, target, words):
    write("app.py", text)
    with pytest.raises(FiammeError) as refusal:
        names(target)
    assert words in str(refusal.value)


async def test_json_logs_carry_the_session_in_the_users_records_too(cli, bus):
    first, second = await bus.publish_many("articles.draft", [{"title": "A"}, {"title": "B"}])
    run = cli("run", f"{NEWSROOM}:writer", "--max-messages", "1", "--log-format", "json")
    records = [json.loads(line) for line in run.stderr.splitlines()]
    assert all({"time", "level", "message", "session", "trace_id"} <= set(r) for r in records)
    assert any(record["message"] == "ready: writer on articles.draft" for record in records)
    [own] = [record for record in records if record["logger"] == "newsroom"]
    assert (own["agent"], own["admin"]) == ("writer", "night")
    assert own["session"] == own["trace_id"] in (first.session, second.session)


def test_a_lifespan_that_fails_is_named_with_its_line(cli, project):
    lifespan = "async def life():\n    yield {}['key']\n"
    Path("app.py").write_text(lifespan + WORKER.replace('"worker"', '"worker", lifespan=life'))
    failed = cli("run", "app.py", status=1)
    assert failed.stderr.splitlines()[-1] == "error: app.py, line 2: KeyError: 'key'"


async def busy_worker(cli, bus, job, *options):
    Path("app.py").write_text(WORKER)
    receipt = await bus.publish("jobs", job)
    return cli.start("run", "app.py", *options).until("started"), receipt.session


async def test_sigterm_lets_the_handler_finish(cli, bus):
    run, session = await busy_worker(cli, bus, {})
    run.process.terminate()
    run.until("stopping (SIGTERM)")
    Path("go").touch()
    assert run.process.wait(30) == 0
    assert (await report_on(bus, session)).state == "done"


async def test_a_second_signal_cancels_the_handler_and_costs_no_attempt(cli, bus):
    run, session = await busy_worker(cli, bus, {}, "--grace", "1h")
    run.process.send_signal(signal.SIGINT)
    run.until("stopping (SIGINT)").process.send_signal(signal.SIGINT)
    assert run.process.wait(30) == 0
    assert "Traceback" not in run.output
    [message] = (await report_on(bus, session)).messages
    assert (message.state, message.attempts) == ("waiting", 0)


async def test_it_exits_although_a_handler_ignores_cancellation(cli, bus):
    run, session = await busy_worker(
        cli, bus, {"stubborn": True}, "--max-runtime", "0.5", "--grace", "0"
    )
    assert run.process.wait(30) == 0
    assert (await report_on(bus, session)).state == "waiting"


async def test_check_fails_from_a_crash_until_the_replica_is_replaced(cli, bus):
    run, _ = await busy_worker(cli, bus, {})
    [agent] = cli.json("status", "--check")["agents"]
    assert (agent["state"], agent["running"]) == ("live", 1)

    run.process.kill()
    run.process.wait()
    assert (
        f"worker is silent: process {run.process.pid}" in cli("status", "--check", status=1).stdout
    )

    Path("go").touch()
    cli("run", "app.py", "--until-idle")
    [agent] = cli.json("status", "--check")["agents"]
    assert [replica["state"] for replica in agent["replicas"]] == ["replaced", "stopped"]


POOL = """
import multiprocessing, time
from fiamme import Agent

worker = Agent("worker")

def square(n):
    return n * n

def compute(method) -> int:
    with multiprocessing.get_context(method).Pool(2) as pool:
        pool.apply_async(time.sleep, (600,))  # leaving the block must end this child
        return pool.apply(square, (7,))

@worker.on("jobs")
async def work(method: str, ctx):
    print(method, await ctx.step("compute", compute, method))
"""


def test_multiprocessing_works_in_a_step(cli, project, write):
    write("app.py", POOL)
    methods = ["fork", "forkserver", "spawn"]
    for method in methods:
        cli("publish", "jobs", f'"{method}"')
    lines = cli("run", "app.py", "--until-idle").stdout.splitlines()
    assert sorted(lines) == [f"{method} 49" for method in methods]


def test_an_edit_is_a_new_version_and_its_divergence_shows_both_paths(cli, project, write):
    source = """
        from fiamme import Agent, Reject
        worker = Agent("worker")

        @worker.on("jobs")
        async def work(_, ctx):
            await ctx.effect("refund", print, "refunded")
            await ctx.step("thank", print, "thanked")
            raise Reject("not yet")
    """
    write("app.py", source)
    cli("publish", "jobs", "1")
    cli("run", "app.py", "--until-idle")
    cli("resume", cli.json("incidents")[0]["id"], "--forget", "thank")
    assert cli("run", "app.py", "--until-idle").stdout == "thanked\n"

    write("app.py", source.replace('"refund"', '"pay back"'))
    cli("resume", cli.json("incidents")[0]["id"])
    assert cli("run", "app.py", "--until-idle").stdout == ""
    shown = " ".join(cli("incidents", cli.json("incidents")[0]["id"]).stdout.split())
    assert "Earlier attempts: effect 'refund' step 'thank' This attempt: effect 'pay back'" in shown


EXITING = """
import asyncio, contextlib, sys
from fiamme import Agent

async def leave():
    sys.exit(3)

async def in_a_group():
    async with asyncio.TaskGroup() as group:
        group.create_task(leave())

async def two_tasks_deep():
    await asyncio.gather(asyncio.wait_for(leave(), 30))

worker = Agent("worker")

@worker.on("jobs", attempts=1)
async def work(how: str, ctx):
    await (ctx.step("s", globals()[how]) if how in globals() else asyncio.create_task(leave()))
"""


async def test_system_exit_in_a_handlers_task_fails_only_its_message(cli, bus):
    Path("app.py").write_text(EXITING)
    await bus.publish_many("jobs", ["in_a_group", "two_tasks_deep", "outside a step"])
    cli("run", "app.py", "--until-idle")
    incidents = await bus.incidents()
    assert sum(incident.held for incident in incidents) == 3
    assert all("SystemExit" in incident.reason for incident in incidents)


def test_system_exit_in_a_lifespans_task_ends_the_worker(cli, project):
    lifespan = """
        @contextlib.asynccontextmanager
        async def lifespan():
            yield asyncio.create_task(leave())

        worker = Agent("worker", lifespan=lifespan)
    """
    Path("app.py").write_text(EXITING.replace('worker = Agent("worker")', dedent(lifespan)))
    cli("run", "app.py", "--until-idle", status=3)

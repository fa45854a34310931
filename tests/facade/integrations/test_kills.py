"""`kill -9` at each boundary of a run with parallel tools."""

import asyncio
import itertools
import json
import signal
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

from fiamme import TaskFailed

from . import doomed
from .drivers import ADAPTERS, FRAMEWORKS
from .model_server import Reply

pytestmark = [pytest.mark.once_only, pytest.mark.exhaustive]

TOOLS = ("refund", "notify", "look_up")


@pytest.fixture(scope="module")
def start_worker():
    command, root = [sys.executable, "-m", doomed.__name__], Path(__file__).parents[3]
    pipe = subprocess.PIPE
    with subprocess.Popen(command, cwd=root, stdin=pipe, stdout=pipe, text=True) as program:

        async def start(*job):
            print(json.dumps(job), file=program.stdin, flush=True)
            return int(await asyncio.to_thread(program.stdout.readline))

        yield start


def script(asked):
    calls = [(tool, {"order": asked.prompt}) for tool in TOOLS]
    return Reply("Done.") if asked.results else Reply(calls=calls)


@pytest.mark.timeout(300)
@pytest.mark.parametrize("adapter", ADAPTERS)
async def test_no_finished_call_is_paid_for_again_and_no_tool_runs_twice(
    adapter, start_worker, model, open_bus, nats, namespace, tmp_path
):
    model.script, world = script, tmp_path / "world.txt"
    config = {"namespace": namespace, "worker": {"settle": "10ms"}}
    survivor, seen = doomed.desk(adapter, model.url), Counter()
    async with open_bus() as bus:
        for boundary in itertools.count(1):
            order = f"A{boundary}"
            world.write_text("")
            model.asked.clear()
            code = await start_worker(str(tmp_path), adapter, model.url, nats.url, config, boundary)
            if code == 0:
                break
            assert code == -signal.SIGKILL
            before, asked_before = world.read_text().splitlines(), len(model.asked)

            async with bus.running(survivor):
                try:
                    await bus.request("tickets", order, key=boundary, timeout="100s")
                except TaskFailed:
                    [incident] = await bus.incidents()
                    assert incident.kind == "in_doubt" and "effect 'refund " in incident.reason
                    seen["doubt"] += 1
                    await bus.resume(incident.id, happened=f"refund {order}" in before)
                assert await bus.request("tickets", order, key=boundary, timeout="100s") == "Done."

            [kill] = [line for line in before if line.startswith("killed")]
            assert len(model.asked) == 2 + kill.startswith("killed at step ran model"), kill
            if adapter in FRAMEWORKS:
                runs = Counter(line.split()[0] for line in world.read_text().splitlines())
                assert runs["refund"] == 1, kill
                assert runs["notify"] and runs["look_up"], kill
                if asked_before == 2:  # every tool had finished
                    assert runs["notify"] == runs["look_up"] == 1, kill
                seen["notified again"] += runs["notify"] > 1
    # Two for each step, three for each effect, and one before the commit.
    assert boundary - 1 == (13 if adapter in FRAMEWORKS else 5)
    assert adapter not in FRAMEWORKS or (seen["doubt"] and seen["notified again"])

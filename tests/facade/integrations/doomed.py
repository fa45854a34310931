"""Workers that kill themselves. Each is a fork of this program, since the imports take seconds.

A line of input describes one worker, and a line of output gives its exit code.
"""

import asyncio
import gc
import json
import os
import signal
import sys

from fiamme import Bus
from fiamme.agents.attempt.operations import inside
from fiamme.agents.worker.worker import Options
from fiamme.client import core_of

from .desk import Desk
from .drivers import ADAPTERS, build
from .model_server import ModelServer

BOUNDARIES = {"step ran", "step", "before effect", "after effect", "effect", "handler"}


def note(what):
    with open("world.txt", "a", encoding="utf-8") as world:
        print(what, file=world)
    return what


async def refund(order: str) -> str:
    return note(f"refund {order}")


async def notify(order: str) -> str:
    return note(f"notify {order}")


async def look_up(order: str) -> str:
    return note(f"look_up {order}")


def desk(adapter, url):
    is_plain = adapter.startswith("http")
    options = {} if is_plain else {"read_only": ["look_up"], "idempotent": ["notify"]}
    return Desk(build(adapter, url, tools=[refund, notify, look_up], options=options)).agent


async def work(adapter, url, broker, config, boundary):
    reached = []

    def maybe_die(failpoint):
        if failpoint in BOUNDARIES:
            reached.append(failpoint)
            if len(reached) == boundary:
                note(f"killed at {failpoint} {inside.get() and inside.get().name}")
                os.kill(os.getpid(), signal.SIGKILL)

    async with Bus(broker, ledger="ledger.db", config=config) as bus:
        options = Options(on_failpoint=maybe_die)
        async with core_of(bus).worker([desk(adapter, url)], options):
            await bus.request("tickets", f"A{boundary}", key=boundary, timeout="100s")


def main():
    with ModelServer() as model:  # the libraries load much on first use
        for adapter in ADAPTERS:
            asyncio.run(build(adapter, model.url)("Hello"))
    gc.freeze()  # or each fork copies the whole heap
    for line in sys.stdin:
        folder, *job = json.loads(line)
        if not (pid := os.fork()):
            os.chdir(folder)
            asyncio.run(work(*job))
            os._exit(0)
        print(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]), flush=True)
    os._exit(0)  # unloading the libraries is slow too


if __name__ == "__main__":
    main()

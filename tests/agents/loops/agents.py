"""Agents that loop, and agents that only seem to. Run as a script, this serves half of them."""

import asyncio
import os
import random
import signal
import sys
import uuid
from datetime import UTC, datetime
from pathlib import Path

from fiamme import Agent, Bus

THANKS = [
    "Thank you so much for your help!",
    "You're very welcome, glad I could help.",
    "I really appreciate it, thanks again!",
    "My pleasure! Let me know if you need anything else.",
    "Will do. Thanks, and have a great day!",
    "You too! It was a pleasure to help.",
    "Thanks again, you have been so helpful.",
    "Any time, happy to help. Have a good one!",
    "Much appreciated, thank you.",
    "No problem at all, you're welcome!",
]

agents: list[Agent] = []


def on(subject, name=None, **options):
    agents.append(Agent(name or subject))
    return agents[-1].on(subject, **options)


def words(seed, count=12):
    chance = random.Random(seed)
    return " ".join(
        "".join(chance.choices("abcdefghijklmnopqrstuvwxyz", k=6)) for _ in range(count)
    )


def ring(name, size, say, hops=None):
    for place in range(size):

        @on(f"{name}.{place}")
        async def pass_on(payload, ctx, place=place):
            if ctx.hop != hops:
                ctx.publish(f"{name}.{(place + 1) % size}", say(payload, ctx))


def stamped(payload, ctx):
    return {"text": "Working on it.", "at": datetime.now(UTC).isoformat(), "id": str(uuid.uuid4())}


def retry(payload, ctx):
    if ctx.hop % 2:
        return {"ok": False, "error": "no space left on device"}
    return {"thought": f"{words(ctx.id)}.", "command": "tar czf /backup/site.tgz /srv/site"}


def shell(payload, ctx):
    return "" if ctx.hop % 2 else f"mkdir -p build/{words(ctx.id, 1)}"


def debug(payload, ctx):
    edit = f"edit app.py: replace 'return None' with 'return {words(ctx.id, 1)}'"
    result = f"FAILED test_app.py::test_load\n1 failed, 20 passed in 0.{ctx.hop}s"
    return [edit, "The file has been edited.", "pytest -q", result][ctx.hop % 4]


ring("self", 1, lambda payload, ctx: payload)
ring("line", 2, lambda payload, ctx: "Is there anything else?")
ring("errors", 2, lambda payload, ctx: {"error": ["unknown command", "bad request"][ctx.hop % 2]})
ring("quoting", 2, lambda payload, ctx: f"Error: could not understand: {payload}")
ring("stamped-self", 1, stamped)
ring("stamped", 2, stamped)
ring("thanks", 2, lambda payload, ctx: THANKS[ctx.hop % len(THANKS)])
ring("envelope", 2, lambda payload, ctx: {"message_id": 900 + ctx.hop, "text": THANKS[ctx.hop % 3]})
ring("retry", 2, retry)
ring("shell", 2, shell, hops=200)
ring("debug", 2, debug, hops=120)
ring("three", 3, lambda payload, ctx: payload)
ring("seven", 7, lambda payload, ctx: payload)
ring("novel", 2, lambda payload, ctx: words(ctx.id))


@on("double.0")
async def double(_, ctx):
    ctx.publish("double.0", words(ctx.id))
    ctx.publish("double.0", words(ctx.id + "b"))


for number in range(5):

    @on("forum.0", f"speaker-{number}")
    async def speak(_, ctx):
        ctx.publish("forum.0", words(ctx.id + ctx.agent))


for number in range(5):

    @on(f"mesh.{number}")
    async def tell_the_others(_, ctx):
        for other in {f"mesh.{n}" for n in range(5)} - {ctx.subject}:
            ctx.publish(other, words(ctx.id + other))


@on("tree.>", "tree")
async def branch_out(_, ctx):
    for side in ("left", "right"):
        ctx.publish(f"tree.{side}", words(ctx.id + side))


def stumble(ctx):
    """Fail some first attempts, and kill the process at each one that was marked for it."""
    mark = Path(f"crash-at-{ctx.subject}-{ctx.hop}")
    if mark.exists():
        mark.unlink()
        os.kill(os.getpid(), signal.SIGKILL)
    if ctx.attempt == 1 and int(ctx.id[-2:], 16) < 16:
        raise ConnectionError


@on("paging.0")
async def page(request: dict, ctx):
    stumble(ctx)
    if request["page"] < 150:
        ctx.publish("paging.0", {**request, "page": request["page"] + 1})


@on("shops.0")
async def visit_shops(_, ctx):
    for shop in range(5):
        ctx.publish("shops.1", {"shop": shop, "page": 1})


@on("shops.1")
async def page_a_shop(request: dict, ctx):
    stumble(ctx)
    for item in range(request["page"] % 2 + 1):
        ctx.publish("shops.found", item)
    if request["page"] < 150:
        ctx.publish("shops.1", {**request, "page": request["page"] + 1})


@on("jobs.0")
async def start_jobs(_, ctx):
    for job in range(150):
        ctx.publish("jobs.1", job)


@on("jobs.1")
async def poll_a_job(job: int, ctx):
    if ctx.hop < 7:
        ctx.publish("jobs.1", job, delay="1s")


@on("review.0")
async def write(_, ctx):
    stumble(ctx)
    sentences = [words(n + 100 * (n <= ctx.hop // 2)) for n in range(30)]
    ctx.publish("review.1", {"draft": ". ".join(sentences)})


@on("review.1")
async def review(_, ctx):
    stumble(ctx)
    if ctx.hop < 59:
        ctx.publish("review.0", {"verdict": "Better, but it needs more work."})


@on("fan.0")
async def fan_out(_, ctx):
    for n in range(5000):
        ctx.publish("fan.1", n)


@on("fan.1")
async def fan_worker(_, ctx):
    stumble(ctx)


@on("return.0")
async def collect(_, ctx):
    for n in range(0 if ctx.hop else 1000):
        ctx.publish("return.1", n)
    ctx.publish("return.saved")


@on("return.1")
async def compute(_, ctx):
    stumble(ctx)
    ctx.publish("return.0", "done")


@on("events.0")
async def advance(n: int, ctx):
    stumble(ctx)
    ctx.publish("events.1", "still working")
    if n < 99:
        ctx.publish("events.0", n + 1)


@on("events.1")
async def show(_, ctx): ...


@on("poll.0")
async def poll(question, ctx):
    stumble(ctx)
    ctx.publish("poll.0", question, delay="1s")


for place in range(2):

    @on(f"twice.{place}")
    async def go_round(payload, ctx, place=place):
        stumble(ctx)
        if ctx.hop < 4:
            ctx.publish(f"twice.{1 - place}", payload)


def settings(namespace):
    return {
        "namespace": namespace,
        "worker": {"first_retry": "10ms"},
        "subjects": {"poll.0": {"max_hops": 9}},
    }


async def serve(url, ledger, namespace, half):
    async with Bus(url, ledger=ledger, config=settings(namespace)) as bus:
        await bus.serve(*agents[int(half) :: 2])


if __name__ == "__main__":
    asyncio.run(serve(*sys.argv[1:]))

"""Listing an incident's messages, and deciding about one."""

import json

from fiamme import Agent, Bus, Context, Reject
from fiamme.bus.store import held
from fiamme.client import core_of
from tests.support import eventually


async def holding(bus, count):
    async def found():
        return next((each for each in await bus.incidents() if each.held == count), None)

    return await eventually(found)


async def test_each_message_is_listed_whole_and_decided_alone(project, ledger, cli, monkeypatch):
    shop, shipped, mended = Agent("shop"), [], set()

    @shop.on("orders", concurrency=1)
    async def ship(text: str, ctx: Context):
        if text[0] not in mended:
            raise Reject(f"no {text[0]} in stock")
        shipped.append(text[0])

    async def run(*words, **options):
        done = await cli.aside(*words, "--ledger", ledger, **options)
        return done.stdout + done.stderr

    async with Bus(ledger=ledger) as bus, bus.running(shop):
        a, b = [await bus.publish("orders", c * 3000 + "!", key=f"order-{c}") for c in "ab"]
        id = (await holding(bus, 2)).id
        listed = json.loads(
            (await cli.aside("incidents", id, "--messages", "--json", "--ledger", ledger)).stdout
        )
        assert [(m["key"], m["reason"], m["payload"]) for m in listed] == [
            (f"order-{c}", f"Reject: no {c} in stock", c * 3000 + "!") for c in "ab"
        ]
        assert "b" * 3000 + "!" in await run("incidents", id, "--messages")

        monkeypatch.setattr(held, "PAGE_BYTES", 4000)
        read = (await core_of(bus).admin()).ledger.read
        [(after, first)] = await read(lambda tx: held.page_after(tx, id, -1))
        [(_, second)] = await read(lambda tx: held.page_after(tx, id, after))
        assert (first.id, second.id) == (a.id, b.id)

        mended.update("ab")
        assert "Resumed message" in await run("resume", id, "--message", b.id[:12])
        await eventually(lambda: shipped == ["b"])
        assert "nothing to do" in await run("cancel", id, "--message", b.id)
        assert "Cancelled message" in await run("cancel", id, "--message", a.id)
        assert (await bus.incidents(), shipped) == ([], ["b"])
        assert (await bus.session(a.session)).state == "cancelled"


async def test_a_batch_resumes_as_one_and_a_held_session_only_whole(project, cli):
    chat, batches, mended = Agent("chat"), [], []

    @chat.on("said", serial=lambda text: "room", debounce="500ms")
    async def reply(text: str, ctx: Context):
        if not mended:
            raise Reject("not now")
        batches.append([*ctx.earlier, text])

    @chat.on("echo")
    async def echo(text: str, ctx: Context):
        ctx.publish("echo", text)

    async with Bus() as bus:
        async with bus.running(chat):
            await bus.pause("chat")
            first, _ = [await bus.publish("said", text) for text in "ab"]
            await bus.unpause("chat")
            incident = await holding(bus, 2)
            mended.append(True)
            done = await cli.aside("resume", incident.id, "--message", first.id)
            assert "1 more of its batch" in done.stdout
            await eventually(lambda: batches == [["a", "b"]])
            await bus.publish("echo", "again and again")
            loop = await holding(bus, 1)
        done = await cli.aside("resume", loop.id, "--message", loop.messages[0].id, status=1)
        assert "its whole session is held" in done.stderr

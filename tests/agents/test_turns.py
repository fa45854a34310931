"""`ctx.turn` and `fiamme.current`."""

import asyncio

import pytest

import fiamme
from fiamme import Agent, TaskFailed


def talker(turns, **options):
    """Its handler takes `turns(ctx)`. `warnings` has `ctx.stalled` after each, by attempt."""
    agent, warnings = Agent("talker"), []

    @agent.on("talk", **options)
    async def talk(_, ctx):
        warnings.append([])
        for speaker, content, loop in turns(ctx):
            await ctx.turn(speaker, content, loop=loop)
            warnings[-1].append(ctx.stalled)
        return "done"

    return agent, warnings


def circles(laps, loop=""):
    return [("model", {"search": "teapot"}, loop), ("tools", "Nothing here.", loop)] * laps


async def test_a_loop_is_warned_then_held_and_a_resume_gives_a_fresh_allowance(fiamme_harness):
    agent, warnings = talker(lambda _: circles(50))
    async with fiamme_harness(agent) as harness:
        await harness.publish("talk")
        await harness.settle()
        [incident] = await harness.incidents()
        assert incident.kind == "loop" and "inside talker" in incident.reason
        assert incident.evidence["setting"].endswith("patience = 0")
        await harness.bus.resume(incident.id)
        await harness.settle()
        assert len(await harness.incidents()) == 1
    first, second = warnings
    assert (first[0], first[-1]) == (False, True) and 6 <= len(first) <= 12
    assert not any(second[: len(first) + 2]) and abs(len(second) - 2 * len(first)) <= 2


async def test_a_replayed_turn_is_no_repeat(fiamme_harness):
    def turns(ctx):
        yield from circles(2)
        if ctx.attempt < 5:
            raise OSError("the disk hiccuped")

    agent, warnings = talker(turns)
    async with fiamme_harness(agent) as harness:
        assert await harness.request("talk") == "done"
    assert warnings == [warnings[0]] * 5


async def test_loops_with_their_own_names_do_not_repeat_each_other(fiamme_harness):
    agent, warnings = talker(lambda _: [turn for n in range(20) for turn in circles(1, str(n))])
    async with fiamme_harness(agent) as harness:
        assert await harness.request("talk") == "done"
    assert not any(warnings[0])


@pytest.mark.parametrize(("loops", "observed"), [({"mode": "observe"}, 1), ({"patience": 0}, 0)])
async def test_the_settings_apply(loops, observed, fiamme_harness):
    agent, _ = talker(lambda _: circles(20))
    async with fiamme_harness(agent, config={"loops": loops}) as harness:
        assert await harness.request("talk") == "done"
        assert len(await harness.incidents(include_settled=True)) == observed


async def test_a_speaker_needs_a_name(fiamme_harness):
    agent, _ = talker(lambda _: [(None, "Hello", "")])
    async with fiamme_harness(agent) as harness:
        with pytest.raises(TaskFailed, match="takes names for the speaker"):
            await harness.request("talk")


async def test_current_is_the_context_while_its_handler_runs(fiamme_harness):
    agent, seen, ended, left_behind = Agent("talker"), [], asyncio.Event(), []

    async def later():
        await ended.wait()
        return fiamme.current()

    @agent.on("talk")
    async def talk(_, ctx):
        seen.append(fiamme.current() is ctx)
        seen.append(await ctx.step("thread", lambda: fiamme.current() is ctx))
        left_behind.append(asyncio.create_task(later()))

    async with fiamme_harness(agent) as harness:
        await harness.request("talk")
    ended.set()
    assert (seen, await left_behind[0], fiamme.current()) == ([True, True], None, None)

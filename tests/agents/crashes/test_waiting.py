"""Questions and their answers, with workers that are real processes."""

import asyncio
import signal
import time

import pytest

from fiamme import Agent, NoAnswer
from tests.chaos.site import RESULTS, record
from tests.support import eventually

pytestmark = pytest.mark.once_only


def approver(world, version="1", timeout=None):
    agent = Agent("approver", schema=RESULTS, version=version)

    @agent.on("refunds")
    async def refund(n: int, ctx):
        await ctx.effect("notify", world.add, "notified", n)
        try:
            answer = await ctx.wait("approval", n, ask={"order": n}, timeout=timeout)
        except NoAnswer:
            answer = "timeout"
        world.add(f"{n} saw {answer}", n)
        await ctx.step("think", list)
        record(ctx, "approver", n, answer)

    return agent


def deployed_approver(world):
    return approver(world, version="2")


def hasty_approver(world):
    return approver(world, timeout="3s")


def chooser(world):
    agent = Agent("chooser", schema=RESULTS)

    @agent.on("choices")
    async def choose(n: int, ctx):
        both = await asyncio.gather(ctx.wait("legal", n), ctx.wait("finance", n))
        tasks = [asyncio.create_task(ctx.wait(name, n)) for name in ("ann", "bob")]
        [first], rest = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        for task in rest:
            task.cancel()
        record(ctx, "chooser", n, " ".join([*both, first.result()]))

    return agent


def answers(site):
    return dict(site.query("SELECT n, text FROM results"))


async def parked(site, count=1):
    await eventually(lambda: site.count("fiamme.work WHERE state = 'parked'") == count)


async def test_a_wait_outlasts_kills_and_a_deploy_and_has_one_answer(site):
    assert not (await site.bus.signal("approval", 1, "early")).duplicate
    first = await site.start(approver).ready()
    await site.bus.publish_many("refunds", [1, 2])
    await eventually(lambda: answers(site) == {1: "early"})
    await parked(site)
    first.kill()
    votes = ["yes", "no"]
    receipts = await asyncio.gather(*(site.bus.signal("approval", 2, vote) for vote in votes))
    [winner] = [
        vote for vote, receipt in zip(votes, receipts, strict=True) if not receipt.duplicate
    ]
    assert await site.start(deployed_approver, die_at="step").ended() == -signal.SIGKILL
    site.start(deployed_approver)
    await site.settled()

    assert answers(site) == {1: "early", 2: winner} and site.count("results") == 2
    assert (site.world.count("notified"), site.world.count(f"2 saw {winner}")) == (2, 2)
    assert (await site.bus.signal("approval", 2, "after the end")).duplicate


@pytest.mark.parametrize("in_time", [True, False])
async def test_a_signal_in_time_wins_though_every_worker_was_down(sqlite_site, in_time):
    site = sqlite_site
    worker = await site.start(hasty_approver).ready()
    await site.bus.publish("refunds", 1)
    [wait] = await eventually(site.bus.waits)
    worker.kill()
    if in_time:
        await site.bus.signal("approval", 1, "yes")
    await eventually(lambda: time.time() > wait.due)
    await site.bus.signal("approval", 1, "late")
    site.start(hasty_approver)
    await site.settled()

    assert answers(site) == {1: "yes" if in_time else "timeout"}


async def test_two_replicas_agree_on_a_signal_at_the_timeout(site):
    doomed = site.start(hasty_approver, die_at="step")
    await site.start(hasty_approver).ready()
    await doomed.ready()
    await site.bus.publish_many("refunds", range(40))

    async def signal_at_timeout(wait):
        await asyncio.sleep(wait.due - time.time() + (int(wait.key) - 30) / 2000)
        await site.bus.signal("approval", wait.key, "yes")

    signalling = {}

    async def all_answered():
        for wait in await site.bus.waits():
            if wait.key not in signalling:
                signalling[wait.key] = asyncio.create_task(signal_at_timeout(wait))
        return site.count("results") == 40

    await eventually(all_answered)
    await asyncio.gather(*signalling.values())
    for n, answer in answers(site).items():
        assert not site.world.count(f"{n} saw {'timeout' if answer == 'yes' else 'yes'}")
    assert sorted(answers(site)) == list(range(40))


async def test_several_waits_get_their_own_answers_across_a_kill(site):
    worker = await site.start(chooser).ready()
    session = (await site.bus.publish("choices", 1)).session
    await parked(site)
    worker.kill()
    await site.bus.signal("legal", 2, "another question")
    for name in ("finance", "legal", "bob"):
        await site.bus.signal(name, 1, name)
    site.start(chooser)
    await site.settled()

    assert answers(site) == {1: "legal finance bob"} and await site.bus.waits() == []
    assert (await site.bus.session(session)).state == "done"

"""Large incidents are resumed and cancelled in batches, whoever lives to finish them."""

import pytest

from fiamme import Agent, Reject
from fiamme.bus.store import decisions, work
from fiamme.bus.store.decisions import Target
from fiamme.client import core_of

pytestmark = pytest.mark.once_only

COUNT, BATCH = 25, 4


@pytest.fixture
async def held(rig, monkeypatch):
    """A bus, a mended agent, what it has handled, and an incident within one session."""
    monkeypatch.setattr(work, "BATCH", BATCH)
    bus, agent, handled = await rig.bus(), Agent("a"), []
    broken = True

    @agent.on("start")
    async def start(_, ctx):
        for n in range(COUNT):
            ctx.publish("job", n)

    @agent.on("job", serial=lambda n: "key" if n > COUNT - 3 else None)
    async def job(n: int):
        if broken:
            raise Reject("not yet")
        handled.append(n)

    await bus.publish("start")
    await bus.serve(agent, until_idle=True)
    [incident] = await bus.incidents()
    assert incident.held == COUNT - 1  # the last waits behind its key
    broken = False
    return bus, agent, handled, incident


async def count_held(rig, bus):
    return (await rig.rows(bus, "SELECT count(*) FROM fiamme.work WHERE state = 'held'"))[0][0]


async def test_a_resume_moves_every_message_before_it_returns(rig, held):
    bus, agent, handled, incident = held
    await bus.resume(incident.id)
    assert await count_held(rig, bus) == 0

    await bus.serve(agent, until_idle=True)
    assert sorted(handled) == list(range(COUNT))


@pytest.mark.parametrize("whole_session", [False, True])
async def test_a_cancel_skips_every_message_before_it_returns(rig, held, whole_session):
    bus, _, _, incident = held
    await bus.cancel(incident.session if whole_session else incident.id)

    reason = "session cancelled" if whole_session else f"incident {incident.id[:12]} was cancelled"
    skipped = await rig.rows(bus, "SELECT reason FROM fiamme.inbox WHERE outcome = 'skipped'")
    assert [reason in text for (text,) in skipped] == [True] * (COUNT - 1 + whole_session)
    assert await bus.incidents() == []


@pytest.mark.parametrize(
    ("decide", "outcomes"),
    [
        (
            lambda tx, held: decisions.resume(tx, Target("incident", held.id), None, None),
            {"done": COUNT + 1},
        ),
        (
            lambda tx, held: decisions.cancel(tx, Target("incident", held.id)),
            {"done": 2, "skipped": COUNT - 1},
        ),
        (
            lambda tx, held: decisions.cancel(tx, Target("session", held.session)),
            {"done": 1, "skipped": COUNT},
        ),
    ],
    ids=["resume", "cancel", "cancel the session"],
)
async def test_a_worker_finishes_a_decision_whose_process_died(rig, held, decide, outcomes):
    bus, agent, _, incident = held
    admin = await core_of(bus).admin()
    await admin.ledger.write(lambda tx: decide(tx, incident))  # the first transaction alone
    assert await count_held(rig, bus) >= COUNT - 1 - BATCH

    await bus.serve(agent, until_idle=True)
    assert await rig.outcomes(bus) == outcomes

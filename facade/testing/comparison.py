"""`crash_test`: one scenario, with and without crashes, must end the same way."""

import contextlib
import copy
import dataclasses
import reprlib
from collections import Counter
from collections.abc import Awaitable, Callable
from typing import NamedTuple

from fiamme.agents.agent import Agent
from fiamme.bus.meter import Embedder
from fiamme.protocols.text import describe_error
from fiamme.protocols.wire.notices import INCIDENT_SUBJECT

from .harness import Config, Harness, Unsettled
from .report import CrashReport

Scenario = Callable[[Harness], Awaitable[object]]


class _Outcome(NamedTuple):
    returned: object
    messages: Counter[str]
    incidents: Counter[str]
    reasons: dict[str, str]


async def crash_test(
    scenario: Scenario,
    *agents: Agent,
    config: Config = None,
    embed: Embedder | None = None,
    spare_steps: bool = False,
) -> CrashReport:
    """Run `await scenario(harness)` twice, on fresh harnesses: cleanly, and then with crashes.

    What it returns is compared, and so are the counts of messages and of open incidents.
    """
    async with Harness(*agents, config=config, embed=embed) as harness:
        clean = await _play(scenario, harness)
    crashing = Harness(*agents, config=config, embed=embed, crash=True, spare_steps=spare_steps)
    async with crashing as harness:
        try:
            differences = _differences(clean, await _play(scenario, harness))
        except Exception as error:
            differences = [f"the scenario raised {describe_error(error)}"]
            with contextlib.suppress(Unsettled):
                await harness.settle(advance=0, timeout="5s")
        assert harness._crasher
        return dataclasses.replace(harness._crasher.report(), differences=tuple(differences))


async def _play(scenario: Scenario, harness: Harness) -> _Outcome:
    # A copy, since the second run may refill the very list that the first returned.
    returned = copy.deepcopy(await scenario(harness))
    await harness.settle(advance=0)
    held = [(f"{i.kind} incidents of {i.agent}", i.reason) for i in await harness.incidents()]
    return _Outcome(returned, harness._messages.counts(), Counter(k for k, _ in held), dict(held))


def _differences(clean: _Outcome, crashed: _Outcome) -> list[str]:
    found = []
    if clean.returned != crashed.returned:
        brief = reprlib.Repr()
        brief.maxstring = brief.maxother = 120
        brief.maxlist = brief.maxtuple = brief.maxdict = brief.maxset = 20
        found.append(
            "the scenario returned something else\n"
            f"clean:   {brief.repr(clean.returned)}\ncrashed: {brief.repr(crashed.returned)}"
        )
    for subject in sorted(clean.messages | crashed.messages):
        before, after = clean.messages[subject], crashed.messages[subject]
        if before != after and not subject.startswith(INCIDENT_SUBJECT):
            found.append(f"messages on {subject}: {after}, not {before}")
    for kind in sorted(clean.incidents | crashed.incidents):
        before, after = clean.incidents[kind], crashed.incidents[kind]
        if before != after:
            reason = (clean.reasons | crashed.reasons)[kind]
            found.append(f"{kind}: {after}, not {before}\n{reason}")
    return found

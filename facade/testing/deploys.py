"""`deploy_test`: work that the old code began, finished by the new code."""

import asyncio
import contextlib
import copy
import tempfile
from collections import Counter
from collections.abc import Sequence
from contextlib import AsyncExitStack
from pathlib import Path
from typing import Any, NamedTuple

from fiamme.agents.agent import Agent
from fiamme.agents.attempt.attempt import current_attempt
from fiamme.agents.attempt.interruptions import Postpone
from fiamme.agents.attempt.operations import inside
from fiamme.agents.worker.worker import Worker
from fiamme.bus.failpoints import Failpoint
from fiamme.bus.meter import Embedder
from fiamme.bus.store import outlook
from fiamme.client import Bus, core_of
from fiamme.protocols.errors import UsageError
from fiamme.protocols.text import describe_error
from fiamme.protocols.wire.notices import INCIDENT_SUBJECT

from .comparison import Scenario
from .harness import Config, Harness, SharedBroker, Unsettled
from .report import DeployReport
from .watching import WatchedCalls

MOST_DEPLOYS = 100

_BOUNDARIES = {
    Failpoint.STEP_STORED: "after the step {!r}",
    Failpoint.EFFECT_STORED: "after the effect {!r}",
    Failpoint.WAIT_OPENED: "in a wait",
    Failpoint.WAIT_ENDED: "after a wait",
    Failpoint.HANDLER: "before its commit",
    Failpoint.COMMIT: "after its commit",
}


async def deploy_test(
    scenario: Scenario,
    old: Agent | Sequence[Agent],
    new: Agent | Sequence[Agent],
    *,
    config: Config = None,
    embed: Embedder | None = None,
) -> DeployReport:
    """Run `await scenario(harness)` once for each boundary, and deploy `new` over `old` there.

    Each run is compared with one on the old agents alone, and one on the new agents alone.
    """
    before, after = _versioned(old, "old"), _versioned(new, "new")
    found: dict[tuple[str, str], list[str]] = {}
    with (
        tempfile.TemporaryDirectory(prefix="fiamme-test-") as folder,
        contextlib.closing(SharedBroker(Path(folder))) as broker,
    ):

        async def play(agents: list[Agent], stop_at: str | None = None) -> _Run:
            run = _Run(agents, after, stop_at, config=config, embed=embed)
            async with broker.share_with(run):
                await run.play(scenario)
            return run

        alone = await play(before), await play(after)
        deploys = 0
        for boundary in list(alone[0].boundaries)[:MOST_DEPLOYS]:
            run = await play(before, boundary)
            deploys += run.stopped.is_set()
            for finding in _findings(run, *alone):
                found.setdefault(finding, []).append(boundary)
    sections: dict[str, Any] = {section: () for section, _ in found}
    for (section, text), (first, *others) in found.items():
        more = f", and at {len(others)} more" if others else ""
        sections[section] += (f"{text}\nwhen stopped at: {first}{more}",)
    return DeployReport(deploys=deploys, **sections)


def _versioned(agents: Agent | Sequence[Agent], version: str) -> list[Agent]:
    """Both are loaded in one process, so their default versions would be equal."""
    copies = [copy.copy(each) for each in (agents if isinstance(agents, Sequence) else [agents])]
    if not copies or not all(isinstance(each, Agent) for each in copies):
        raise UsageError("deploy_test takes a scenario, the old agents and the new agents")
    for each in copies:
        each._version = each._version or version
    return copies


class _Ran(NamedTuple):
    agent: str
    subject: str
    message: int
    name: str


class _Run(Harness):
    """Replaces its worker when a handler first reaches the boundary `stop_at`."""

    def __init__(
        self, agents: list[Agent], new: list[Agent], stop_at: str | None, **options: Any
    ) -> None:
        super().__init__(*agents, **options)
        self._new, self._stop_at = new, stop_at
        self._last_names: dict[object, str] = {}
        self.stopped = asyncio.Event()
        self.boundaries: dict[str, None] = {}
        self.steps: Counter[_Ran] = Counter()
        self.effects: list[_Ran] = []
        self.watched = WatchedCalls()
        self.error: Exception | None = None

    async def play(self, scenario: Scenario) -> None:
        try:
            await scenario(self)
            await self.settle(advance=0)
        except Exception as error:
            if self._stop_at is None:
                raise
            self.error = error
            with contextlib.suppress(Unsettled):
                await self.settle(advance=0, timeout="5s")
        self.held = await self.incidents()
        self.messages = self._messages.counts()
        groups, _ = await self._opened()[1].services.ledger.read(outlook.unfinished)
        self.unfinished = {f"{agent} on {subject}" for agent, subject, *_ in groups}

    async def _start(self, bus: Bus, stack: AsyncExitStack) -> Worker:
        # One task enters and leaves both workers, as their lifespans may demand.
        started = asyncio.get_running_loop().create_future()
        with self.watched.counting():
            serving = asyncio.create_task(self._serve(bus, started))
        stack.push_async_callback(_stop, serving)
        await asyncio.wait([started, serving], return_when=asyncio.FIRST_COMPLETED)
        worker: Worker = await (serving if serving.done() else started)
        return worker

    async def _serve(self, bus: Bus, started: asyncio.Future[Worker]) -> Any:
        options = self._options(self._on_failpoint)
        async with AsyncExitStack() as stack:
            self._old = await stack.enter_async_context(core_of(bus).worker(self._agents, options))
            started.set_result(self._old)
            await self.stopped.wait()
            async with self._clock.lock:
                try:
                    await stack.aclose()
                    new = await stack.enter_async_context(core_of(bus).worker(self._new, options))
                except Exception as error:
                    self._old.scheduler.failure = error  # which ends the scenario
                    raise
                self._parts, self._clock.worker = (bus, new), new
            await asyncio.Event().wait()

    def _on_failpoint(self, point: Failpoint) -> None:
        if not (attempt := current_attempt.get()):
            return
        claim, task = attempt.claim, asyncio.current_task()
        if within := inside.get():
            self._last_names[task] = within.name
            ran = _Ran(claim.agent, claim.envelope.subject, claim.seq, within.name)
            if point is Failpoint.STEP_RAN:
                self.steps[ran] += 1
            elif point is Failpoint.EFFECT_RAN:
                self.effects.append(ran)
        if point not in _BOUNDARIES or attempt.services is not self._old.services:
            return
        where = _BOUNDARIES[point].format(self._last_names.get(task))
        boundary = f"{claim.agent} on {attempt.handler.pattern}, {where}"
        self.boundaries[boundary] = None
        if boundary == self._stop_at:
            self.stopped.set()
            self._old.scheduler.stop_accepting()
        if self.stopped.is_set() and point is not Failpoint.COMMIT:
            attempt.interrupt(Postpone())


async def _stop(serving: asyncio.Task[Any]) -> None:
    serving.cancel()
    await asyncio.wait([serving])
    if not serving.cancelled():
        serving.result()


def _findings(run: _Run, *alone: _Run) -> list[tuple[str, str]]:
    """Pair each way in which `run` is like neither version alone with its field of the report."""
    found = []
    for subject, count in Counter(effect.subject for effect in run.effects).items():
        if count > max(sum(e.subject == subject for e in each.effects) for each in alone):
            names = (f"{e.name!r} of {e.agent}" for e in run.effects if e.subject == subject)
            listed = ", ".join(dict.fromkeys(names))
            found.append(("doubled", f"more effects ran for {subject}: {listed}"))
    for what, count in run.watched.calls.items():
        if count > max(each.watched.calls[what] for each in alone):
            found.append(("doubled", f"an agent {what} more often"))
    for step, count in run.steps.items():
        usual = [n for each in alone for s, n in each.steps.items() if s.name == step.name]
        if count > max(usual, default=1):
            found.append(("repeated", f"{step.agent} on {step.subject}: the step {step.name!r}"))
    usual_kinds = {(incident.kind, incident.agent) for each in alone for incident in each.held}
    held = [each for each in run.held if (each.kind, each.agent) not in usual_kinds]
    for incident in held:
        section = "diverged" if incident.kind == "diverged" else "differences"
        found.append((section, f"{incident.kind} incident of {incident.agent}: {incident.reason}"))
    if held:  # which explains what is missing
        return found
    if run.error:
        found.append(("differences", f"the scenario raised {describe_error(run.error)}"))
    for who in sorted(run.unfinished.difference(*(each.unfinished for each in alone))):
        found.append(("differences", f"a message of {who} is left unfinished"))
    for subject in sorted({subject for each in (run, *alone) for subject in each.messages}):
        least, most = sorted(each.messages[subject] for each in alone)
        if not (least <= run.messages[subject] <= most or subject.startswith(INCIDENT_SUBJECT)):
            more = "more" if run.messages[subject] > most else "fewer"
            found.append(("differences", f"{more} messages on {subject}"))
    return found

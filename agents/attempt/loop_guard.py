"""Where a handling stands in its chain, and whether the loop-breaker lets it go on."""

import time
import weakref

from msgspec.structs import replace

from fiamme.bus.store.sessions import obstacle_among
from fiamme.bus.store.verdicts import Stop
from fiamme.protocols.drift.plan import Plan
from fiamme.protocols.loops.budgets import Breach, Usage, check_chain, check_spending
from fiamme.protocols.loops.cycles import examine
from fiamme.protocols.loops.trail import UNKNOWN_BRANCH
from fiamme.protocols.subjects import matches
from fiamme.protocols.wire.envelope import Chain, Envelope, Spared
from fiamme.protocols.wire.headers import CHAIN_VERSION
from fiamme.protocols.wire.verdicts import Verdict

from .attempt import Blocked, Handling

_UNUSED = Usage()
_PASSED_ON = 2


class Course:
    _plan: Plan | None = None
    observed: Stop | None = None
    """What would have stopped the session, in observe mode."""

    def __init__(self, handling: Handling) -> None:
        self._handling: Handling = weakref.proxy(handling)  # it holds this
        claim, runtime = handling.claim, handling.runtime
        self._standings = runtime.standings
        self.envelope = envelope = claim.envelope
        self.limits = runtime.settings.loop_limits(claim.agent, envelope.subject)
        self.chain, self.intent, self.drift = envelope.chain, envelope.intent, envelope.drift
        self.since = self.chain.started
        verdict = self._standings.verdicts.get(envelope.session)
        self.generation = verdict.generation if verdict else 0
        if verdict and verdict.state == "resumed" and verdict.covers(envelope):
            self._start_afresh(verdict)
        self.examination = examine(
            self.chain.trail,
            claim.agent,
            handling.lane.handler.pattern,
            claim.body,
            self.limits,
            progress=self.chain.progress,
            paced=self.chain.paced,
            branch=self.chain.branch,
        )

    def _start_afresh(self, resume: Verdict) -> None:
        self.since = resume.time
        self.intent = resume.intent or self.intent
        if resume.generation > self.chain.generation:
            chain = self.chain
            self.chain = replace(
                chain,
                generation=resume.generation,
                base_hop=chain.hop,
                trail=chain.trail.forgiven(),
            )
            self.drift = None

    @property
    def plan(self) -> Plan:
        if self._plan is None:
            self._plan = Plan.load(self.envelope.plan or "")
        return self._plan

    @property
    def outstayed_its_ending(self) -> bool:
        """What an ending spares goes on only until it re-enters a handler."""
        return self.chain.spared is Spared.DESCENDANT and self.examination.reentry

    @property
    def is_multiplying(self) -> bool:
        return self._usage()[0].reentries > 0

    def may_multiply(self, subjects: list[str]) -> bool:
        """Whether this handling counts towards `max_reentries`, if it publishes to these."""
        found, pattern = self.examination, self._handling.lane.handler.pattern
        if not found.reentry:
            # One more voice on a subject where the others already answer each other.
            return self.envelope.subject in subjects and found.trail.went_round_before()
        if found.trail.retraces(found.lap):
            return False
        # A result that returns may be passed on. If that comes back as well, it counts then.
        passed_on = len(subjects) <= _PASSED_ON and not any(matches(pattern, s) for s in subjects)
        return not passed_on or found.trail.went_round_before()

    def check_message(self) -> None:
        """Before the handler starts."""
        if self.envelope.session in self._standings.stopping:
            self._handling.interrupt(Blocked())
        found = self.examination
        usage, generation = self._usage()
        if self.chain.spared:  # last words, which cannot go round again
            breach: Breach | None = None
        elif found.stop:
            stop = found.stop
            breach = Breach("loop", "cycle", stop.reason, stop.setting, stop.repeats)
        else:
            hops = self.chain.hop - self.chain.base_hop
            if hops or usage is not _UNUSED:
                # This handling is among those running, and a first message is not.
                session, standings = self.envelope.session, self._standings
                messages = usage.messages + standings.running.get(session, 1) - 1
                reentries = usage.reentries + standings.reentering.get(session, 0)
                usage = Usage(messages, reentries, usage.tokens, usage.cost)
            breach = check_chain(self.limits, usage, hops, found.reentry)
        self._enforce(breach or check_spending(self.limits, usage, self._age()), generation)
        if found.stalled:
            self._handling.note_event("stalled", cycle=found.cycle)

    def check_budget(self) -> None:
        """Before a new step, effect or call."""
        handling = self._handling
        handling.check_uninterrupted()
        usage, generation = self._usage()
        if notes := handling.notes:
            usage = replace(usage, tokens=usage.tokens + notes.tokens, cost=usage.cost + notes.cost)
        self._enforce(check_spending(self.limits, usage, self._age()), generation)

    def heard(self) -> list[Verdict]:
        scopes = self.envelope.session, *self.chain.scopes
        return [verdict for scope in scopes if (verdict := self._standings.verdicts.get(scope))]

    def stop(self, found: Stop, *, enforce: bool) -> None:
        """Hold the session or, in observe mode, only report it."""
        if enforce:
            self._handling.interrupt(Blocked(found))
        self.observed = self.observed or found

    def _enforce(self, breach: Breach | None, generation: int) -> None:
        if obstacle_among(self._standings.verdicts, self.envelope):
            self._handling.interrupt(Blocked())
        if breach:
            agent, settings = self._handling.claim.agent, self._handling.runtime.settings
            setting = settings.placed(breach.setting, agent, self.envelope.subject)
            breach = replace(breach, setting=setting)
            found = Stop(breach, self.examination.cycle, self.examination.lap, generation)
            self.stop(found, enforce=self.limits.mode == "enforce")

    def _usage(self) -> tuple[Usage, int]:
        """And the oldest resume that what we know rests on."""
        reading = self._standings.readings.get((self.envelope.session, self.chain.started))
        if reading is None:
            return _UNUSED, self.generation
        return reading.usage, min(reading.generation, self.generation)

    def _age(self) -> float:
        return 0.0 if self.limits.max_age is None else time.time() - self.since

    def legacy(self, branch: int = UNKNOWN_BRANCH) -> Envelope:
        """This message's envelope, with the chain and context that its children inherit."""
        chain, envelope, plan = self.chain, self.envelope, self._plan
        # An ending is not renewed, or two agents could say goodbye to each other for ever.
        ends = self._handling.ending is not None
        spared = Spared.DESCENDANT if chain.spared else Spared.CHILD if ends else Spared.NO
        onward = Chain(
            v=CHAIN_VERSION,
            started=chain.started,
            hop=chain.hop + 1,
            trail=self.examination.trail,
            generation=chain.generation,
            base_hop=chain.base_hop,
            scopes=chain.scopes,
            spared=spared,
            notice=chain.notice,
            progress=True if plan is not None and plan.advanced else None,
            branch=branch,
        )
        dumped = envelope.plan if plan is None else plan.dump()
        return replace(envelope, chain=onward, intent=self.intent, plan=dumped, drift=self.drift)

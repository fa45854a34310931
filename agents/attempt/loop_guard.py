"""Where a message stands in its chain, and whether the loop-breaker lets it go on."""

import time

from msgspec.structs import replace

from fiamme.bus.store.journal import Entries
from fiamme.bus.store.verdicts import Stop
from fiamme.bus.store.work import Claim
from fiamme.protocols.drift.plan import Plan
from fiamme.protocols.loops.budgets import Breach, Usage, check_chain, check_spending
from fiamme.protocols.loops.cycles import examine
from fiamme.protocols.loops.trail import UNKNOWN_BRANCH
from fiamme.protocols.settings.model import Settings
from fiamme.protocols.subjects import matches
from fiamme.protocols.wire import terms
from fiamme.protocols.wire.envelope import Chain, Envelope, Spared
from fiamme.protocols.wire.headers import CHAIN_VERSION
from fiamme.protocols.wire.verdicts import Verdict, blocking_verdict

from .interruptions import SessionEnded, SessionHeld
from .session_cache import NO_USAGE, SessionCache

_PASSED_ON = 2


class LoopGuard:
    _plan: Plan | None = None
    observed: Stop | None = None
    """What would have stopped the session, in observe mode."""

    def __init__(self, claim: Claim, pattern: str, settings: Settings, cache: SessionCache) -> None:
        self._agent, self._pattern, self._settings, self._cache = (
            claim.agent,
            pattern,
            settings,
            cache,
        )
        self.envelope = envelope = claim.envelope
        self.limits = settings.loop_limits(claim.agent, envelope.subject)
        if envelope.budget:
            self.limits = terms.within(self.limits, envelope.budget)
        self.chain, self.intent, self.drift = envelope.chain, envelope.intent, envelope.drift
        self.since = self.chain.started
        self.waited = claim.waited
        """The seconds that this message has spent in waits."""
        verdict = self._cache.verdicts.get(envelope.session)
        self.generation = verdict.generation if verdict else 0
        if verdict and verdict.state == "resumed" and verdict.covers(envelope):
            self._start_afresh(verdict)
        self.examination = examine(
            self.chain.trail,
            claim.agent,
            pattern,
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
                waited=0.0,
                trail=chain.trail.forgiven(),
            )
            self.drift = None

    @property
    def plan(self) -> Plan:
        if self._plan is None:
            self._plan = Plan.load(self.envelope.plan or "")
        return self._plan

    @property
    def is_multiplying(self) -> bool:
        return self._usage()[0].reentries > 0

    def may_multiply(self, subjects: list[str]) -> bool:
        """Whether this message counts towards `max_reentries`, if it publishes to these."""
        found, pattern = self.examination, self._pattern
        if not found.reentry:
            # A new agent joins a subject on which other agents already answer each other.
            return self.envelope.subject in subjects and found.trail.went_round_before()
        if found.trail.retraces(found.lap):
            return False
        # Passing a returned result on does not count, unless the chain has gone round before.
        passed_on = len(subjects) <= _PASSED_ON and not any(matches(pattern, s) for s in subjects)
        return not passed_on or found.trail.went_round_before()

    def check_message(self) -> SessionHeld | SessionEnded | None:
        """Why the handler must not start, if it must not."""
        if self.examination.reentry and self.chain.spared is Spared.DESCENDANT:
            return SessionEnded()
        if self.envelope.session in self._cache.stopping:
            return SessionHeld()
        found = self.examination
        usage, generation = self._usage()
        if self.chain.spared:  # it is skipped as soon as it re-enters a handler
            breach: Breach | None = None
        elif found.stop:
            stop = found.stop
            breach = Breach("loop", "cycle", stop.reason, stop.setting, stop.repeats)
        else:
            hops = self.chain.hop - self.chain.base_hop
            if hops or usage is not NO_USAGE:
                # `running` includes this message, unless it is the session's first.
                session, cache = self.envelope.session, self._cache
                messages = usage.messages + cache.running.get(session, 1) - 1
                reentries = usage.reentries + cache.reentering.get(session, 0)
                usage = Usage(messages, reentries, usage.tokens, usage.cost)
            breach = check_chain(self.limits, usage, hops, found.reentry)
        breach = breach or check_spending(self.limits, usage, self._age())
        return self._enforce(breach, generation) if breach or self._cache.verdicts else None

    def check_budget(self, unsaved: Entries | None) -> SessionHeld | None:
        """Why no new step, effect or call may start, if none may."""
        usage, generation = self._usage()
        if unsaved:
            tokens, cost = usage.tokens + unsaved.tokens, usage.cost + unsaved.cost
            usage = replace(usage, tokens=tokens, cost=cost)
        return self._enforce(check_spending(self.limits, usage, self._age()), generation)

    def verdicts(self) -> list[Verdict]:
        """What this worker has heard about the message's session and sub-tasks."""
        scopes = self.envelope.session, *self.chain.scopes
        return [verdict for scope in scopes if (verdict := self._cache.verdicts.get(scope))]

    def stop(self, found: Stop, *, enforce: bool) -> SessionHeld | None:
        """Hold the session or, in observe mode, only report it."""
        if enforce:
            return SessionHeld(found)
        self.observed = self.observed or found
        return None

    def hold_for(self, breach: Breach) -> SessionHeld:
        """For a breach that the ledger has found."""
        return self._enforce(breach, self._usage()[1]) or SessionHeld()

    def _enforce(self, breach: Breach | None, generation: int) -> SessionHeld | None:
        if blocking_verdict(self._cache.verdicts, self.envelope):
            return SessionHeld()
        if breach is None:
            return None
        setting = self._settings.placed(breach.setting, self._agent, self.envelope.subject)
        if self.envelope.budget and terms.is_cause_of(breach, self.limits, self.envelope.budget):
            breach, setting = replace(breach, reason=f"{breach.reason}, by its own budget"), ""
        cycle, lap = self.examination.cycle, self.examination.lap
        found = Stop(replace(breach, setting=setting), cycle, lap, generation)
        return self.stop(found, enforce=self.limits.mode == "enforce")

    def _usage(self) -> tuple[Usage, int]:
        """The session's usage, and the generation of the oldest verdict that this rests on."""
        reading = self._cache.usage.get((self.envelope.session, self.chain.started))
        if reading is None:
            return NO_USAGE, self.generation
        return reading.usage, min(reading.generation, self.generation)

    def _age(self) -> float:
        return 0.0 if self.limits.max_age is None else time.time() - self.since - self._all_waited()

    def add_waited(self, seconds: float) -> None:
        self.waited += seconds

    def _all_waited(self) -> float:
        return self.chain.waited + self.waited

    def child_envelope(self, branch: int | None, *, ends: bool) -> Envelope:
        """This message's envelope, with the chain and context that its children inherit."""
        chain, envelope, plan = self.chain, self.envelope, self._plan
        # An ending is not renewed, or two agents could say goodbye to each other for ever.
        spared = Spared.DESCENDANT if chain.spared else Spared.CHILD if ends else Spared.NO
        onward = Chain(
            v=CHAIN_VERSION,
            started=chain.started,
            hop=chain.hop + 1,
            trail=self.examination.trail,
            generation=chain.generation,
            base_hop=chain.base_hop,
            waited=(waited := self._all_waited()) and round(waited, 3),
            scopes=chain.scopes,
            spared=spared,
            notice=chain.notice,
            progress=True if plan is not None and plan.advanced else None,
            branch=UNKNOWN_BRANCH if branch is None else branch,
        )
        dumped = envelope.plan if plan is None else plan.dump()
        return replace(envelope, chain=onward, intent=self.intent, plan=dumped, drift=self.drift)

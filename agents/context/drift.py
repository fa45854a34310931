"""`ctx.drift`: how far a chain has moved from its intent, and what to do about it."""

import msgspec

from fiamme.agents.attempt.attempt import Attempt
from fiamme.bus.store.verdicts import Stop
from fiamme.bus.telemetry.metrics import AGENT
from fiamme.protocols.drift.control import Action, DriftState
from fiamme.protocols.loops.budgets import Breach
from fiamme.protocols.text import printable
from fiamme.protocols.wire.fingerprints import fingerprint


class _Observation(msgspec.Struct, array_like=True):
    generation: int
    state: DriftState


class Drift:
    def __init__(self, attempt: Attempt) -> None:
        self._attempt = attempt
        self._observations = 0
        self._state = DriftState()
        if attempt.guard.drift:
            try:
                self._state = msgspec.json.decode(attempt.guard.drift, type=DriftState)
            except (ValueError, RecursionError):
                attempt.guard.drift = None

    @property
    def score(self) -> float | None:
        """The latest distance from the intent. None: not measured."""
        return self._state.score

    @property
    def action(self) -> Action:
        """What the rule asks for: "none", "pin" or "replan". A "halt" holds the session."""
        return self._state.action

    async def observe(self, text: str | bytes) -> Action:
        """Measure one turn of a handler's own model loop, as the bus measures a message."""
        attempt, guard = self._attempt, self._attempt.guard
        meter, goal = attempt.agent.meter, guard.envelope.goal
        if not (meter.available and (guard.intent or goal)):
            return self.action
        self._observations += 1
        content = text if isinstance(text, bytes) else str(text).encode(errors="replace")
        name = f"{self._observations} {fingerprint(content)}"
        if stored := (await attempt.journal.records()).get(("drift", name)):
            # An earlier attempt measured this turn. After a resume, the turn no longer counts.
            earlier = msgspec.json.decode(stored.value, type=_Observation)
            if earlier.generation == guard.chain.generation:
                self._adopt(earlier.state)
        elif state := await meter.observe(self._state, guard.intent or "", text, goal=goal):
            self._adopt(state)
            self._report(name, state)
        if self.action == "halt":
            self._halt(content)
        return self.action

    def _adopt(self, state: DriftState) -> None:
        self._state = state
        self._attempt.guard.drift = msgspec.json.encode(state).decode()

    def _report(self, name: str, state: DriftState) -> None:
        attempt = self._attempt
        observation = _Observation(attempt.guard.chain.generation, state)
        attempt.journal.add("drift", name, msgspec.json.encode(observation))
        attempt.add_event("drift", score=state.score, action=state.action)
        if attempt.span and state.score is not None:
            attempt.span.set_attribute("fiamme.drift.score", state.score)
            attempt.span.set_attribute("fiamme.drift.action", state.action)
        if (metrics := attempt.services.metrics) and state.score is not None:
            labels = {AGENT: attempt.claim.agent, "fiamme.drift.action": state.action}
            metrics.drift.record(state.score, labels)

    def _halt(self, content: bytes) -> None:
        guard, settings = self._attempt.guard, self._attempt.services.settings.drift
        reason = (
            f"the work has drifted from its intent (distance {self.score:.2f}), "
            "and neither a pin nor a new plan brought it back"
        )
        breach = Breach("drift", "drift", reason, f"[drift] gain = {settings.gain / 2:g}")
        evidence = {
            "intent": printable(guard.intent or "", 5000),
            "score": self.score,
            "latest": printable(content[:500].decode(errors="replace")),
        }
        found = Stop(breach, "", 0, guard.generation, evidence)
        if why := guard.stop(found, enforce=settings.mode == "enforce"):
            self._attempt.interrupt(why)

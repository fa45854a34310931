"""`ctx.drift`: how far a chain has moved from its intent, and what to do about it."""

import msgspec

from fiamme.agents.attempt.attempt import Handling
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
    def __init__(self, handling: Handling) -> None:
        self._handling = handling
        self._observations = 0
        self._state = DriftState()
        if handling.course.drift:
            try:
                self._state = msgspec.json.decode(handling.course.drift, type=DriftState)
            except (ValueError, RecursionError):
                handling.course.drift = None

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
        handling, course = self._handling, self._handling.course
        meter, goal = handling.lane.member.meter, course.envelope.goal
        if not (meter.available and (course.intent or goal)):
            return self.action
        self._observations += 1
        content = text if isinstance(text, bytes) else str(text).encode(errors="replace")
        name = f"{self._observations} {fingerprint(content)}"
        if stored := (await handling.recorded()).get(("drift", name)):
            # A replayed turn was judged before. After a resume it is not held against the agent.
            earlier = msgspec.json.decode(stored, type=_Observation)
            if earlier.generation == course.chain.generation:
                self._adopt(earlier.state)
        elif state := await meter.observe(self._state, course.intent or "", text, goal=goal):
            self._adopt(state)
            self._report(name, state)
        if self.action == "halt":
            self._halt(content)
        return self.action

    def _adopt(self, state: DriftState) -> None:
        self._state = state
        self._handling.course.drift = msgspec.json.encode(state).decode()

    def _report(self, name: str, state: DriftState) -> None:
        handling = self._handling
        observation = _Observation(handling.course.chain.generation, state)
        handling.note_step("drift", name, msgspec.json.encode(observation))
        handling.note_event("drift", score=state.score, action=state.action)
        if handling.span and state.score is not None:
            handling.span.set_attribute("fiamme.drift.score", state.score)
            handling.span.set_attribute("fiamme.drift.action", state.action)
        if (metrics := handling.runtime.metrics) and state.score is not None:
            labels = {AGENT: handling.claim.agent, "fiamme.drift.action": state.action}
            metrics.drift.record(state.score, labels)

    def _halt(self, content: bytes) -> None:
        course, settings = self._handling.course, self._handling.runtime.settings.drift
        reason = (
            f"the work has drifted from its intent (distance {self.score:.2f}), "
            "and neither a pin nor a new plan brought it back"
        )
        breach = Breach("drift", "drift", reason, f"[drift] gain = {settings.gain / 2:g}")
        evidence = {
            "intent": printable(course.intent or "", 5000),
            "score": self.score,
            "latest": printable(content[:500].decode(errors="replace")),
        }
        found = Stop(breach, "", 0, course.generation, evidence)
        course.stop(found, enforce=settings.mode == "enforce")

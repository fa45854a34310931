"""Judge a logged conversation as the bus would, and score the results against labels."""

from collections import Counter
from collections.abc import Sequence

from msgspec import Struct, field

from fiamme.cli.input.chat_messages import LoggedTurn
from fiamme.cli.input.conversations import Conversation
from fiamme.protocols.loops.budgets import Usage, check_chain
from fiamme.protocols.loops.cycles import examine
from fiamme.protocols.loops.limits import LoopLimits
from fiamme.protocols.loops.trail import Trail

LASTING = 16
"""A loop is lasting if its log goes on for this many messages from its onset."""


class ScanResult(Struct):
    """Places are indexes into the log's messages."""

    stopped_at: int | None = None
    reason: str | None = None
    warnings: list[int] = field(default_factory=list)
    """Those after the stop too, as in observe mode."""


def replay(turns: Sequence[LoggedTurn], limits: LoopLimits) -> ScanResult:
    """Each message is the child of the one before, and is handled by the sender of the next.

    The last one goes back to the sender of the one before it.
    """
    trail, result = Trail(), ScanResult()
    for hop, turn in enumerate(turns):
        receiver = turns[hop + 1 if hop + 1 < len(turns) else hop - 1].sender
        seen = examine(trail, receiver, "", turn.body, limits)
        trail = seen.trail
        if seen.stalled:
            result.warnings.append(turn.index)
        if result.stopped_at is not None:
            continue
        if seen.stop:
            result.stopped_at, result.reason = turn.index, f"{seen.cycle}: {seen.stop.reason}"
        elif breach := check_chain(limits, Usage(), hop, seen.reentry):
            result.stopped_at, result.reason = turn.index, breach.reason
    return result


def simple_rules(turns: Sequence[LoggedTurn]) -> dict[str, ScanResult]:
    """Where the rules that frameworks commonly use would stop."""
    stops = {f"hop cap {cap}": turns[cap].index if len(turns) > cap else None for cap in (25, 16)}
    said: Counter[tuple[str, bytes]] = Counter()
    third = None
    for turn in turns:
        said[turn.sender, turn.body] += 1
        if said[turn.sender, turn.body] == 3:
            third = turn.index
            break
    return {name: ScanResult(at) for name, at in (stops | {"same text three times": third}).items()}


class Scorecard(Struct):
    """A stop or a warning catches a loop at or after its onset. In a healthy run it is false."""

    conversations: int = 0
    stopped: int = 0
    warned: int = 0
    healthy: int = 0
    healthy_turns: int = 0
    false_holds: int = 0
    false_warnings: int = 0
    loops: int = 0
    lasting: int = 0
    lasting_held: int = 0
    hold_delays: list[int] = field(default_factory=list)
    warning_delays: list[int] = field(default_factory=list)

    def add(self, conversation: Conversation, result: ScanResult) -> None:
        stop, onset = result.stopped_at, conversation.onset
        self.conversations += 1
        self.stopped += stop is not None
        self.warned += bool(result.warnings)
        if conversation.label == "healthy":
            self.healthy += 1
            self.healthy_turns += len(conversation.turns)
            self.false_holds += stop is not None
            self.false_warnings += len(result.warnings)
        elif conversation.label == "loop":
            lasting = conversation.length - onset >= LASTING
            self.loops += 1
            self.lasting += lasting
            if stop is not None and stop >= onset:
                self.hold_delays.append(stop - onset)
                self.lasting_held += lasting
            self.warning_delays += [at - onset for at in result.warnings if at >= onset][:1]

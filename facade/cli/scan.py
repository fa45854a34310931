"""`fiamme scan`: run the bus's loop detector over logged conversations."""

import json
import sys
from collections import defaultdict
from pathlib import Path
from typing import TextIO

from fiamme.cli.input.conversations import read_conversations
from fiamme.protocols.loops.limits import LoopLimits
from fiamme.protocols.loops.replay import SCORE_HEADING, Score, Stop, replay, simple_rules
from fiamme.protocols.text import one_line


def scan(file: Path, *, as_json: bool, limits: LoopLimits) -> None:
    """Print a verdict on each conversation as it is read, and then a summary."""
    scores: defaultdict[str, Score] = defaultdict(Score)
    total = stopped = 0
    for conversation in read_conversations(file):
        turns = conversation.turns()
        stop = replay(turns, limits)
        _write((_as_json if as_json else _as_text)(conversation.id, stop), sys.stdout)
        total += 1
        stopped += stop is not None
        if conversation.label:
            verdicts = {"fiamme": stop.index if stop else None, **simple_rules(turns)}
            for rule, index in verdicts.items():
                scores[rule].add(index, conversation.onset)

    summary = [f"Conversations stopped: {stopped} of {total}"]
    if scores:
        summary += ["", SCORE_HEADING, *(score.row(rule) for rule, score in scores.items())]
    _write("\n".join(summary), sys.stderr if as_json else sys.stdout)


def _as_json(name: object, stop: Stop | None) -> str:
    index, reason = (stop.index, stop.reason) if stop else (None, None)
    return json.dumps({"id": name, "stopped_at": index, "reason": reason})


def _as_text(name: object, stop: Stop | None) -> str:
    verdict = f"stopped at message {stop.index}: {stop.reason}" if stop else "runs to the end"
    return f"{one_line(name, 80)}: {verdict}"


def _write(text: str, stream: TextIO) -> None:
    encoding = stream.encoding or "utf-8"
    print(text.encode(encoding, "backslashreplace").decode(encoding), file=stream, flush=True)

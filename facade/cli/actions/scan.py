"""`fiamme scan`: run the bus's loop detector over logged conversations."""

import json
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from fiamme.cli.input.conversations import Conversation, read_conversations
from fiamme.cli.render.terminal import Line, say
from fiamme.protocols.loops.limits import LoopLimits
from fiamme.protocols.text import one_line

from .replay import ScanResult, Scorecard, replay, simple_rules
from .scan_report import holds_table, totals_table, warnings_table


def scan(files: Sequence[Path], *, as_json: bool, limits: LoopLimits) -> None:
    """Print a result for each conversation as it is read, and then a summary."""
    total = Scorecard()
    systems: defaultdict[str, Scorecard] = defaultdict(Scorecard)
    rivals: defaultdict[str, Scorecard] = defaultdict(Scorecard)
    for file in files:
        for conversation in read_conversations(file):
            result = replay(conversation.turns, limits)
            if as_json:
                print(_as_json(conversation, result), flush=True)
            else:
                say(_as_text(conversation, result, with_file=len(files) > 1))
            total.add(conversation, result)
            systems[one_line(conversation.system, 60)].add(conversation, result)
            if conversation.label:
                for rule, stop in simple_rules(conversation.turns).items():
                    rivals[rule].add(conversation, stop)

    rows = sorted(systems.items()) if len(systems) > 1 else []
    summary: list[Line | str] = [f"Conversations stopped: {total.stopped} of {total.conversations}"]
    if rows and total.loops + total.healthy < total.conversations:
        summary += ["", *totals_table(rows)]
    if rivals:
        rows.append(("fiamme", total))
        summary += ["", *holds_table([*rows, *rivals.items()]), "", *warnings_table(rows)]
    say(*summary, stderr=as_json)


def _as_json(conversation: Conversation, result: ScanResult) -> str:
    return json.dumps(
        {
            "id": conversation.id,
            "stopped_at": result.stopped_at,
            "reason": result.reason,
            "warnings": result.warnings,
            "system": conversation.system,
            "file": conversation.file,
        }
    )


def _as_text(conversation: Conversation, result: ScanResult, with_file: bool) -> str:
    if result.stopped_at is not None:
        verdict = f"stopped at message {result.stopped_at}: {result.reason}"
    elif result.warnings:
        verdict = f"runs to the end, first warned at message {result.warnings[0]}"
    else:
        verdict = "runs to the end"
    place = f"{conversation.file}: " if with_file else ""
    return f"{place}{one_line(conversation.id, 80)}: {verdict}"

"""What a page's commands take for granted, as the commands that bring it about."""

import json
import shlex

from .pages import ROOT

_NIGHT_SHIFT = shlex.quote(str(ROOT / "examples/night_shift.py"))
_CONVERSATION = json.dumps({"messages": [{"from": name, "text": "Thanks!"} for name in "abab" * 3]})
_OLD_WRITER = """
from fiamme import Agent
old = Agent("old-writer")
@old.on("articles.old")
async def write(_): ...
"""

SCENERY = {
    "dashboard.md": [f"fiamme run {_NIGHT_SHIFT} --until-idle"],
    "loops.md": [f"echo {shlex.quote(_CONVERSATION)} > conversations.jsonl"],
    "once.md": [
        r"printf '#!/bin/sh\nexit 3\n' > publish.sh && chmod +x publish.sh",
        "fiamme once --key nightly --period day -- ./publish.sh  # exits 3",
    ],
    "operations.md": [
        f"echo {shlex.quote(_OLD_WRITER)} > old.py",
        f"fiamme run {_NIGHT_SHIFT} old.py --until-idle --ledger lost.db",
    ],
}

# Statuses that a page's prose explains.
EXITS = {
    "fiamme once --key nightly --period day -- ./publish.sh": 75,
    "fiamme ledger recover writer publisher": 1,
}

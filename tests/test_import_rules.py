"""The import contracts in pyproject.toml catch what they are meant to catch."""

import os
import re
import site
import subprocess
import sys
from pathlib import Path

import pytest

PYPROJECT = Path(__file__).parents[1] / "pyproject.toml"
CYCLE = "No import cycles"
TYPING_ONLY = "from typing import TYPE_CHECKING\nif TYPE_CHECKING:\n    from . import b"
SOUND = {
    "__init__.py": "from .agents import agent",
    "cli.py": "import fiamme.agents.agent, fiamme.bus.inbox",
    "agents/agent.py": "import fiamme.bus.inbox",
    "bus/__init__.py": "",
    "bus/inbox.py": "import socket, fiamme.protocols.rules",
    "protocols/__init__.py": "",
    "protocols/rules.py": "import json",
}


@pytest.mark.parametrize(
    ("added", "broken"),
    [
        ({}, []),
        ({"bus/bad.py": "import fiamme.agents.agent"}, ["Imports run one way", CYCLE]),
        ({"agents/bad.py": "import fiamme.cli"}, [CYCLE, "Nothing imports the facade"]),
        ({"agents/bad.py": "from fiamme import Agent"}, ["Nothing imports the facade"]),
        ({"bus/a.py": TYPING_ONLY, "bus/b.py": "from . import a"}, [CYCLE]),
        ({"bus/ledger.py": "from . import broker", "bus/broker.py": ""}, ["The bus is layered"]),
        ({"protocols/bad.py": "import socket"}, ["Protocols do no I/O"]),
    ],
)
def test_contracts(tmp_path, added, broken):
    for name, text in (SOUND | added).items():
        (tmp_path / "fiamme" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "fiamme" / name).write_text(text)
    linter = Path(sys.executable).with_name("lint-imports")
    # -S keeps the installed project out of the way of the stand-in.
    done = subprocess.run(
        [sys.executable, "-S", linter, "--no-cache", "--config", PYPROJECT],
        env={**os.environ, "PYTHONPATH": os.pathsep.join([str(tmp_path), *site.getsitepackages()])},
        capture_output=True,
        text=True,
    )
    assert re.findall(r"^(.*) BROKEN", done.stdout, re.MULTILINE) == broken
    assert done.returncode == bool(broken), done.stdout + done.stderr

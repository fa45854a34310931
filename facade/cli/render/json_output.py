"""The output of `--json`."""

import json
import sys

import msgspec


def print_json(value: object) -> None:
    """Indent for a terminal, and otherwise print one line. ASCII output has no escape codes."""
    indent = 2 if sys.stdout.isatty() else None
    print(json.dumps(msgspec.to_builtins(value), indent=indent), flush=True)

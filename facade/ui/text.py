"""Users' values as text for the page."""

import json
import sys

from fiamme.protocols.text import printable


def json_text(value: object, limit: int = sys.maxsize) -> str | None:
    if value is None:
        return None
    text = (
        value
        if isinstance(value, str)
        else json.dumps(value, ensure_ascii=False, indent=2, default=repr)
    )
    return printable(text, limit, keep="\n")

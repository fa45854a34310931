"""Parse TOML. For a common mistake, the error shows the line to write instead."""

import re
import tomllib
from collections.abc import Container
from typing import Any

from fiamme.protocols.errors import UsageError
from fiamme.protocols.text import decode_text, one_line

MAX_FILE_BYTES = 1 << 20

_POSITION = re.compile(r" \(at (?:line (\d+), column \d+|end of document)\)")
_HEADER = re.compile(r"\[\s*(subjects|agents)\.([^\]]+?)(\.loops)?\s*\]")
_ASSIGNMENT = re.compile(r"([\w.-]+)\s*([=:])\s*(.*)")
_QUOTES = "\"'\u201c\u201d\u2018\u2019"


def read_toml(data: bytes, public_keys: Container[str]) -> dict[str, Any]:
    """Parse a file. Values may be secret, so errors quote only those of `public_keys`."""
    if len(data) > MAX_FILE_BYTES:
        raise UsageError("the file is over the limit of 1 MiB; check that it is the right one")
    try:
        text = re.sub("\r\n?", "\n", decode_text(data))
    except UnicodeDecodeError as error:
        number = data[: error.start].count(b"\n") + 1
        raise UsageError(f"line {number} is not UTF-8; save the file as UTF-8") from None
    try:
        return tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        lines = text.rstrip().split("\n")
        position = _POSITION.search(str(error))
        number = min(int(position[1]), len(lines)) if position and position[1] else len(lines)
        problem = _explain(lines[number - 1], _POSITION.sub("", str(error)), public_keys)
        raise UsageError(f"line {number}: {one_line(problem)}") from None
    except (RecursionError, ValueError):
        raise UsageError("a value is too long or too deeply nested; simplify it") from None


def _explain(line: str, complaint: str, public_keys: Container[str]) -> str:
    if complaint.startswith(("Cannot", "Duplicate")):
        return "this key or table was given before; keep one of them"
    if "\xa0" in line:
        return "there is a no-break space; type a plain one"
    if line.startswith("```"):
        return "this is a Markdown fence; remove it"
    line = line.partition("#")[0].strip()
    if header := _HEADER.fullmatch(line):
        name = re.sub(f"[{_QUOTES}]", "", header[2])
        return f'the name needs plain quotes; write [{header[1]}."{name}"{header[3] or ""}]'
    if assignment := _ASSIGNMENT.fullmatch(line):
        key, sign, value = assignment.groups()
        if "\\" in value:
            return "a backslash needs single quotes; write the value as '...'"
        if key.rpartition(".")[2] in public_keys and (bare := value.strip(_QUOTES + ",; ")):
            return f"this is not TOML; write {key} = {_as_toml(bare)}"
        if sign == "=" and not value.startswith(('"', "'", "[", "{")):
            return 'the value needs plain quotes; write it as "..."'
    return f"this is not TOML ({complaint[0].lower()}{complaint[1:]}); write key = value"


def _as_toml(bare: str) -> str:
    if bare.lower() in ("true", "false") or re.fullmatch(r"[0-9]+(\.[0-9]+)?", bare):
        return bare.lower()
    if re.fullmatch(r"[1-9][0-9]{0,2}([, ][0-9]{3})+", bare):
        return re.sub("[, ]", "_", bare)
    return f'"{bare}"'

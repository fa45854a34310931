"""The named queries in `sql/`."""

import re
from functools import cache
from importlib.resources import files
from typing import NamedTuple

from fiamme.protocols.fingerprints import fingerprint

PARAMETER = re.compile(r"(?<![:\w]):(\w+)")
TABLE = re.compile(r"\bfiamme\.(\w+)")
INDEX = re.compile(r"\bindex\.(\w+)")

_COMMENT = re.compile(r"--.*")


class Query(NamedTuple):
    sql: str
    columns: tuple[tuple[str, str], ...]
    """The name and type of each column of its batch."""
    blobs: tuple[int, ...]
    """Which of those hold bytes."""


@cache
def queries() -> dict[str, Query]:
    found = {}
    for file in files(__package__).joinpath("sql").iterdir():
        if file.name.endswith(".sql"):
            for section in file.read_text("utf-8").split("-- name: ")[1:]:
                name, _, text = section.partition("\n")
                batch = re.match("-- batch: (.*)", text)
                columns = tuple(re.findall(r"(\w+) (\w+)", batch[1])) if batch else ()
                blobs = tuple(n for n, (_, kind) in enumerate(columns) if kind == "bytes")
                found[name] = Query(_COMMENT.sub("", text).strip().rstrip(";"), columns, blobs)
    return found


@cache
def migrations() -> list[str]:
    """Version n of the schema is the first n of these. A released one never changes."""
    folder = files(__package__).joinpath("sql", "migrations")
    scripts = sorted((f for f in folder.iterdir() if f.name.endswith(".sql")), key=lambda f: f.name)
    return [_COMMENT.sub("", script.read_text("utf-8")) for script in scripts]


def schema_name(namespace: str) -> str:
    """Each namespace has its own tables, so several can share a database."""
    if namespace == "fiamme":
        return "fiamme"
    if re.fullmatch("[a-z0-9]+", namespace):
        return f"fiamme_{namespace}"
    return f"fiamme_{re.sub('[^a-z0-9]', '', namespace.lower())}_{fingerprint(namespace)[:8]}"

"""The named queries. Each `.sql` file lies beside the module that runs it."""

import re
from functools import cache
from pathlib import Path
from typing import NamedTuple

from fiamme.protocols.wire.fingerprints import fingerprint

PARAMETER = re.compile(r"(?<![:\w]):(\w+)")
TABLE = re.compile(r"\bfiamme\.(\w+)")
INDEX = re.compile(r"\bindex\.(\w+)")

_HERE = Path(__file__).parent
_COMMENT = re.compile(r"--.*")


class Query(NamedTuple):
    sql: str
    columns: tuple[tuple[str, str], ...]
    """The name and type of each column of its batch."""
    blobs: tuple[int, ...]
    """Which of those hold bytes."""
    gives_rows: bool


@cache
def queries() -> dict[str, Query]:
    found = {}
    for file in _HERE.parent.glob("*/*.sql"):
        for section in file.read_text("utf-8").split("-- name: ")[1:]:
            name, _, text = section.partition("\n")
            batch = re.match("-- batch: (.*)", text)
            columns = tuple(re.findall(r"(\w+) (\w+)", batch[1])) if batch else ()
            blobs = tuple(n for n, (_, kind) in enumerate(columns) if kind == "bytes")
            sql = _COMMENT.sub("", text).strip().rstrip(";")
            only_writes = sql.startswith(("INSERT", "UPDATE", "DELETE")) and "RETURNING" not in sql
            found[name] = Query(sql, columns, blobs, not only_writes)
    return found


@cache
def migrations() -> list[str]:
    """Version n of the schema is the first n of these. A released one never changes."""
    scripts = sorted(_HERE.glob("schema/*.sql"))
    return [_COMMENT.sub("", script.read_text("utf-8")) for script in scripts]


def schema_name(namespace: str) -> str:
    """Each namespace has its own tables, so several can share a database."""
    if namespace == "fiamme":
        return "fiamme"
    if re.fullmatch("[a-z0-9]+", namespace):
        return f"fiamme_{namespace}"
    return f"fiamme_{re.sub('[^a-z0-9]', '', namespace.lower())}_{fingerprint(namespace)[:8]}"

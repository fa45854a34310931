"""Users' SQL, with `:name` parameters on either database."""

import re
from collections.abc import Mapping
from dataclasses import is_dataclass
from datetime import UTC, date, datetime, time
from decimal import Decimal
from enum import Enum
from functools import lru_cache
from typing import Any, NamedTuple
from uuid import UUID

import msgspec

from fiamme.protocols.codec.json_writing import write_json
from fiamme.protocols.errors import FiammeError, UsageError
from fiamme.protocols.text import printable

_TOKEN = re.compile(
    r"""
    \b[eE]'(?:[^'\\]|\\.)*' | '[^']*' | "[^"]*" | --[^\n]* | /\*.*?\*/
    | (?P<tag>\$(?:[A-Za-z_]\w*)?\$).*?(?P=tag) | ::+ | (?<!\w):(?P<name>[A-Za-z_]\w*) | %
    """,
    re.VERBOSE | re.DOTALL,
)
_FIRST_WORD = re.compile(r"(?:\s|;|--[^\n]*|/\*.*?\*/)*+(\w*)", re.DOTALL)
_IN_ONE = re.compile(r"\bIN\s*\(\s*:(\w+)\s*\)", re.IGNORECASE)
# These would end, or change for good, a transaction that other handlers share.
_NOT_ALLOWED = frozenset(
    {"abort", "attach", "begin", "commit", "detach", "end", "pragma", "prepare", "release"}
    | {"reset", "rollback", "savepoint", "set", "start", "vacuum"}
)


class Statement(NamedTuple):
    sql: str
    params: dict[str, Any]
    expect_rows: int | None = None

    @property
    def sets_config(self) -> bool:
        """PostgreSQL keeps such a setting for the rest of the transaction."""
        return "set_config" in self.sql.lower()


class StatementFailed(FiammeError):
    """A statement given to `ctx.db.stage` failed, or changed another number of rows."""

    def __init__(
        self,
        cause: str,
        sql: str,
        *,
        may_pass: bool = False,
        timed_out: bool = False,
        deadlocked: bool = False,
    ) -> None:
        self.sql = printable(" ".join(sql.split()), 200)
        self.may_pass = may_pass
        """An outage or a deadlock gives the same error, so the statement may not be at fault."""
        self.timed_out, self.deadlocked = timed_out, deadlocked
        super().__init__(f"{cause}, in: {self.sql}")


def check_row_count(statement: Statement, changed: int) -> None:
    if statement.expect_rows not in (None, changed):
        raise StatementFailed(f"{changed} rows changed, not {statement.expect_rows}", statement.sql)


def statement(sql: str, params: Mapping[str, Any] | None, expect_rows: int | None) -> Statement:
    """Check a statement and copy its parameters, so that a mistake shows where it was made."""
    if params is not None and not isinstance(params, Mapping):
        raise UsageError("SQL parameters go in a dict, as in ('... WHERE id = :id', {'id': 7})")
    names = _check(sql)
    if missing := [name for name in names if name not in (params or {})]:
        raise UsageError(f"the SQL uses :{missing[0]}; add {missing[0]!r} to its parameters")
    for name in _IN_ONE.findall(sql):
        if isinstance((params or {}).get(name), list | tuple | set | frozenset):
            raise UsageError(
                f"IN (:{name}) cannot take several values; pass a tuple to `= ANY(:{name})` on "
                f"PostgreSQL, or to `IN (SELECT value FROM json_each(:{name}))` on SQLite"
            )
    return Statement(sql, {name: _plain(params[name]) for name in names if params}, expect_rows)


@lru_cache(maxsize=1024)
def _check(sql: str) -> tuple[str, ...]:
    first = _FIRST_WORD.match(sql)
    if first and first[1].lower() in _NOT_ALLOWED:
        raise UsageError(f"{first[1].upper()} cannot be used here: Fiamme runs the transaction")
    if ";" in _TOKEN.sub(" ", sql).strip("; \t\r\n"):
        raise UsageError("the SQL has several statements; pass them one at a time")
    return tuple(token["name"] for token in _TOKEN.finditer(sql) if token["name"])


def _plain(value: Any) -> Any:
    """A copy that the handler can no longer change."""
    if isinstance(value, Enum):
        return value.value
    if isinstance(value, tuple | set | frozenset):
        return [_plain(member) for member in value]
    structured = isinstance(value, dict | list | msgspec.Struct) or is_dataclass(value)
    if structured or hasattr(value, "model_dump"):
        return write_json(value, "an SQL parameter").decode()
    return str(value) if isinstance(value, UUID) else value


def for_sqlite(params: Mapping[str, Any]) -> dict[str, Any]:
    """The nearest that SQLite has to the types that PostgreSQL takes as they are."""
    return {name: _for_sqlite(value) for name, value in params.items()}


def _for_sqlite(value: Any) -> Any:
    if isinstance(value, list):
        return msgspec.json.encode([_for_sqlite(member) for member in value]).decode()
    if isinstance(value, Decimal):
        number = int(value) if str(value).lstrip("-").isdigit() else float(value)
        return number if Decimal(repr(number)) == value and abs(number) < 2**63 else str(value)
    if isinstance(value, datetime) and value.tzinfo:  # text compares rightly in one zone only
        value = value.astimezone(UTC)
    return str(value) if isinstance(value, date | time) else value  # as CURRENT_TIMESTAMP is


@lru_cache(maxsize=1024)
def to_pyformat(sql: str) -> str:
    return _TOKEN.sub(
        lambda token: f"%({token['name']})s" if token["name"] else token[0].replace("%", "%%"), sql
    )


@lru_cache(maxsize=1024)
def to_numbered(sql: str) -> tuple[bytes, list[str]]:
    """The SQL as PostgreSQL takes it, and the names of its parameters $1, $2 and so on."""
    numbers: dict[str, str] = {}

    def number(token: re.Match[str]) -> str:
        name = token["name"]
        return numbers.setdefault(name, f"${len(numbers) + 1}") if name else token[0]

    return _TOKEN.sub(number, sql).encode(), list(numbers)

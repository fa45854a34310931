"""Opening a ledger, and bringing its schema up to this version's."""

import os
from contextlib import nullcontext

from fiamme.bus.config import Project
from fiamme.protocols.errors import FiammeError, LedgerError, SettingsError
from fiamme.protocols.secrets import redact
from fiamme.protocols.settings.addresses import is_postgres
from fiamme.protocols.text import describe_error

from .database import Conflict, Damaged, Database, Locked
from .queries import migrations, schema_name
from .sqlite import Sqlite

MOST_TRIES = 3

_META = "CREATE TABLE fiamme.meta (name text PRIMARY KEY, value text NOT NULL)"


def location_of(project: Project) -> str:
    return project.settings.ledger or str(project.ensure_state() / "ledger.db")


def connect(location: str, namespace: str, *, silence: float | None = None) -> Database:
    if not is_postgres(location):
        return Sqlite(location, schema_name(namespace))
    try:
        from .postgres import Postgres
    except ImportError:
        raise SettingsError(
            "a PostgreSQL ledger needs psycopg; install Fiamme with its `postgres` extra"
        ) from None
    # A schema with a role's name comes first in its search path, where our tables would shadow its.
    return Postgres(location, f"{schema_name(namespace)}_ledger", silence=silence)


def migrate(database: Database, location: str, *, verify: bool = False) -> str:
    """Returns the ledger's id. Safe when many processes do it at once."""
    for tries_left in reversed(range(MOST_TRIES)):
        try:
            id = _migrate(database, location, verify=verify)
        except Exception as error:
            database.rollback()
            if isinstance(error, Conflict) or getattr(error, "sqlstate", None) == "55P03":
                if tries_left:
                    continue
                raise Locked(
                    f"the ledger {redact(location)} cannot be upgraded while other sessions hold "
                    "its tables; try again when they have ended, a backup for instance"
                ) from None
            if isinstance(error, FiammeError):
                raise
            raise LedgerError(
                f"cannot set up the ledger {redact(location)} ({describe_error(error)}); check "
                "that this user may create and read its tables, and owns any that need an upgrade"
            ) from error
        break
    return id


def _migrate(database: Database, location: str, *, verify: bool) -> str:
    scripts, database.migrated = migrations(), False
    database.begin(write=False)
    version = _version(database, location, len(scripts))
    database.rollback()
    database.prepare_to_write(verify=verify)
    database.begin(write=version < len(scripts))
    version = _version(database, location, len(scripts))
    if version == 0:
        database.script(database.translate(_META))
        database.run("write_meta", {"name": "id", "value": os.urandom(16).hex()})
    with database.upgrading() if 0 < version < len(scripts) else nullcontext():
        for number, script in enumerate(scripts[version:], version + 1):
            database.script(database.translate(script))
            database.run("write_meta", {"name": "version", "value": str(number)})
    [(id,)] = database.run("read_meta", {"name": "id"})
    database.commit()
    database.migrated = True
    if verify:
        database.mend()
    return str(id)


def _version(database: Database, location: str, newest: int) -> int:
    if not database.is_set_up():
        return 0
    [(text,)] = database.run("read_meta", {"name": "version"})
    if int(text) > newest:
        database.refused = True
        raise Damaged(
            f"the ledger {redact(location)} is from a newer Fiamme (schema {text}; this one knows "
            f"{newest}); it was left untouched: upgrade Fiamme"
        )
    return int(text)

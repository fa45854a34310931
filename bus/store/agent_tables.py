"""The tables that an agent declares with `schema=`."""

from fiamme.bus.ledger.ledger import Ledger
from fiamme.bus.ledger.transaction import Transaction
from fiamme.protocols.errors import FiammeError, LedgerError, UsageError
from fiamme.protocols.text import describe_error
from fiamme.protocols.wire.fingerprints import fingerprint


class _SchemaFailed(LedgerError):
    pass


async def create_tables(ledger: Ledger, agent: str, schema: str) -> None:
    mark = f"schema {fingerprint(agent, schema)}"
    try:
        await ledger.write(lambda tx: _create(tx, agent, schema, mark))
    except _SchemaFailed as error:
        # A schema without IF NOT EXISTS fails at the second start, although its tables are there.
        if not await ledger.read(lambda tx: tx.value("read_meta", name=mark)):
            raise UsageError(f"the schema of agent {agent} failed; mend it: {error}") from None


def _create(tx: Transaction, agent: str, schema: str, mark: str) -> None:
    tx.lock("schema", "")  # IF NOT EXISTS fails when two writers create a table at once
    try:
        tx.database.script(schema)
    except FiammeError:
        raise
    except Exception as error:
        raise _SchemaFailed(describe_error(error)) from None
    tx.run("write_meta", name=mark, value=agent)

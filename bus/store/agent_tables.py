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

    def create(tx: Transaction) -> None:
        try:
            tx.database.script(schema)
        except FiammeError:
            raise
        except Exception as error:
            raise _SchemaFailed(describe_error(error)) from None
        tx.run("write_meta", name=mark, value=agent)

    try:
        await ledger.write(create)
    except _SchemaFailed as error:
        # A schema without IF NOT EXISTS fails at the second start, although its tables are there.
        if not await ledger.read(lambda tx: tx.value("read_meta", name=mark)):
            raise UsageError(f"the schema of agent {agent} failed; mend it: {error}") from None

"""With no worker running, leaves one task in the broker and one staged in the ledger."""

import asyncio
import sqlite3
import sys

from fiamme import Bus


async def main(ledger):
    if ledger.startswith("postgresql:"):
        import psycopg

        connection = psycopg.connect(ledger)
    else:
        connection = sqlite3.connect(ledger)
    async with Bus() as bus:
        await bus.publish("orders.new", {"id": "backlog", "customer": "Bo"}, key="B-1")
        with connection:
            connection.execute("INSERT INTO commits VALUES ('own transaction')")
            await bus.stage(connection, "notes.new", "staged")


asyncio.run(main(sys.argv[1]))

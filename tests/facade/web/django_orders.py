import asyncio
import contextlib
import os

from django.conf import settings
from django.db import connection, transaction
from psycopg.conninfo import conninfo_to_dict

from fiamme import Agent, Bus, SyncBus

ledger = os.environ["FIAMME_LEDGER"]
database = {"ENGINE": "django.db.backends.sqlite3", "NAME": ledger}
if "://" in ledger:
    options = conninfo_to_dict(ledger)
    name = options.pop("dbname")
    database = {"ENGINE": "django.db.backends.postgresql", "NAME": name, "OPTIONS": options}
settings.configure(DATABASES={"default": database}, DEBUG=True)

with SyncBus() as bus:
    with contextlib.suppress(ZeroDivisionError), transaction.atomic():
        bus.stage(connection, "orders", "dropped")
        raise ZeroDivisionError
    with transaction.atomic():
        bus.stage(connection, "orders", "kept", tenant="acme")

clerk, seen = Agent("clerk"), []


@clerk.on("orders")
async def note(order, ctx):
    seen.append((order, ctx.tenant))


async def serve():
    async with Bus() as bus:
        await bus.serve(clerk, until_idle=True)


asyncio.run(serve())
print(seen)

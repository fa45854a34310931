"""A FastAPI service that publishes a task if, and only if, its own transaction commits.

uvicorn --app-dir examples web_service:app &
curl localhost:8000/orders -H 'Idempotency-Key: 7f3a' --json '{"item": "lamp", "quantity": 2}'
"""

from contextlib import asynccontextmanager
from typing import Annotated

import aiosqlite
from fastapi import FastAPI, Header, HTTPException, Request
from pydantic import BaseModel, Field

from fiamme import Agent, Bus, Context

DATABASE = "shop.db"  # holds the shop's tables and the ledger, so one transaction covers both
SCHEMA = """
    CREATE TABLE IF NOT EXISTS stock (item text PRIMARY KEY, quantity integer NOT NULL);
    CREATE TABLE IF NOT EXISTS orders (key text PRIMARY KEY, body text NOT NULL, session text);
    CREATE TABLE IF NOT EXISTS parcels (session text, item text, quantity integer);
    INSERT OR IGNORE INTO stock VALUES ('lamp', 10);
"""


class Order(BaseModel):
    item: str = Field(max_length=100)
    quantity: int = Field(gt=0, le=1000)


packer = Agent("packer", schema=SCHEMA)


@packer.on("orders.placed")
async def pack(order: Order, ctx: Context) -> None:
    parcel = {"session": ctx.session, **order.model_dump()}
    ctx.db.stage("INSERT INTO parcels VALUES (:session, :item, :quantity)", parcel)


@asynccontextmanager
async def lifespan(app: FastAPI):
    async with Bus(ledger=DATABASE) as bus, bus.running(packer):
        app.state.bus = bus
        yield


app = FastAPI(lifespan=lifespan)


@app.post("/orders", status_code=202)
async def place(
    order: Order,
    request: Request,
    key: Annotated[str, Header(alias="Idempotency-Key", min_length=1, max_length=255)],
) -> dict[str, str]:
    body = order.model_dump_json()
    async with aiosqlite.connect(DATABASE, timeout=30) as db:  # closing without a commit rolls back
        await db.execute("BEGIN IMMEDIATE")
        earlier = await db.execute_fetchall("SELECT body, session FROM orders WHERE key = ?", [key])
        for earlier_body, session in earlier:
            if earlier_body != body:
                raise HTTPException(422, "this Idempotency-Key was used for another order")
            return {"session": session}

        receipt = await request.app.state.bus.stage(db, "orders.placed", order, key=key)
        await db.execute("INSERT INTO orders VALUES (?, ?, ?)", [key, body, receipt.session])
        taken = await db.execute(
            "UPDATE stock SET quantity = quantity - :quantity "
            "WHERE item = :item AND quantity >= :quantity",
            order.model_dump(),
        )
        if not taken.rowcount:
            raise HTTPException(409, "out of stock")  # and the staged task is never sent
        await db.commit()
    return {"session": receipt.session}

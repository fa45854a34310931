"""A support desk. A ticket's answer streams to a web page, and a large refund waits for approval.

    uvicorn --app-dir examples/support_desk desk:app

Then open http://127.0.0.1:8000. Stop the server at any point, and start it again.
The routes ask for no login, so add your own before anyone else can reach them.
"""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Annotated

from fastapi import Body, FastAPI, Header, Request
from fastapi.responses import FileResponse
from fastapi.sse import EventSourceResponse, ServerSentEvent
from pydantic import BaseModel, Field

from fiamme import Agent, Bus, Context, NoAnswer

LARGE_REFUND = 100
REFUNDS = Path("refunds.txt")  # stands in for a payment provider


class Ticket(BaseModel):
    id: str = Field(pattern=r"^[\w-]{1,64}$")
    text: str = Field(max_length=2000)
    refund: int = Field(0, ge=0)


desk = Agent("desk")


@desk.on("tickets.new")
async def answer(ticket: Ticket, ctx: Context) -> None:
    async def say(text: str) -> None:
        for word in text.split():  # a model's stream would go here
            ctx.emit(word + " ")
            await asyncio.sleep(0.05)

    await ctx.step("greet", say, f"Thank you for writing. We are sorry about this: {ticket.text}")
    if not ticket.refund:
        return
    approved = True
    if ticket.refund > LARGE_REFUND:
        try:
            approved = await ctx.wait("refund", ticket.id, ask=ticket, returns=bool, timeout="3d")
        except NoAnswer:
            approved = False
    if approved:
        await ctx.effect("refund", pay_back, ticket, key=ticket.id, check=was_paid_back)
        await ctx.step("confirm", say, f"We have refunded {ticket.refund}.")
    else:
        await ctx.step("decline", say, "We cannot refund this.")


def pay_back(ticket: Ticket) -> bool:
    with REFUNDS.open("a", encoding="utf-8") as file:
        print(ticket.id, file=file)
    return True


def was_paid_back(ticket: Ticket) -> bool | None:
    return (REFUNDS.exists() and ticket.id in REFUNDS.read_text("utf-8").split()) or None


@asynccontextmanager
async def lifespan(app: FastAPI) -> AsyncIterator[dict[str, Bus]]:
    async with Bus() as bus, bus.running(desk):
        yield {"bus": bus}


app = FastAPI(lifespan=lifespan)


@app.get("/")
def page() -> FileResponse:
    return FileResponse(Path(__file__).with_name("desk.html"))


@app.post("/tickets", status_code=202)
async def submit(ticket: Ticket, request: Request) -> dict[str, str]:
    receipt = await request.state.bus.publish("tickets.new", ticket, key=ticket.id)
    return {"session": receipt.session}


@app.get("/answers/{session}", response_class=EventSourceResponse)
async def follow(
    session: str, request: Request, last_event_id: Annotated[str | None, Header()] = None
) -> AsyncIterator[ServerSentEvent]:
    """The stream ends while the ticket waits. The browser then comes back with its last id."""
    bus: Bus = request.state.bus
    async for chunk in bus.stream(session, after=last_event_id):
        data = {"part": chunk.part, "reset": chunk.reset, "text": chunk.data}
        yield ServerSentEvent(data=data, id=chunk.cursor, retry=1000)
        last_event_id = chunk.cursor
    if info := await bus.session(session):
        yield ServerSentEvent(event="state", data=info.state, id=last_event_id, retry=1000)


@app.get("/approvals")
async def approvals(request: Request) -> list[Ticket]:
    return [wait.ask for wait in await request.state.bus.waits() if wait.name == "refund"]


@app.post("/approvals/{ticket}")
async def decide(ticket: str, approved: Annotated[bool, Body()], request: Request) -> bool:
    """False if someone else had already decided."""
    return not (await request.state.bus.signal("refund", ticket, approved)).duplicate

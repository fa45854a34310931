"""The demo's agents. They run in its folder, where three files stand in for the outside world."""

import asyncio
import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

import msgspec

from fiamme.agents.agent import Agent
from fiamme.agents.context.context import Context

BLOG, BILL, BANK = "blog.txt", "model-bill.txt", "refunds.txt"
TO_BE_KILLED = "FIAMME_DEMO_TO_BE_KILLED"
AT_CRASH_POINT = "kill me now"


class Article(msgspec.Struct):
    title: str
    text: str = ""


@asynccontextmanager
async def exit_with_the_demo() -> AsyncIterator[None]:
    """Exit when standard input closes. The demo holds its other end until the demo ends."""
    asyncio.get_running_loop().add_reader(0, os._exit, 1)
    yield


writer, reviewer, publisher, clerk, alice, bob = (
    Agent(name, lifespan=exit_with_the_demo)
    for name in ("writer", "reviewer", "publisher", "clerk", "alice", "bob")
)


@writer.on("articles.draft")
async def draft(article: Article, ctx: Context) -> None:
    text = await ctx.step("write", ask_model, article.title)
    await crash_point()
    ctx.publish("articles.review", Article(article.title, text))


@reviewer.on("articles.review")
async def review(article: Article, ctx: Context) -> None:
    ctx.publish("articles.ready", article)


@publisher.on("articles.ready")
async def post(article: Article, ctx: Context) -> None:
    await ctx.effect("post", post_to_blog, article, check=find_on_blog)


@clerk.on("refunds.requested")
async def refund(order: int, ctx: Context) -> None:
    if await ctx.wait("approval", order, ask=f"Refund order {order}?", returns=bool):
        await ctx.effect("refund", _append, BANK, str(order), key=str(order))


@alice.on("chat.alice")
async def thank_bob(message: str, ctx: Context) -> None:
    ctx.publish("chat.bob", "Thank you, Bob!")


@bob.on("chat.bob")
async def thank_alice(message: str, ctx: Context) -> None:
    ctx.publish("chat.alice", "No, thank you, Alice!")


def ask_model(title: str) -> str:
    _append(BILL, title)
    return "Know when."


async def post_to_blog(article: Article) -> str | None:
    _append(BLOG, article.title)
    await crash_point()
    return find_on_blog(article)


def find_on_blog(article: Article) -> str | None:
    titles = lines_of(Path(BLOG))
    return f"/posts/{titles.index(article.title) + 1}" if article.title in titles else None


async def crash_point() -> None:
    """If the demo will kill this process, tell the demo and wait."""
    if os.environ.get(TO_BE_KILLED):
        print(AT_CRASH_POINT, flush=True)
        await asyncio.Event().wait()


def lines_of(file: Path) -> list[str]:
    return file.read_text("utf-8").splitlines() if file.exists() else []


def _append(name: str, line: str) -> None:
    with open(name, "a", encoding="utf-8") as file:
        print(line, file=file)

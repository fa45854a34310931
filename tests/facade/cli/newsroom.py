"""Agents for the command-line tests."""

import logging
from pathlib import Path

from opentelemetry import trace

from fiamme import Agent, Reject

writer, publisher, echo = Agent("writer"), Agent("publisher"), Agent("echo")


@writer.on("articles.draft")
async def draft(article: dict, ctx):
    with trace.get_tracer("newsroom").start_as_current_span("think"):
        logging.getLogger("newsroom").info("drafting", extra={"admin": "night"})
    text = await ctx.step("write", lambda: "words")
    ctx.spend(tokens=7, cost=0.25)
    if article.get("flaky") and ctx.attempt == 1:
        raise ConnectionError("the model hung up")
    ctx.publish("articles.ready", article | {"text": text})
    return {"drafted": article["title"]}


@publisher.on("articles.ready")
async def post(article: dict, ctx):
    if article.get("embargo") and not Path("lifted").exists():
        raise Reject("under embargo")

    def send():
        if article.get("cut") and not Path("lifted").exists():
            raise TimeoutError("no reply from the blog")
        return {"url": "/posts/1"}

    await ctx.effect("post", send, key=article["title"])
    ctx.publish("articles.posted", article["title"])


@echo.on("chat")
async def answer(line: str, ctx):
    ctx.publish("chat", line)

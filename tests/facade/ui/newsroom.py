"""Agents that get into each kind of trouble, and a record of what they did."""

import asyncio

from fiamme import Agent, Context, Reject

INTENT = "Write a report on solar power for homes"


def by_keyword(texts):
    return [[float("solar" in text), float("solar" not in text)] for text in texts]


class Newsroom:
    def __init__(self):
        self.posts, self.invoices = [], []
        self.blog_is_up = self.bank_is_up = False
        self.may_finish = asyncio.Event()
        self.agents = [self._writer(), self._editor(), self._publisher(), self._billing()]

    def _writer(self):
        writer = Agent("writer")

        @writer.on("articles.draft")
        async def draft(article: dict, ctx: Context):
            await ctx.step("write", _write, article["title"])
            ctx.spend(tokens=900, cost=0.004)
            if article.get("slow"):
                await self.may_finish.wait()
            ctx.publish("articles.review", article)

        return writer

    def _editor(self):
        editor = Agent("editor")

        @editor.on("articles.review")
        async def review(article: dict, ctx: Context):
            ctx.publish("articles.draft" if article.get("hopeless") else "articles.ready", article)

        return editor

    def _publisher(self):
        publisher = Agent("publisher")

        def post(title):
            self.posts.append(title)
            if title.startswith("Late") and not self.blog_is_up:
                raise TimeoutError("the blog did not answer")

        @publisher.on("articles.ready")
        async def publish(article: dict, ctx: Context):
            await ctx.effect("post", post, article["title"])

        return publisher

    def _billing(self):
        billing = Agent("billing")

        @billing.on("invoices.*")
        async def bill(text: str, ctx: Context):
            if not self.bank_is_up:
                raise Reject(f"the bank refused {text}")
            self.invoices.append(text)

        return billing


async def _write(title: str) -> str:
    return f"All about {title}"


def wanderer():
    """Strays from INTENT after its third message, and never returns. It pins only at hop 1."""
    agent = Agent("researcher", embed=by_keyword)

    @agent.on("notes")
    async def note(text: str, ctx: Context):
        if ctx.hop == 1:
            ctx.pin([{"role": "user", "content": text}], every=1)
            if ctx.attempt == 1:
                raise ConnectionError("the model hung up")
        topic = (
            "solar panels and their prices" if ctx.hop < 3 else "recipes with guanciale and eggs"
        )
        ctx.publish("notes", f"Some thoughts about {topic}, part {ctx.hop}", progress=True)

    return agent

"""One article a night, however often the job is triggered and wherever it crashes.

    fiamme run examples/night_shift.py &
    fiamme publish articles.draft '{"title": "On stopping"}' --period day   # five times
    fiamme outputs

The model is a stand-in, and the blog is the file blog.jsonl, or the one that BLOG_FILE names.
Replicas on several hosts would each have their own file, where a real blog is shared.
"""

import asyncio
import os
from pathlib import Path

import msgspec

from fiamme import Agent, Context, Reject


class Article(msgspec.Struct):
    title: str
    text: str = ""


writer, reviewer, publisher = Agent("writer"), Agent("reviewer"), Agent("publisher")


@writer.on("articles.draft")
async def draft(article: Article, ctx: Context) -> None:
    text = await ctx.step("write", ask_model, article.title)  # a retry gets the stored text
    ctx.publish("articles.review", Article(article.title, text))  # leaves if this handler commits


@reviewer.on("articles.review")
async def review(article: Article, ctx: Context) -> None:
    if not article.title.strip():
        raise Reject("the article has no title")  # held for a person: see `fiamme incidents`
    ctx.publish("articles.ready", article)


@publisher.on("articles.ready")
async def post(article: Article, ctx: Context) -> None:
    # If this process dies in mid-post, the next one asks the blog before it posts again.
    url = await ctx.effect("post", post_to_blog, article, ctx.session, check=find_on_blog)
    print(f"{article.title!r} is at {url}")


async def ask_model(title: str) -> str:
    await asyncio.sleep(0.2)
    return f"Much has been said about “{title}”, and once is enough."


def post_to_blog(article: Article, reference: str) -> str:
    """The reference tells tonight's post from an older one with the same title."""
    url = f"/posts/{reference[:12]}"
    entry = {"reference": reference, "url": url, "title": article.title, "text": article.text}
    with blog().open("ab") as file:
        file.write(msgspec.json.encode(entry) + b"\n")
    return url


def find_on_blog(article: Article, reference: str) -> str | None:
    entries = map(msgspec.json.decode, blog().read_bytes().splitlines()) if blog().exists() else ()
    return next((entry["url"] for entry in entries if entry["reference"] == reference), None)


def blog() -> Path:
    return Path(os.environ.get("BLOG_FILE", "blog.jsonl"))

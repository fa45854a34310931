"""The names that a Python sample may use without defining them."""

from dataclasses import dataclass, field

from fiamme import Agent, Bus, Context


@dataclass
class Article:
    title: str
    text: str = ""


@dataclass
class Order:
    id: int
    item: str


@dataclass
class Turn:
    messages: list[dict] = field(default_factory=list)


def ask_model(prompt: object) -> str:
    return "A few words."


def act(*arguments: object) -> str:
    return "done"


def names():
    question = Turn([{"role": "user", "content": "What does solar power cost?"}])
    return {
        **{known.__name__: known for known in (Agent, Bus, Context, Article, Order, Turn)},
        **{name: Agent(name) for name in ("researcher", "writer", "publisher")},
        **dict.fromkeys(("charge_card", "publish", "send_email"), act),
        **dict.fromkeys(("article", "draft"), Article("On stopping")),
        **dict.fromkeys(("job", "order", "request"), Order(1, "teapot")),
        "ask_model": ask_model,
        "question": question,
        "cursor": "c1",
        "score": 2,
        "best": 1,
    }

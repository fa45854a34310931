"""The handler that the tests run agents in, and the usual things to ask of it."""

import secrets

import pytest

from fiamme import Agent, TaskFailed

from .model_server import Reply


class Desk:
    """An agent whose handler calls `run`, and fails after it in its first `failures` attempts."""

    def __init__(self, run, failures=0, version="1"):
        self.agent, self.answers = Agent("desk", version=version), []

        @self.agent.on("tickets")
        async def settle(ticket: str, ctx):
            self.answers.append(await run(ticket))
            if len(self.answers) <= failures:
                raise OSError("the disk hiccuped")
            return self.answers[-1]


def refunding(asked):
    """Refunds the order that starts the prompt. No two of its answers are the same."""
    if not asked.results:
        return Reply(calls=[("refund", {"order": asked.prompt.split()[0]})])
    return Reply(f"Done: {'; '.join(asked.results)} ({secrets.token_hex(4)})")


async def settle(bus, ticket="A17", **options):
    """Returns the answer, and the finished session."""
    receipt = await bus.publish("tickets", ticket, key="1", **options)
    return await bus.result(receipt.session, timeout="100s"), await bus.session(receipt.session)


async def held(bus, kind, ticket="A17", **options):
    with pytest.raises(TaskFailed, match=kind):
        await settle(bus, ticket, **options)
    [incident] = await bus.incidents()
    assert incident.kind == kind
    return incident

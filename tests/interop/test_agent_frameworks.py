"""The framework examples as they are written, with a stand-in for OpenAI on loopback."""

import subprocess
import sys

import pytest

from fiamme import Agent
from tests.facade.integrations.model_server import ModelServer, Reply

pytestmark = pytest.mark.once_only


def refunding(asked):
    if asked.body.get("tools") and not asked.results:
        return Reply(calls=[("refund", {"order": "A-17"})])
    return Reply("We are sorry.")


@pytest.mark.parametrize(
    ("name", "refunds"),
    [("pydantic_ai_agent", 1), ("langchain_agent", 1), ("openai_agent", 1), ("plain_client", 0)],
)
async def test_a_retry_repeats_no_model_call_and_no_tool(
    name, refunds, example, open_bus, monkeypatch, capsys
):
    with ModelServer() as model:
        model.script = refunding
        monkeypatch.setenv("OPENAI_API_KEY", "none")
        monkeypatch.setenv("OPENAI_BASE_URL", f"{model.url}/v1")
        monkeypatch.delenv("OPENAI_API_BASE", raising=False)
        module, agent = example(f"{name}.py"), Agent("support")

        @agent.on("tickets.new")
        async def unlucky(ticket: str, ctx):
            answer = await module.settle(ticket)
            if ctx.attempt == 1:
                raise OSError("the disk hiccuped")
            return answer

        async with open_bus(loops={"max_cost": 1}) as bus, bus.running(agent):
            assert await bus.request("tickets.new", "Order A-17 came broken.") == "We are sorry."
    assert len(model.asked) == 1 + refunds
    assert capsys.readouterr().out.count("Refunding A-17") == refunds


def test_fiamme_imports_no_framework():
    program = """
import sys, fiamme, fiamme.integrations, fiamme.integrations.core.models
[getattr(fiamme, name) for name in fiamme.__all__]
print(*{name.partition(".")[0] for name in sys.modules})
"""
    loaded = set(subprocess.check_output([sys.executable, "-c", program], text=True).split())
    frameworks = {"agents", "anthropic", "langchain_core", "openai", "pydantic_ai", "pydantic"}
    assert "nats" in loaded and not loaded & {*frameworks, "genai_prices", "httpx2"}

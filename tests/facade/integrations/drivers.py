"""The same agent, written with each framework. A driver returns `async run(prompt) -> str`."""

import json
import ssl
from contextlib import AsyncExitStack
from dataclasses import dataclass, field

import agents
import anthropic
import httpx2
import openai
import pydantic_ai
from agents.mcp import MCPServerStreamableHttp
from langchain.agents import create_agent
from langchain_core.messages import AIMessageChunk
from langchain_core.tools import StructuredTool
from langchain_openai import ChatOpenAI
from mcp import Client
from pydantic_ai.mcp import MCPToolset
from pydantic_ai.models.anthropic import AnthropicModel
from pydantic_ai.models.openai import OpenAIChatModel, OpenAIResponsesModel
from pydantic_ai.providers.anthropic import AnthropicProvider
from pydantic_ai.providers.openai import OpenAIProvider

from fiamme.integrations import http, langchain, openai_agents
from fiamme.integrations.pydantic_ai import Durable

API_KEY, HEADER = "sk-a-secret-key", "a-secret-header"
TLS = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)  # loading certificates for each client is slow
agents.set_tracing_disabled(True)


@dataclass
class Spec:
    url: str
    api: str
    tools: list = field(default_factory=list)
    """Async functions."""
    options: dict = field(default_factory=dict)
    """For the adapter."""
    stream: bool = False
    approve: tuple = ()
    mcp: str | None = None
    model_name: str | None = None
    retries: int = 2

    @property
    def model(self):
        return self.model_name or ("claude-haiku-4-5" if self.api == "messages" else "gpt-4o")

    def sdk(self, http_client=None):
        options = {"api_key": API_KEY, "default_headers": {"x-extra": HEADER}}
        options |= {"max_retries": self.retries}
        options["http_client"] = http_client or httpx2.AsyncClient(verify=TLS, trust_env=False)
        if self.api == "messages":
            return anthropic.AsyncAnthropic(base_url=self.url, **options)
        return openai.AsyncOpenAI(base_url=f"{self.url}/v1", **options)

    def pydantic_model(self):
        if self.api == "messages":
            provider = AnthropicProvider(anthropic_client=self.sdk())
            return AnthropicModel(self.model, provider=provider, settings={"max_tokens": 200})
        kind = OpenAIChatModel if self.api == "chat" else OpenAIResponsesModel
        provider = OpenAIProvider(openai_client=self.sdk())
        return kind(self.model, provider=provider, settings={"max_tokens": 200})

    def langchain_model(self):
        sdk = self.sdk()
        return ChatOpenAI(
            model=self.model,
            api_key=API_KEY,
            base_url=f"{self.url}/v1",
            root_async_client=sdk,
            async_client=sdk.chat.completions,
            use_responses_api=self.api == "responses",
            max_tokens=200,
        )

    def openai_model(self):
        is_chat = self.api == "chat"
        kind = agents.OpenAIChatCompletionsModel if is_chat else agents.OpenAIResponsesModel
        return kind(self.model, self.sdk())


def with_pydantic_ai(spec):
    agent = pydantic_ai.Agent(
        spec.pydantic_model(),
        tools=[
            pydantic_ai.Tool(f, requires_approval=f.__name__ in spec.approve) for f in spec.tools
        ],
        toolsets=[MCPToolset(spec.mcp)] if spec.mcp else [],
        capabilities=[Durable(**spec.options)],
    )

    async def run(prompt):
        limits = pydantic_ai.UsageLimits(request_limit=None)
        if not spec.stream:
            return (await agent.run(prompt, usage_limits=limits)).output
        async with agent.run_stream(prompt, usage_limits=limits) as result:
            return [text async for text in result.stream_text(debounce_by=None)][-1]

    return run


def with_langchain(spec):
    def make(*more):
        tools = [
            StructuredTool.from_function(coroutine=f, description="A tool") for f in spec.tools
        ]
        middleware = [langchain.Durable(approve=spec.approve, **spec.options)]
        return create_agent(spec.langchain_model(), [*tools, *more], middleware=middleware)

    async def ask(agent, prompt):
        question = {"messages": [{"role": "user", "content": prompt}]}
        if not spec.stream:
            return str((await agent.ainvoke(question))["messages"][-1].text)
        chunks = [chunk async for chunk, _ in agent.astream(question, stream_mode="messages")]
        return "".join(chunk.text for chunk in chunks if isinstance(chunk, AIMessageChunk))

    async def run_with_mcp(prompt):
        async with Client(spec.mcp) as server:

            def adapted(tool):
                async def call(**arguments):
                    return (await server.call_tool(tool.name, arguments)).content[0].text

                return StructuredTool(name=tool.name, args_schema=tool.input_schema, coroutine=call)

            return await ask(make(*map(adapted, (await server.list_tools()).tools)), prompt)

    agent = make()
    return run_with_mcp if spec.mcp else lambda prompt: ask(agent, prompt)


def with_openai_agents(spec):
    tools = [agents.function_tool(f, needs_approval=f.__name__ in spec.approve) for f in spec.tools]
    settings = agents.ModelSettings(max_tokens=200)
    plain = agents.Agent("helper", model=spec.openai_model(), tools=tools, model_settings=settings)
    agent = openai_agents.durable(plain, **spec.options)

    async def run(prompt):
        async with AsyncExitStack() as stack:
            used = agent
            if spec.mcp:
                server = await stack.enter_async_context(MCPServerStreamableHttp({"url": spec.mcp}))
                used = agent.clone(mcp_servers=[server])
            if not spec.stream:
                return (await agents.Runner.run(used, prompt, max_turns=200)).final_output
            result = agents.Runner.run_streamed(used, prompt, max_turns=200)
            raw = [e.data async for e in result.stream_events() if e.type == "raw_response_event"]
            return "".join(e.delta for e in raw if e.type == "response.output_text.delta")

    return run


def with_plain_client(spec):
    """A hand-written loop. Its tools are plain calls, which the client does not see."""
    sdk = spec.sdk(http.client(verify=TLS, trust_env=False, **spec.options))
    tools = {f.__name__: f for f in spec.tools}

    async def chat(messages):
        ask = {"model": spec.model, "messages": messages, "max_tokens": 200}
        if spec.stream:
            async with sdk.chat.completions.stream(**ask) as stream:
                assert all([e.chunk.choices async for e in stream if e.type == "chunk"])
                answer = stream.current_completion_snapshot.choices[0].message
        else:
            answer = (await sdk.chat.completions.create(**ask)).choices[0].message
        messages.append(answer.to_dict())
        for call in answer.tool_calls or ():
            result = await tools[call.function.name](**json.loads(call.function.arguments))
            messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
        return answer.content

    async def responses(messages):
        ask = {"model": spec.model, "input": messages, "max_output_tokens": 200}
        if spec.stream:
            async with sdk.responses.stream(**ask) as stream:
                answer = await stream.get_final_response()
        else:
            answer = await sdk.responses.create(**ask)
        messages += [item.to_dict() for item in answer.output]
        for call in (item for item in answer.output if item.type == "function_call"):
            result = await tools[call.name](**json.loads(call.arguments))
            messages.append(
                {"type": "function_call_output", "call_id": call.call_id, "output": result}
            )
        return answer.output_text

    async def messages(messages):
        ask = {"model": spec.model, "messages": messages, "max_tokens": 200}
        if spec.stream:
            async with sdk.messages.stream(**ask) as stream:
                answer = await stream.get_final_message()
        else:
            answer = await sdk.messages.create(**ask)
        messages.append({"role": "assistant", "content": answer.content})
        for call in (block for block in answer.content if block.type == "tool_use"):
            result = await tools[call.name](**call.input)
            block = {"type": "tool_result", "tool_use_id": call.id, "content": result}
            messages.append({"role": "user", "content": [block]})
        return "".join(block.text for block in answer.content if block.type == "text")

    async def run(prompt):
        history = [{"role": "user", "content": prompt}]
        turn = {"chat": chat, "responses": responses, "messages": messages}[spec.api]
        while not (text := await turn(history)):
            pass
        return text

    return run


DRIVERS = {
    "pydantic_ai": with_pydantic_ai,
    "langchain": with_langchain,
    "openai_agents": with_openai_agents,
    "http": with_plain_client,
}
FRAMEWORKS = ["pydantic_ai-messages", "langchain-chat", "openai_agents-responses"]
ADAPTERS = [*FRAMEWORKS, "http-chat"]
EVERY_API = [
    *ADAPTERS,
    *("pydantic_ai-chat", "pydantic_ai-responses", "langchain-responses", "openai_agents-chat"),
    *("http-responses", "http-messages"),
]


def build(adapter, url, **spec):
    name, api = adapter.split("-")
    return DRIVERS[name](Spec(url, api, **spec))

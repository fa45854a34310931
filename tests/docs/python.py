"""A page's Python samples, run in one module and on a real broker."""

import ast
import asyncio
import inspect
import re
from datetime import datetime

import msgspec.inspect as kinds

from fiamme import Agent, Incident
from fiamme.agents.agent import spec_of
from fiamme.protocols.codec.signatures import payload_type

from . import preamble


class Interpreter:
    def __init__(self, module, fixture):
        self._names, self._fixture = vars(module), fixture
        self._names.update(preamble.names())

    def define(self, block):
        """Make a file's names known to later samples. The page's commands run its handlers."""
        exec(_compile(block), self._names)

    def run(self, block):
        code = _compile(block)
        if "ctx" in code.co_names:
            # Only a crash makes an effect ask its check.
            asyncio.run(self._in_a_handler(code, crash="check=" in block.text))
        elif code.co_flags & inspect.CO_COROUTINE:
            asyncio.run(self._with_a_bus(code))
        else:
            exec(code, self._names)
        if handlers := [
            handler
            for agent in self._agents()
            for handler in spec_of(agent).handlers.values()
            if _is_from(block, handler.function)
        ]:
            asyncio.run(self._send_to(handlers))
        for name, test in list(self._names.items()):
            if name.startswith("test_") and _is_from(block, test):
                result = test(*map(self._fixture, inspect.signature(test).parameters))
                if inspect.iscoroutine(result):
                    asyncio.run(result)

    def _agents(self):
        return {
            each
            for each in self._names.values()
            if isinstance(each, Agent) and spec_of(each).handlers
        }

    def _harness(self, *more, **options):
        return self._fixture("fiamme_harness")(*self._agents(), *more, **options)

    async def _evaluate(self, code, **given):
        self._names.update(given)
        if inspect.iscoroutine(result := eval(code, self._names)):
            await result

    async def _in_a_handler(self, code, *, crash):
        async def handle(_, ctx):
            await self._evaluate(code, ctx=ctx)
            return True

        async with self._harness(_reader(handle), crash=crash) as harness:
            await harness.publish("manual.sample", intent="Try a sample")
            await _settle(harness)
            assert self._names.pop("ctx", None), "the sample did not run"

    async def _with_a_bus(self, code):
        async def idle(_): ...

        async with self._harness(_reader(idle)) as harness:
            await self._evaluate(code, bus=harness.bus)
            await _settle(harness)

    async def _send_to(self, handlers):
        waiting = {handler.pattern for handler in handlers}
        functions = [handler.function for handler in handlers]

        def watched(handler, function):
            async def watch(*arguments):
                result = await function(*arguments)
                waiting.discard(handler.pattern)
                return result

            return watch

        for handler, function in zip(handlers, functions, strict=True):
            handler.function = watched(handler, function)
        async with self._harness() as harness:
            for handler, function in zip(handlers, functions, strict=True):
                annotation = payload_type(function, self._names)
                if handler.schedule:
                    await harness.tick(handler.function)
                elif annotation is Incident:
                    await _cause_an_incident(harness, self._agents())
                else:
                    subject = re.sub(r"[*>]", "any", handler.pattern)
                    payload = _example(kinds.type_info(annotation))
                    await harness.publish(subject, payload, intent="Try a sample")
            await _settle(harness)
        for handler, function in zip(handlers, functions, strict=True):
            handler.function = function
        assert not waiting, f"the handlers of {waiting} did not finish"


def _compile(block):
    source = "\n" * (block.line - 1) + block.text  # so that tracebacks point into the page
    assert not re.search(r"\b(nats|tls|postgres(ql)?)://", source), "it names a server"
    return compile(source, str(block.page), "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)


def _is_from(block, function):
    code = getattr(function, "__code__", None)
    return code and code.co_filename == str(block.page) and code.co_firstlineno >= block.line


def _reader(handler):
    agent = Agent("reader")
    agent.on("manual.sample", attempts=1)(handler)
    return agent


async def _settle(harness):
    await harness.settle()
    for incident in await harness.incidents():
        raise AssertionError(f"{incident.reason}\n{incident.evidence.get('traceback', '')}")


async def _cause_an_incident(harness, agents):
    """Invalid UTF-8 decodes as nothing but bytes."""
    patterns = (pattern for agent in agents for pattern in spec_of(agent).handlers)
    subject = min(pattern for pattern in patterns if not pattern.startswith("fiamme."))
    receipt = await harness.publish(re.sub(r"[*>]", "any", subject), b"\xff")
    await harness.settle()
    await harness.bus.cancel(receipt.session)


def _example(kind):
    match kind:
        case kinds.StructType() | kinds.DataclassType():
            return {field.encode_name: _example(field.type) for field in kind.fields}
        case kinds.ListType():
            return [_example(kind.item_type)]
        case kinds.UnionType():
            return _example(kind.types[0])
        case kinds.IntType() | kinds.FloatType():
            return 1
        case kinds.BoolType():
            return True
        case kinds.DateTimeType():
            return datetime.now()
        case kinds.StrType():
            return "teapot"
        case kinds.DictType() | kinds.AnyType():
            return {"id": 1, "item": "teapot", "role": "user", "content": "A teapot, please"}
    raise NotImplementedError(f"teach _example to make a {kind}")

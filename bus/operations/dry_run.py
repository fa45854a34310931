"""The doctor's dry run of an agent's start. It deletes each stream and consumer that it creates.

The server does not report most of its limits, so the only way to find them is to meet them.
"""

import asyncio
import os
from contextlib import AsyncExitStack
from itertools import chain

from fiamme.bus.broker.bindings import bindings
from fiamme.bus.broker.broker import Broker
from fiamme.bus.broker.client import Refused
from fiamme.bus.broker.consumer import PullConsumer
from fiamme.bus.broker.jetstream import TOO_MANY_CONSUMERS, ApiError, Json
from fiamme.bus.broker.plain import own_subjects
from fiamme.protocols.errors import BrokerError
from fiamme.protocols.settings.rules import Rules
from fiamme.protocols.subjects import overlaps

from .findings import Finding, from_sentence

DELIVERY_SECONDS = 5.0
WORKER_SUBSCRIPTIONS = 2  # for verdicts and notices, beside one for each consumer
FEWEST_CONSUMERS = 2  # for notices, and for one handler


async def dry_run(broker: Broker, rules: Rules) -> list[Finding]:
    """`rules` are those that an agent would put in force."""
    warnings = []
    for rule in rules.active_plain():
        if rule.stream:
            await broker.streams.plain.check(rule)
            if full := await _full_of_consumers(broker, rule.stream):
                warnings.append(from_sentence("start", "warning", full))
    return warnings + await _try_start(broker, rules)


async def _try_start(broker: Broker, rules: Rules) -> list[Finding]:
    try:
        await _check_overlap(broker, rules)
        async with AsyncExitStack() as stack:
            stream, subject = await _try_streams(broker, rules, stack)
            is_new = stream != broker.names.control_stream
            for _ in range(FEWEST_CONSUMERS if is_new else 1):
                await _try_delivery(broker, stream, subject, stack)
    except Refused as error:
        if "permissions" not in str(error):
            raise
        return [from_sentence("start", "warning", f"an agent's start was not tried: {error}")]
    except ApiError as error:
        if error.code != TOO_MANY_CONSUMERS:
            raise
        return [from_sentence("start", "warning", f"no further agent can start: {error}")]
    await _try_subscriptions(broker)
    return [Finding("start", "ok", "streams can be made, and a test message was delivered")]


async def _full_of_consumers(broker: Broker, stream: str) -> str | None:
    """A user's stream gets no trial consumer, so its limit is read instead."""
    info = await broker.jetstream.stream_info(stream)
    if info and 0 < (most := info["config"]["max_consumers"]) <= info["state"]["consumer_count"]:
        return (
            f"no further handler can start on the stream {stream}, which has all the {most} "
            "consumers that it allows; raise its max_consumers"
        )
    return None


async def _check_overlap(broker: Broker, rules: Rules) -> None:
    ours = {config["name"]: config["subjects"] for config in broker.streams.configs(rules)}
    for config in await broker.jetstream.streams(chain(*ours.values())):
        theirs = () if config["name"] in ours else config.get("subjects") or ()
        for name, subjects in ours.items():
            if any(overlaps(a, b) for a in subjects for b in theirs):
                if name == broker.names.plain_stream:
                    raise await broker.streams.plain.explain_overlap(own_subjects(rules))
                raise BrokerError(
                    f"the stream {config['name']} has subjects that {name} needs; "
                    "choose another namespace"
                )


async def _try_streams(broker: Broker, rules: Rules, stack: AsyncExitStack) -> tuple[str, str]:
    """Create a stand-in for each stream that is missing, or whose window would grow.

    Returns a stream and a subject for the test message.
    """
    names, jetstream, token = broker.names, broker.jetstream, f"doctor-{os.urandom(4).hex()}"
    target = names.control_stream, f"{names.internal}answer.{token}"
    for number, wanted in enumerate(broker.streams.configs(rules)):
        info = await jetstream.stream_info(wanted["name"])
        if info and info["config"]["duplicate_window"] >= wanted["duplicate_window"]:
            continue
        name, subject = f"{names.stream(token)}-{number}", f"{names.internal}{token}.{number}"
        config: Json = wanted | {"name": name, "subjects": [subject], "no_ack": False}
        stack.push_async_callback(jetstream.delete_stream, name)
        try:
            await jetstream.call(f"STREAM.CREATE.{name}", config)
        except ApiError as error:
            raise BrokerError(str(error).replace(name, wanted["name"])) from None
        target = name, subject
    return target


async def _try_delivery(broker: Broker, stream: str, subject: str, stack: AsyncExitStack) -> None:
    delivered = asyncio.Event()
    consumer = PullConsumer(
        broker.jetstream,
        broker.streams,
        stream=stream,
        consumer=f"doctor-{os.urandom(4).hex()}",
        filter=subject,
        credit=lambda: 0 if delivered.is_set() else 512,
        receive=lambda _: delivered.set(),
    )
    stack.push_async_callback(broker.jetstream.delete_consumer, stream, consumer.consumer)
    stack.callback(consumer.close)
    await consumer.start()
    [reply] = await broker.connection.request([(subject, None, b"")])
    try:
        await asyncio.wait_for(delivered.wait(), DELIVERY_SECONDS)
    except TimeoutError:
        answer = reply.body.decode(errors="replace") if reply else "no answer"
        raise BrokerError(
            f"a test message was not delivered (the broker said: {answer}); check the account's "
            "limits, and the warnings above"
        ) from None


async def _try_subscriptions(broker: Broker) -> None:
    """As many as the largest known agent needs, if it runs in a process of its own."""
    connection, names, rules = broker.connection, broker.names, broker.streams.rules
    counts = [
        sum(len(bindings(names, rules, agent, pattern)) for pattern in agent.patterns)
        for agent in await broker.streams.registry.agents()
    ]
    numbers = [
        connection.subscribe(connection.new_inbox(), lambda *_: None)
        for _ in range(max(counts, default=1) + WORKER_SUBSCRIPTIONS)
    ]
    try:
        await connection.confirm(numbers[-1])
    finally:
        for number in numbers:
            connection.unsubscribe(number)

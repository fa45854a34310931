"""The broker's side of a trial: loading tasks, and counting and timing what was stored."""

import asyncio
import json
import time
import uuid
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from datetime import datetime

import msgspec
import nats
from nats.js.api import AckPolicy, ConsumerConfig

from fiamme import Bus

from .processes import PATIENCE_SECONDS, Contender, Failed
from .workload import BATCH, OUTPUTS, PREFIX, STREAM, TASKS, decode, encode, task

POLL_SECONDS = 0.05
READ_BYTES = 2**19


class Stream:
    def __init__(self, client: nats.NATS, url: str) -> None:
        self._client, self._url = client, url

    async def load_with_fiamme(self, count: int, size: int, keyed: bool, typed: bool) -> None:
        """Untyped tasks have the headers that 0.1.0 writes, and that it reads fastest."""
        tasks = (task(number, size) for number in range(count))
        tasks = tasks if typed else map(msgspec.to_builtins, tasks)
        async with Bus(self._url, config={}) as bus:
            await bus.publish_many(TASKS, tasks, key=(lambda _: uuid.uuid4()) if keyed else None)

    async def load_plain(self, count: int) -> None:
        """Peers get tasks without headers, which they would have to parse and do not need."""
        jetstream = self._client.jetstream()
        await jetstream.add_stream(name=STREAM, subjects=[f"{PREFIX}>"])
        for first in range(0, count, BATCH):
            bodies = [encode(task(number)) for number in range(first, min(first + BATCH, count))]
            await asyncio.gather(
                *[await jetstream.publish_async(PREFIX + TASKS, b) for b in bodies]
            )

    async def outputs(self) -> int:
        info = await self._call("INFO", subjects_filter=f"fiamme.*.{OUTPUTS}")
        return sum(info["state"].get("subjects", {}).values())

    async def wait_for_outputs(self, count: int, contenders: Sequence[Contender]) -> None:
        stored, changed = 0, time.monotonic()
        while (now := await self.outputs()) < count:
            for contender in contenders:
                contender.check_alive()
            if now > stored:
                stored, changed = now, time.monotonic()
            elif time.monotonic() - changed > PATIENCE_SECONDS:
                raise contenders[0].failure(f"stuck at {stored:,} outputs of {count:,}")
            await asyncio.sleep(POLL_SECONDS)

    async def check_outputs(self, count: int) -> None:
        if (stored := await self.outputs()) != count:
            raise Failed(f"the broker holds {stored:,} outputs, not {count:,}")
        if (distinct := len(await self._output_numbers(count))) != count:
            raise Failed(f"of {count:,} outputs, only {distinct:,} differ")

    async def _output_numbers(self, count: int) -> set[int]:
        numbers: list[int] = []
        config = ConsumerConfig(ack_policy=AckPolicy.NONE)
        reader = await self._client.jetstream().pull_subscribe(
            PREFIX + OUTPUTS, stream=STREAM, config=config
        )
        batch = 1
        while len(numbers) < count:
            messages = await reader.fetch(min(batch, count - len(numbers)), PATIENCE_SECONDS)
            numbers += [decode(message.data).number for message in messages]
            batch = max(1, READ_BYTES // len(messages[0].data))
        return set(numbers)

    async def time_stored(self, **query: object) -> float:
        """By the broker's clock, so that polling adds nothing to a timing."""
        found = await self._call("MSG.GET", **query)
        return datetime.fromisoformat(found["message"]["time"]).timestamp()

    async def _call(self, action: str, **request: object) -> dict:
        subject = f"$JS.API.STREAM.{action}.{STREAM}"
        reply = await self._client.request(subject, encode(request), PATIENCE_SECONDS)
        if error := (result := json.loads(reply.data)).get("error"):
            raise Failed(f"the broker refused {action}: {error['description']}")
        return result


@asynccontextmanager
async def watching(url: str) -> AsyncIterator[Stream]:
    async def expected(_: Exception) -> None:
        """One trial stops the broker."""

    options = {"error_cb": expected, "max_reconnect_attempts": -1, "reconnect_time_wait": 0.5}
    async with await nats.connect(url, **options) as client:
        yield Stream(client, url)

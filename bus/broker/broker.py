"""One namespace on a broker: its connection, streams and publisher."""

import asyncio
import contextlib
from collections.abc import Callable

from fiamme.bus.config import Project
from fiamme.protocols.errors import FiammeError
from fiamme.protocols.wire import headers, identity
from fiamme.protocols.wire.envelope import Envelope
from fiamme.protocols.wire.outgoing import Outgoing

from .answers import Listener, Listeners
from .connection import Connection
from .jetstream import JetStream
from .names import Names
from .objects import Objects
from .publisher import Publisher
from .streams import Streams


class Broker:
    def __init__(self, project: Project) -> None:
        self.names = Names(project.settings.namespace)
        self.connection = Connection(project)
        self.jetstream = JetStream(self.connection, project.settings.broker.domain)
        self.streams = Streams(self.jetstream, self.names, project.settings)
        max_body = project.settings.broker.max_body
        self.objects = Objects(self.jetstream, self.names, self.streams, max_body)
        self.publisher = Publisher(self.jetstream, self.names, self.streams, self.objects)
        self._listeners = Listeners(self.jetstream, self.names, self.objects)
        self.on_rules: set[Callable[[], None]] = set()
        self._rules_changed = asyncio.Event()
        self.connection.subscribe(self.names.rules, lambda *_: self._rules_changed.set())
        self.connection.on_reconnect.add(self._rules_changed.set)

    async def open(self) -> None:
        await self.connection.open()
        await self.streams.load()
        self.connection.background.start(self._follow_rules, "rules")

    async def close(self) -> None:
        await self.connection.close()

    def prepare(self, envelope: Envelope, body: bytes) -> Outgoing:
        """Render a message. One that the broker would refuse raises here, before any outbox."""
        if not self.streams.route(envelope.subject).rule.dedup_window:
            envelope.dedup_key = identity.past_the_window(envelope)
        block = headers.render(envelope)
        self.objects.check_size(envelope.subject, block, body)
        v2 = bool(envelope.tenant or envelope.due)
        return Outgoing(envelope.subject, block, body, session=envelope.session, v2=v2)

    def listen(self, token: str) -> Listener:
        return Listener(self._listeners, token)

    async def _follow_rules(self) -> None:
        """Reload the rules twice after each change.

        Subscribers receive a write just before the broker stores it, and even if it is refused.
        """
        while True:
            await self._rules_changed.wait()
            self._rules_changed.clear()
            for delay in (0.0, 0.5):
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(delay):
                        await self._rules_changed.wait()
                await self.connection.up.wait()
                try:
                    await self.streams.load()
                except FiammeError as error:
                    self.connection.log_once(f"cannot read the dedup rules: {error}")
                    self._rules_changed.set()
                    await asyncio.sleep(1)
                for callback in list(self.on_rules):
                    callback()

"""One socket to the broker. This is the only module that uses nats-py's private members.

nats-py does the handshake, authentication, TLS and pings. Messages bypass its parser and its
subscriptions, for three reasons. They fail on a subject that is not UTF-8. They mistake a user's
`Status` header for the broker's. They cost three times the CPU.
"""

import asyncio
import contextlib
import re
import ssl
from collections.abc import Callable
from typing import Any
from urllib.parse import unquote, urlsplit

from nats.aio.client import Client as NatsClient
from nats.aio.client import RawCredentials
from nats.protocol.parser import Parser

from fiamme.bus.background import shielded, unawaited
from fiamme.protocols.errors import BrokerError, SettingsError
from fiamme.protocols.secrets import redact
from fiamme.protocols.settings.model import BrokerSettings
from fiamme.protocols.text import decode_text, describe_error

Receiver = Callable[[bytes, bytes, bytes | None, bytes], None]
"""Called with subject, reply subject, header block and body."""

CONNECT_TIMEOUT = 2
PING_INTERVAL = 5

_MESSAGE = re.compile(rb"(?:(H)|)MSG ([^ ]++) (\d++) +(?:([^ \r]++) +)??(?(1)(\d++) |)(\d++)\r\n")

_SEED = re.compile(r"(?<![\w.-])SU[A-Z2-7]{56}(?![\w.-])", re.ASCII)
_JWT = re.compile(r"eyJ[\w-]+\.[\w-]+\.[\w-]+", re.ASCII)


class Refused(BrokerError):
    """The broker rejected the connection or a permission. A retry would not help."""


class _Parser(Parser):
    """Hands messages straight to their receivers, and every other line to nats-py."""

    def __init__(self, client: NatsClient, receivers: dict[int, Receiver]) -> None:
        super().__init__(client)
        self._receivers = receivers
        self._pieces: list[bytes] = []
        self._missing = 0

    async def parse(self, data: bytes = b"") -> None:
        self._pieces.append(data)
        self._missing -= len(data)
        if self._missing > 0:
            return
        data, at, self._missing = b"".join(self._pieces), 0, 0
        while True:
            if line := _MESSAGE.match(data, at):
                _, subject, number, reply, header_size, size = line.groups()
                start = line.end()
                body, end = start + int(header_size or 0), start + int(size)
                if end + 2 > len(data):
                    self._missing = end + 2 - len(data)
                    break
                if receiver := self._receivers.get(int(number)):
                    receiver(subject, reply or b"", data[start:body] or None, data[body:end])
                at = end + 2
            elif (end := data.find(b"\r\n", at)) >= 0:
                await super().parse(data[at : end + 2])
                at = end + 2
            else:
                break
        self._pieces = [data[at:]] if at < len(data) else []


class Client(NatsClient):
    def __init__(self, receivers: dict[int, Receiver], on_error: Callable[[str], None]) -> None:
        super().__init__()
        self._ps = _Parser(self, receivers)
        self._on_server_error = on_error
        self._first_error: BaseException | None = None
        self._opened = False
        self.lost = asyncio.Event()
        self.on_info: Callable[[], None] = lambda: None

    @property
    def info(self) -> dict[str, Any]:
        return self._server_info

    async def open(self, url: str, settings: BrokerSettings) -> None:
        """Connect once. nats-py must not reconnect, since it would then send buffered writes."""
        address = url if "://" in url else f"nats://{url}"
        parts = urlsplit(address)
        options = _security(settings, parts.username, parts.password)
        try:
            async with asyncio.timeout(CONNECT_TIMEOUT + 1):
                await self.connect(
                    f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}",
                    name="fiamme",
                    allow_reconnect=False,
                    max_reconnect_attempts=1,
                    reconnect_time_wait=0,
                    connect_timeout=CONNECT_TIMEOUT,
                    ping_interval=PING_INTERVAL,
                    error_cb=self._on_error,
                    closed_cb=self._on_closed,
                    **options,
                )
                # An account's own limits, or its refusal, can follow the first PONG.
                await self._round_trip()
                self._opened = True
        except BaseException as error:
            await self.abort()
            if not isinstance(error, Exception):
                raise
            raise self._explain(redact(url), self._first_error or error) from None

    def send(self, data: bytes) -> None:
        if self._transport is not None and not self.lost.is_set():
            self._transport.write(data)

    async def abort(self) -> None:
        """Close without waiting for a broker that may be frozen."""
        self.lost.set()
        writer = getattr(self._transport, "_io_writer", None)
        if writer is not None:
            writer.transport.abort()
        if self._flush_queue is not None:
            with contextlib.suppress(Exception):
                await shielded(lambda: asyncio.wait_for(self.close(), 1))

    async def _round_trip(self) -> None:
        pong = asyncio.ensure_future(self.flush(CONNECT_TIMEOUT))
        lost = asyncio.ensure_future(self.lost.wait())
        try:
            await asyncio.wait([unawaited(pong), lost], return_when=asyncio.FIRST_COMPLETED)
            if self.lost.is_set():
                raise ConnectionResetError("it closed the connection at once")
            pong.result()
        finally:
            pong.cancel()
            lost.cancel()

    async def _process_info(self, info: dict[str, Any], initial_connection: bool = False) -> None:
        """nats-py ignores a later INFO's `max_payload`, which is the account's own limit."""
        self._server_info = self._server_info | info
        self.on_info()

    async def _process_err(self, err_msg: str) -> None:
        """nats-py would close the connection. The broker does that itself, if it has to."""
        self._first_error = self._first_error or BrokerError(err_msg.strip("'"))
        if self._opened:
            self._on_server_error(err_msg.strip("'"))

    def _process_disconnect(self) -> None:
        super()._process_disconnect()
        self.lost.set()

    async def _read_loop(self) -> None:
        try:
            await super()._read_loop()
        finally:
            self.lost.set()

    async def _on_error(self, error: Exception) -> None:
        self._first_error = self._first_error or error

    async def _on_closed(self) -> None:
        self.lost.set()

    def _explain(self, url: str, error: BaseException) -> BrokerError:
        text = str(error).lower()
        if "authorization" in text or "authentication" in text:
            return Refused(
                f"the broker at {url} refused the credentials (authorization violation); "
                "check the token, user and password, nkey or creds file"
            )
        if "maximum" in text and "connections" in text:
            return BrokerError(
                f"the broker at {url} takes no more connections ({error}); "
                "raise the max_connections of the server or the account"
            )
        if isinstance(error, ssl.SSLCertVerificationError):
            cure = "set [broker] tls_ca to its authority's certificate"
            if "mismatch" in text:
                cure = "use a name in the URL that the certificate is made out to"
            return Refused(
                f"the TLS certificate of the broker at {url} is not trusted "
                f"({error.verify_message}); {cure}"
            )
        if isinstance(error, ssl.SSLError) and self.options["tls_handshake_first"]:
            return Refused(
                f"the TLS handshake with the broker at {url} failed ({describe_error(error)}); "
                "remove [broker] tls_first unless the server has `handshake_first`, and check "
                "tls_cert and tls_key"
            )
        if isinstance(error, ssl.SSLError) or (self.info or {}).get("tls_verify"):
            return Refused(
                f"the TLS handshake with the broker at {url} failed ({describe_error(error)}); "
                "check [broker] tls_ca, and the client certificate in tls_cert and tls_key"
            )
        if "secure connection" in text:
            return Refused(
                f"the broker at {url} offers no TLS; "
                "turn its TLS on, or use nats:// and no tls_ setting"
            )
        if self._transport and not self.info:
            # If the two disagree on who speaks first, both wait, and either may give up first.
            cure = "set [broker] tls_first = true if it starts"
            if self.options["tls_handshake_first"]:
                cure = "remove [broker] tls_first unless it starts"
            return BrokerError(
                f"cannot reach the broker at {url} (no greeting after connecting); check that it "
                f"runs, and {cure} with the TLS handshake"
            )
        cause = "no answer" if isinstance(error, TimeoutError) else describe_error(error)
        return BrokerError(
            f"cannot reach the broker at {url} ({cause}); check that it runs and that the URL is "
            "right, or set no URL to use a local one"
        )


def _security(settings: BrokerSettings, user: str | None, password: str | None) -> dict[str, Any]:
    options: dict[str, Any] = {
        "token": settings.token,
        "user": settings.user,
        "password": settings.password,
        "tls_handshake_first": settings.tls_first,
    }
    if user and password:
        options.update(user=unquote(user), password=unquote(password), token=None)
    elif user:
        options.update(token=unquote(user), user=None, password=None)
    if settings.nkey_file:
        options["nkeys_seed_str"] = _seed_in("nkey_file", settings.nkey_file)
    if settings.creds_file:
        options["user_credentials"] = _credentials_in(settings.creds_file)
    if settings.tls_ca or settings.tls_cert or settings.tls_key or settings.tls_first:
        options["tls"] = _tls(settings)
    return options


def _tls(settings: BrokerSettings) -> ssl.SSLContext:
    def no_prompt() -> str:
        raise SettingsError("[broker] tls_key is encrypted; give a key that needs no passphrase")

    if settings.tls_key and not settings.tls_cert:
        raise SettingsError("[broker] tls_key is set alone; give its certificate as tls_cert")
    for name in ("tls_ca", "tls_cert", "tls_key"):
        if path := getattr(settings, name):
            _read(name, path)
    try:
        context = ssl.create_default_context(cafile=settings.tls_ca)
        if settings.tls_cert:
            context.load_cert_chain(settings.tls_cert, settings.tls_key, no_prompt)
    except ssl.SSLError as error:
        raise SettingsError(
            "[broker] tls_ca, tls_cert and tls_key must be matching PEM files "
            f"({error.reason or 'not PEM'}); check each of them"
        ) from None
    return context


def _credentials_in(path: str) -> RawCredentials:
    """Rebuild the file's text: nats-py fails on CRLF, and hangs if a BEGIN line is missing."""
    jwt = _JWT.search(_read("creds_file", path))
    if not jwt:
        raise SettingsError("[broker] creds_file holds no JWT; use one from `nsc generate creds`")
    seed = _seed_in("creds_file", path)
    return RawCredentials(f"BEGIN NATS USER JWT\n{jwt[0]}\nBEGIN USER NKEY SEED\n{seed}\n")


def _seed_in(name: str, path: str) -> str:
    seed = _SEED.search(_read(name, path))
    if not seed:
        raise SettingsError(
            f"[broker] {name} holds no user's seed; that is a line of 58 letters that starts SU"
        )
    return seed[0]


def _read(name: str, path: str) -> str:
    """Errors omit the path, in case the user set the secret itself instead of a path."""
    try:
        with open(path, "rb") as file:
            return decode_text(file.read(2**16), errors="ignore")
    except OSError as error:
        raise SettingsError(
            f"cannot read [broker] {name} ({error.strerror}); give the path of the file"
        ) from None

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

from fiamme.bus.background import shielded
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
    def __init__(self, receivers: dict[int, Receiver], denied: Callable[[str], None]) -> None:
        super().__init__()
        self._ps = _Parser(self, receivers)
        self._denied = denied
        self._first_error: BaseException | None = None
        self.lost = asyncio.Event()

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
        if "permissions violation" in str(error):
            self._denied(str(error))

    async def _on_closed(self) -> None:
        self.lost.set()

    def _explain(self, url: str, error: BaseException) -> BrokerError:
        text = str(error).lower()
        if "authorization" in text or "authentication" in text:
            return Refused(
                f"the broker at {url} refused the credentials (authorization violation); "
                "check the token, user and password, nkey or creds file"
            )
        if isinstance(error, ssl.SSLCertVerificationError):
            cure = "set [broker] tls_ca to its authority's certificate"
            if "mismatch" in text:
                cure = "use a name in the URL that the certificate is made out to"
            return Refused(
                f"the TLS certificate of the broker at {url} is not trusted "
                f"({error.verify_message}); {cure}"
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
    }
    if user and password:
        options.update(user=unquote(user), password=unquote(password), token=None)
    elif user:
        options.update(token=unquote(user), user=None, password=None)
    if settings.nkey_file:
        options["nkeys_seed_str"] = _seed_in("nkey_file", settings.nkey_file)
    if settings.creds_file:
        options["user_credentials"] = _credentials_in(settings.creds_file)
    if settings.tls_ca or settings.tls_cert or settings.tls_key:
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

"""Check broker and ledger addresses. They may hold passwords, so errors never quote them."""

import re
from os import PathLike, fsdecode
from typing import Any
from urllib.parse import urlsplit

from fiamme.protocols.errors import UsageError

_SCHEME = re.compile(r"([a-zA-Z][a-zA-Z0-9+.-]{0,30})://")
_HOST_AND_PORT = re.compile(r"[^@/]+:[0-9]+")
_HOST = re.compile(r"[\w.:%-]+")
_NOT_A_PATH = re.compile(
    r"(host|hostaddr|dbname|user|password|port)\s*=|(sqlite|postgres\w*|file):"
)
_URL_CURE = "write nats://host:4222, tls://host:4222 or host:4222"
_LEDGER_CURE = "give the path of a SQLite file, or a postgresql:// URL"


def broker_urls(value: object, what: str) -> tuple[str, ...]:
    """Read one URL, a comma-separated string or a list, and add any missing scheme."""
    given: list[Any] = list(value) if isinstance(value, list | tuple) else [value]
    if not all(isinstance(text, str) for text in given):
        raise UsageError(f"{what} must be text, or a list of texts; {_URL_CURE}")
    urls = [url.strip() for text in given for url in text.split(",") if url.strip()]
    return tuple(_broker_url(url, what) for url in urls)


def _broker_url(url: str, what: str) -> str:
    if scheme := _SCHEME.match(url):
        if scheme[1].lower() not in ("nats", "tls"):
            raise UsageError(f"{what} starts with {scheme[0]}; {_URL_CURE}")
        url = scheme[0].lower() + url[scheme.end() :]
    elif _HOST_AND_PORT.fullmatch(url):
        url = f"nats://{url}"
    else:
        raise UsageError(f"{what} is not a broker's address; {_URL_CURE}")
    try:
        parts = urlsplit(url)
        is_valid = bool(_HOST.fullmatch(parts.hostname or "")) and parts.port != 0
        is_valid &= parts.path in ("", "/") and not (parts.query or parts.fragment)
    except ValueError:
        is_valid = False
    if not is_valid or not url.isprintable():
        raise UsageError(
            f"{what} has a bad host or port; {_URL_CURE}, and give a password that has "
            "punctuation as FIAMME_PASSWORD"
        )
    return url.removesuffix("/")


def is_postgres(ledger: str) -> bool:
    return ledger.startswith(("postgres://", "postgresql://"))


def ledger_address(value: object, what: str) -> str:
    """Return a PostgreSQL URL, or a path that may be relative."""
    if not isinstance(value, str | PathLike):
        raise UsageError(f"{what} must be text; {_LEDGER_CURE}")
    address = fsdecode(value).strip()
    if scheme := _SCHEME.match(address):
        address = scheme[0].lower() + address[scheme.end() :]
        if is_postgres(address):
            return address
        if not address.startswith("sqlite:///"):
            raise UsageError(f"{what} starts with {scheme[0]}; {_LEDGER_CURE}")
        address = address.removeprefix("sqlite:///")
    if address == ":memory:":
        raise UsageError(f"{what} is :memory:, which would forget what was done; {_LEDGER_CURE}")
    if not address or "\0" in address or _NOT_A_PATH.match(address):
        raise UsageError(f"{what} is neither a path nor a URL; {_LEDGER_CURE}")
    return address

"""The `Fiamme-Object` header, which stands for a body that is in the broker's object store."""

import re

from .outgoing import Outgoing

_HEADER = re.compile(rb"\r\nFiamme-Object:([^\r]*)", re.IGNORECASE)
_OK, _IN_OBJECT = b"\r\nFiamme-Status: ok\r\n", b"\r\nFiamme-Status: object\r\n"
_FOR_OLD_CLIENTS = b"the task is done, but this client cannot read a result from the object store"


def reference_in(block: bytes) -> str | None:
    found = _HEADER.search(block)
    return found[1].strip().decode(errors="replace") if found else None


def with_reference(block: bytes, reference: str) -> bytes:
    return without_reference(block)[:-2] + f"Fiamme-Object: {reference}\r\n\r\n".encode()


def without_reference(block: bytes) -> bytes:
    return _HEADER.sub(b"", block).replace(_IN_OBJECT, _OK)


def by_reference(message: Outgoing, reference: str) -> Outgoing:
    """An answer changes its status too, or an old client would take no body for the result."""
    block = with_reference(message.headers, reference).replace(_OK, _IN_OBJECT)
    body = _FOR_OLD_CLIENTS if message.internal else b""
    return Outgoing(message.subject, block, body, message.internal)

"""Internal messages between processes: duplicate notices and answers."""

from typing import Literal

from msgspec import Struct

from fiamme.protocols.codec.content import NOTES

from .headers import with_notes

INCIDENT_SUBJECT = "fiamme.incidents"


class DuplicateNotice(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """Reports a message that the broker dropped as a duplicate. Only its publisher sees that."""

    id: str
    session: str
    """`id` and `session` are those of the original message."""
    subject: str
    rule: str
    source: str
    time: float
    parent: str | None = None
    parent_session: str | None = None
    reply: str | None = None
    traceparent: str | None = None
    original_traceparent: str | None = None


class Answer(Struct, frozen=True):
    """The outcome of a request. On the wire, all but the body is in headers."""

    status: Literal["ok", "held", "skipped"]
    body: bytes = b""
    """The result if the status is "ok", and otherwise the reason."""
    content_type: str | None = None
    kind: str | None = None
    incident: str | None = None
    whole_session: bool = False
    """The whole session is stopped, including any handler that waits for this answer."""

    def headers(self, dedup_key: str) -> bytes:
        content_type, _, notes = (self.content_type or "").partition(NOTES)
        fields = {
            "Nats-Msg-Id": dedup_key,
            "Fiamme-Status": self.status,
            "Content-Type": content_type,
            "Fiamme-Types": notes,
            "Fiamme-Incident": self.incident,
            "Fiamme-Incident-Kind": self.kind,
            "Fiamme-Scope": "session" if self.whole_session else None,
        }
        lines = "".join(f"{name}: {value}\r\n" for name, value in fields.items() if value)
        return f"NATS/1.0\r\n{lines}\r\n".encode()

    @classmethod
    def read(cls, fields: dict[str, str], body: bytes) -> "Answer":
        status, content_type = fields.get("fiamme-status"), fields.get("content-type")
        return cls(
            "ok" if status == "ok" else "skipped" if status == "skipped" else "held",
            body,
            content_type and with_notes(content_type, fields.get("fiamme-types")),
            fields.get("fiamme-incident-kind"),
            fields.get("fiamme-incident"),
            fields.get("fiamme-scope") == "session",
        )

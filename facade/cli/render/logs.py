"""Log formats: timestamped text or JSON for `fiamme run`, and brief text for other commands."""

import json
import logging
from datetime import UTC, datetime

from fiamme.protocols.text import printable

LONGEST_RECORD = 100_000

_STANDARD = {*vars(logging.makeLogRecord({})), "message", "asctime", "taskName"}


class Brief(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        level = f"{record.levelname.lower()}: " if record.levelno >= logging.WARNING else ""
        return _safe(level + record.getMessage())


class Stamped(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        agent, session, trace_id = (vars(record).get(k) for k in ("agent", "session", "trace_id"))
        where = [str(agent)] if agent else []
        if session:
            where.append(f"session={session!s:.12}")
        if trace_id and trace_id != session:
            where.append(f"trace={trace_id}")
        words = [self.formatTime(record, "%Y-%m-%d %H:%M:%S"), f"{record.levelname:<7}"]
        if where:
            words.append(f"[{' '.join(where)}]")
        # Indent further lines, so that a line break in a payload cannot forge a record.
        return _safe(" ".join([*words, super().format(record)])).replace("\n", "\n    ")


class Json(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        fields: dict[str, object] = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": record.getMessage(),
            "agent": None,
            "session": None,
            "trace_id": None,
        }
        for name, value in vars(record).items():
            if name not in _STANDARD and fields.get(name) is None:
                fields[name] = _encodable(value)
        if record.exc_info:
            fields["exception"] = self.formatException(record.exc_info)
        return json.dumps(fields, default=str)


_handler = logging.StreamHandler()


def log_to_stderr(formatter: logging.Formatter | None = None) -> logging.Handler:
    """Log Fiamme's records from INFO up, and other loggers' from WARNING up."""
    _handler.setFormatter(formatter or Brief())
    logging.getLogger().addHandler(_handler)
    logging.getLogger("fiamme").setLevel(logging.INFO)
    return _handler


def _safe(text: str) -> str:
    return printable(text, LONGEST_RECORD, keep="\n\t")


def _encodable(value: object) -> object:
    try:
        json.dumps(value, default=str, allow_nan=False)
    except (TypeError, ValueError):
        return repr(value)
    return value

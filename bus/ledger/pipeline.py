"""One PostgreSQL connection that sends many statements in one round trip.

This drives libpq's pipeline mode through `psycopg.pq`. psycopg's own pipeline sends each statement
at once. A process that froze between two of them would hold its locks with no server timeout
running, because the server starts that timer only at the end of a pipeline.
"""

import os
import selectors
from collections.abc import Sequence
from typing import Any

import psycopg
from psycopg.adapt import PyFormat, Transformer
from psycopg.conninfo import conninfo_to_dict
from psycopg.pq import ConnStatus, ExecStatus
from psycopg.pq.abc import PGresult

from .database import Params, Row
from .user_sql import to_numbered

WAKE_SECONDS = 15
"""A server that has scaled to zero needs a while to accept a connection."""
NEXT_HOST_SECONDS = 3

_COPYING = (ExecStatus.COPY_IN, ExecStatus.COPY_OUT, ExecStatus.COPY_BOTH)


class Command:
    """A statement with its parameters, and then its result."""

    result: PGresult | None = None
    slow = False
    """The server sends its result at once, so that several slow ones are not taken for silence."""

    def __init__(self, transformer: psycopg.abc.Transformer, sql: str, params: Params) -> None:
        self.sql, names = to_numbered(sql)
        values = [params[name] for name in names]
        self.values = transformer.dump_sequence(values, [PyFormat.AUTO] * len(values))
        self.types, self.formats = transformer.types, transformer.formats
        self._transformer = transformer

    @property
    def error(self) -> psycopg.Error | None:
        if self.result is not None and self.result.status == ExecStatus.FATAL_ERROR:
            return psycopg.errors.error_from_result(self.result)
        return None

    def rows(self) -> list[Row]:
        if self.result is None or not self.result.ntuples:
            return []
        self._transformer.set_pgresult(self.result)
        rows: list[Any] = self._transformer.load_rows(0, self.result.ntuples, tuple)
        self._transformer.set_pgresult(None)
        return rows


class Pipeline:
    def __init__(self, url: str, connect_timeout: int | None) -> None:
        """`connect_timeout` holds only if the user has set none."""
        self.connection = _connect(url, connect_timeout)
        self._transformer = Transformer(self.connection)
        self._socket = self.connection.fileno()
        self._selector = selectors.DefaultSelector()
        self._selector.register(self._socket, selectors.EVENT_READ)

    def command(self, sql: str, params: Params) -> Command:
        return Command(self._transformer, sql, params)

    @property
    def was_closed(self) -> bool:
        """Between transactions, a server speaks only to end the session."""
        return bool(self._selector.select(0))

    def exchange(self, commands: Sequence[Command], silence: float) -> None:
        """Run the commands up to the first that fails. If this raises, the connection is lost."""
        link = self.connection.pgconn
        link.enter_pipeline_mode()
        for c in commands:
            link.send_query_params(c.sql, c.values, c.types, c.formats)
            c.values = ()
            if c.slow:
                link.send_flush_request()
        link.pipeline_sync()
        for command in commands:
            while (result := self._next_result(silence)) is not None:
                if result.status in _COPYING:
                    raise psycopg.OperationalError("COPY cannot use STDIN or STDOUT here")
                command.result = command.result or result
        self._next_result(silence)  # the end of the pipeline
        self._selector.modify(self._socket, selectors.EVENT_READ)
        link.exit_pipeline_mode()

    def close(self) -> None:
        self._selector.close()
        self.connection.close()

    def _next_result(self, silence: float) -> PGresult | None:
        link, selector = self.connection.pgconn, self._selector
        while link.is_busy():
            writing = selectors.EVENT_WRITE if link.flush() else 0
            if not link.is_busy():  # sending also reads
                break
            selector.modify(self._socket, selectors.EVENT_READ | writing)
            if not selector.select(silence):  # TCP alone may not notice for hours
                raise psycopg.OperationalError(f"no answer for {silence:g} s")
            link.consume_input()
        if link.status == ConnStatus.BAD:
            raise psycopg.OperationalError("the connection is lost")
        return link.get_result()


def _connect(url: str, timeout: int | None) -> psycopg.Connection[Row]:
    given = conninfo_to_dict(url)
    options: dict[str, Any] = {"fallback_application_name": "fiamme", "client_encoding": "utf8"}
    if "connect_timeout" not in given and "PGCONNECT_TIMEOUT" not in os.environ:
        several = "," in str(given.get("host") or os.environ.get("PGHOST", ""))
        options["connect_timeout"] = timeout or (NEXT_HOST_SECONDS if several else WAKE_SECONDS)
    # Plans are not kept: one made for a small table would outlive its growth.
    options |= {"autocommit": True, "prepare_threshold": None}
    if "target_session_attrs" not in given and "PGTARGETSESSIONATTRS" not in os.environ:
        try:
            return psycopg.connect(url, target_session_attrs="read-write", **options)
        except psycopg.OperationalError as error:
            if "read-only" not in str(error):  # with no writable host, reports can still read
                raise
    return psycopg.connect(url, **options)

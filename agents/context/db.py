"""`ctx.db`: an agent's own tables, in the ledger's database."""

from collections.abc import Mapping
from typing import Any

from fiamme.agents.attempt.attempt import Attempt
from fiamme.bus.ledger.user_sql import statement


class Db:
    """Parameters are written `:name`, on SQLite and PostgreSQL alike."""

    def __init__(self, attempt: Attempt) -> None:
        self._attempt = attempt

    def stage(
        self, sql: str, params: Mapping[str, Any] | None = None, *, expect_rows: int | None = None
    ) -> None:
        """Run a write when the handler commits. An unexpected row count fails the attempt."""
        self._attempt.check_can_stage("ctx.db.stage")
        self._attempt.staged.add_statement(statement(sql, params, expect_rows))

    async def fetch(
        self, sql: str, params: Mapping[str, Any] | None = None
    ) -> list[dict[str, Any]]:
        """Read committed rows. Staged writes are not among them, and nothing is locked."""
        query, attempt = statement(sql, params, None), self._attempt
        return await attempt.services.user_reads.fetch(query, attempt.claim.agent)

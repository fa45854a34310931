"""The ledger: transactions on SQLite or PostgreSQL. The SQL is in `sql/`, once for both."""

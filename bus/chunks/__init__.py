"""What handlers emit for live readers. It stays in the broker, and out of the ledger."""

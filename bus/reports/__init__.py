"""Reports for people and monitors: what the ledger and the broker hold."""

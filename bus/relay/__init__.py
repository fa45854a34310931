"""The loops that carry messages between the ledger and the broker."""

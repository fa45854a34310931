"""The inbox: what happens to a message in the ledger, written once for both databases."""

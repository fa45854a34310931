"""The middleware: broker, ledger, inbox, outbox, incidents and telemetry."""

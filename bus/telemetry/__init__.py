"""OpenTelemetry spans and metrics, and log records that say where they come from."""

"""OpenTelemetry spans and metrics, and the message context of log records."""

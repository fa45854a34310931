"""Talking to NATS JetStream."""

"""Signals, shutdown and child processes."""

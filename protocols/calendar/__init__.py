"""Durations, rates, periods and cron ticks."""

"""The loop-breaker: pure verdicts on a chain, its content and its session's counters."""

"""What travels between processes: envelopes, headers, ids, notices and verdicts."""

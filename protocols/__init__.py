"""Rules without I/O: envelope, fingerprints, subjects, settings, loop and drift verdicts."""

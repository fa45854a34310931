"""Benchmarks. `python -m benchmarks --help` lists the measures of speed and memory."""

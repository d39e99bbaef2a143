"""Benchmarks. Every speed is reported as a ratio to a rival timed in the same run."""

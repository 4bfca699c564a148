"""Benchmarks of speed and accuracy. Run them from the repository root; docs/performance.md has the commands."""

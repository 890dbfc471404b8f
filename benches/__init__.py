"""Benchmarks. Run them from the repository's root: `python -m benches.run --help`."""

"""Strata's benchmarks: `python -m benches` over HTTP, and pytest-benchmark cases beside it."""

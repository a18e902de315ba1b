"""The benchmarks that `python -m benchmarks` runs."""

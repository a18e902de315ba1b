"""`python -m benchmarks gpu`: its rows, the processes that run them, and its tables."""

"""The benchmarks behind docs/performance.md. Run `python -m bench --help`."""

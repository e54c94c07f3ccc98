"""Times the ops and networks beside their alternatives. Run `python -m benchmarks --help`."""

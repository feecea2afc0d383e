"""Timings of prunelab beside the plain way to do the same work. Run `experiments/benchmark.sh`."""

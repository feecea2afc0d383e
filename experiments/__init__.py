"""Scripts, grids and benchmarks."""

from utilities.environment import turn_off_telemetry

turn_off_telemetry()  # a script imports its libraries before any module of prunelab

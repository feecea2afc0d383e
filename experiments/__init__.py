"""Scripts, grids and benchmarks."""

"""Running many jobs: grids, their executors, and the search for a sparsity."""

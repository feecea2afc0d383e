"""Running many jobs: grids, worker processes and the search for a sparsity."""

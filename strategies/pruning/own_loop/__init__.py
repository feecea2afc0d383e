"""`Pruner`, which prunes inside a training loop of the user's own."""

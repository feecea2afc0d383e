"""A model with simulated integer arithmetic, made from a float model's captured graph."""

"""Exporting a model, and reading back, timing and scoring a file in its runtime."""

"""Declaring settings, and reading them from flags and files."""

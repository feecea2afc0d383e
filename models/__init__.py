"""Architectures, and the code that describes and rebuilds them."""

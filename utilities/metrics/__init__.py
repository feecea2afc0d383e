"""Measurements. None of them changes a model or a random stream."""

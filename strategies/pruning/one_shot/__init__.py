"""Pruning in one shot: each layer is refitted to what it computed in the dense model.

`strategy.py` takes a step, `sensitivity.py` decides how much each layer keeps, `layerwise.py`
collects a layer's inputs as `matrices.py` lays them out, and `solvers.py` finds its weights.
"""

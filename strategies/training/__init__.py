"""The parts that the methods build a stage from: optimizers, objectives and recalibration."""

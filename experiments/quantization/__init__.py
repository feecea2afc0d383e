"""The measurements of quantization that no grid of runs can make."""

"""The measurements of probes that no grid of runs can make."""

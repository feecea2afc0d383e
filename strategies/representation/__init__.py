"""Backbones trained without labels, and linear probes of any backbone."""

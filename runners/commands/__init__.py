"""The commands of `main.py`: flags in, text out. `parsing.py` has their table."""

"""One module per command of `main.py`, each with a `main(arguments)`."""

"""What happens in a run, and in what order."""

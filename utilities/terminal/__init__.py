"""What a person sees: notices, progress and tables."""

"""Writing a model in the formats that other tools read, and reading it back."""

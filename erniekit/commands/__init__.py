"""Each command as a Python function that returns a dataclass."""

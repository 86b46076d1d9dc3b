"""A target's answers: for Python programs, for files, and for OpenAI's clients."""

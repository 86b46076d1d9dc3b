"""Scores of answers against references, a file for each. Needs no Paddle."""

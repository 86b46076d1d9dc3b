"""The model families, one file for each."""

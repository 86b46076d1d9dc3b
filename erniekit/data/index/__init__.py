"""Samples on disk: building an index, caching it, and reading several as one."""

"""Helpers that know nothing of training: files, processes, memory sizes, text and users' code."""

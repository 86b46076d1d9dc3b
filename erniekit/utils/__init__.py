"""Helpers that know nothing of training: files, processes, the CPU, text and users' code."""

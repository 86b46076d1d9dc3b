"""Helpers that the tests share: tiny models, data, oracles and processes."""

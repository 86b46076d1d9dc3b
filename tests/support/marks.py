"""Leaving some of a test's cases to `make test-all`."""

import pytest


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def quick_first(cases, count=1):
    """Of cases that differ only in a seed or a name, `make test` runs the leading ones."""
    return [case if number < count else slow(case) for number, case in enumerate(cases)]

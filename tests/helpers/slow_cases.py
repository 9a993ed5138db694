"""A test over many cases runs a few in `make test`, and the rest in `make test-slow`."""

import pytest


def slow(*values):
    return [pytest.param(value, marks=pytest.mark.slow) for value in values]

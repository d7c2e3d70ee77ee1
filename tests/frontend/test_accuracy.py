"""A quick sample of `make accuracy`, for each instruction set."""

import accuracy
import pytest


@pytest.mark.parametrize("name", accuracy.FUNCTIONS)
def test_within_its_limit(name, target):
    assert max(accuracy.measure(name, stride=16411, count=150)) <= accuracy.FUNCTIONS[name].limit

"""Runs QuantEcon's own tests with opsmith in place of Numba. Arguments go to pytest."""

import sys

import pytest

import opsmith.numba

opsmith.numba.install()
sys.exit(
    pytest.main(["-q", "--tb=line", "-c", "/dev/null", "-p", "no:cacheprovider", *sys.argv[1:]])
)

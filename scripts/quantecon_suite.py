"""Runs QuantEcon's own tests with opsmith in place of Numba. Arguments go to pytest."""

import sys

import pytest

import opsmith.numba

MOST_FAILURES = 11  # which need `overload`, or return a generator


class Tally:
    passed = failed = 0

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self.passed += report.passed and report.when == "call"
        self.failed += report.failed


opsmith.numba.install()
options = "-q --tb=line -c /dev/null -p no:cacheprovider".split()
pytest.main([*options, *sys.argv[1:]], plugins=[tally := Tally()])
sys.exit(not tally.passed or tally.failed > MOST_FAILURES)

"""The plugin in `skips.py`, on a run of its own."""

import pytest

from tests import skips

TESTS = f"""
import pytest

def test_expected():
    pytest.skip({skips.NO_GPU!r})

def test_unexpected():
    pytest.skip("needs clang++")

@pytest.mark.xfail
def test_known_failure():
    assert False
"""


@pytest.mark.parametrize(
    ("ci", "outcomes"),
    [("true", {"skipped": 1, "failed": 1, "errors": 1}), ("", {"skipped": 3})],
    ids=["in CI", "elsewhere"],
)
def test_an_unexpected_skip_fails_in_ci_alone(ci, outcomes, pytester, monkeypatch):
    monkeypatch.setenv("CI", ci)
    pytester.makepyfile(test_some=TESTS, test_absent="import pytest; pytest.importorskip('absent')")
    result = pytester.runpytest_inprocess("--continue-on-collection-errors", plugins=[skips])
    result.assert_outcomes(xfailed=1, **outcomes)

import pytest

from rnnfuse.scan.capture import dynamo
from rnnfuse.scan.runtime import check, dispatch, fallback


def forget_programs():
    dispatch._sites.clear()
    dynamo.frame_for.cache_clear()
    fallback._remembered.clear()


@pytest.fixture(autouse=True)
def _no_programs():
    forget_programs()


@pytest.fixture(autouse=True)
def _any_size_gains(request, monkeypatch):
    """Tests use sizes at which the loop would be as quick, unless they test that choice."""
    if "real_costs" not in request.fixturenames:
        monkeypatch.setattr(dispatch, "_gains", lambda *_: True)


@pytest.fixture
def real_costs():
    """Leaves the choice between a kernel and the loop to the estimate of their costs."""


@pytest.fixture
def passes(passes, monkeypatch):
    """Without those of a program's first-use check."""

    def unrecorded(*arguments, check=check.check):
        count = len(passes)
        try:
            check(*arguments)
        finally:
            del passes[count:]

    monkeypatch.setattr(check, "check", unrecorded)
    return passes

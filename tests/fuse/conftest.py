import pytest

from rnnfuse.scan.runtime import dispatch


@pytest.fixture(autouse=True)
def _any_size_gains(monkeypatch):
    """Tests use sizes at which the loop would be as quick."""
    monkeypatch.setattr(dispatch, "_gains", lambda *_: True)

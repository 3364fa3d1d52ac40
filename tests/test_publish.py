"""`benchmarks/publish.py`, on tiny layers."""

import re
from importlib import import_module
from pathlib import Path

import pytest

from rnnfuse.bench import limits
from rnnfuse.bench.workloads import MODES, Workload


@pytest.fixture
def publish(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "benchmarks")
    monkeypatch.setattr("rnnfuse.bench.timing._LONGEST_HANDOVER_SECONDS", 0)
    monkeypatch.setattr(limits, "_best", {})
    monkeypatch.setattr(limits, "matrix_rate", lambda *_: 1e9)
    monkeypatch.setattr(limits, "bandwidth", lambda *_: 1e12)
    return import_module("publish")


def test_the_page_has_a_place_for_every_table(publish):
    for name in publish.SECTIONS:
        assert "a new table" in publish.with_section(publish.PAGE.read_text(), name, "a new table")


def test_only_the_chosen_table_is_replaced(publish, tmp_path, monkeypatch):
    tiny = [Workload("lswm", 4, 2, 8, 8, mode) for mode in MODES]
    monkeypatch.setattr(publish, "swept", lambda _: tiny)
    monkeypatch.setattr(publish, "SECONDS", 0)
    monkeypatch.setattr(publish, "CHECKED_STEPS", 2)
    page, names = tmp_path / "page.md", ("machine", "sweep", "int8")
    page.write_text("".join(f"<!-- {n} -->\nold {n}\n<!-- end of {n} -->\n" for n in names))

    publish.main(["--only", "sweep", "--page", str(page)])
    assert re.findall(r"old \w+", page.read_text()) == ["old int8"]
    assert re.search(r"\| LSWM 8-8, 4x2( \| \S+ ms, \S+x\*\* eager, \d+%){2} \|", page.read_text())
    with pytest.raises(SystemExit, match="lacks the markers <!-- memory -->"):
        publish.main(["--only", "memory", "--page", str(page)])

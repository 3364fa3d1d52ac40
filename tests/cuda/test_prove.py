"""`benchmarks/gpu/prove.py`, as far as it goes without a GPU."""

import json
import re
import subprocess
import sys
from collections import defaultdict
from functools import partial
from importlib import import_module
from pathlib import Path

import pytest
import torch

from rnnfuse.bench.rows import Row
from rnnfuse.bench.timing import Timing
from rnnfuse.bench.workloads import MODES, Workload

pytest.importorskip("cuda.bindings")
pytest.importorskip("triton")

FOLDER = Path(__file__).parents[2] / "benchmarks" / "gpu"


@pytest.fixture
def prove(monkeypatch):
    monkeypatch.syspath_prepend(FOLDER)
    return import_module("prove")


def rehearse(tmp_path, *stages):
    """What each stage's steps found. Nothing that it prints or stores may hold a simulated time."""
    path = tmp_path / "proof.json"
    command = [sys.executable, FOLDER / "prove.py", "--rehearse", "--json", path]
    done = subprocess.run([*command, "--stage", *stages], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert not re.search(r"\d (us|ms)\b|microseconds|\.\d+x", done.stdout + path.read_text())
    found = defaultdict(list)
    for step in json.loads(path.read_text())["steps"]:
        if step["status"] == "passed":
            found[step["stage"]].append(step["detail"])
    assert set(found) >= set(stages)
    return found


def names_of(rows_of_each_step):
    rows = [row for both_modes in rows_of_each_step for row in both_modes]
    assert not any(row["timings"] for row in rows), "a simulated time was recorded"
    return [f"{row['workload']['cell']} {row['workload']['mode']}" for row in rows]


def test_a_short_rehearsal(tmp_path):
    ((ways,),) = rehearse(tmp_path, "gradients").values()
    assert ways["stacked"]["cublas_calls"] < ways["separate"]["cublas_calls"]


@pytest.mark.slow
def test_a_rehearsal_of_every_other_stage(prove, tmp_path):
    assert next(iter(prove.STAGES)) == "table"
    found = rehearse(tmp_path, *(stage for stage in prove.STAGES if stage != "gradients"))
    *rows, table = found["table"]
    expected = [f"{cell} {mode}" for cell in ("lstm", "gru", "lswm") for mode in MODES]
    assert names_of(rows) == expected
    assert table.count("not timed") == len(expected)
    assert all(len(names_of(found[stage])) == 2 for stage in ("enable", "scan", "calls"))
    assert "triton/nests" in found["scan nests"][0]["kernel"]
    assert len(found["capture"]) == 9
    for tier in ("cuda/block", "cuda/cluster", "cuda/grid", "cuda/step"):
        assert tier in found["sanitize"][0]
        assert tier in " ".join(found["tiers"])
    (timings,) = found["candidates"]
    assert "cuda/step" in timings["training"]
    assert not any(timings["training"].values()), "a simulated time was recorded"


def test_the_table_for_the_readme(prove):
    timings = {"rnnfuse": Timing(0.002, 0, 0, 5), "eager-graph": Timing(0.005, 0, 0, 5)}
    row = Row(Workload("lswm", 256, 16, 8, 32, "training", dtype="float16"), timings=timings)
    assert prove.headline.table([row]).splitlines()[-1] == (
        "| LSWM training, 256 x 16, 32, float16 | 2.00 ms | 5.00 ms | 2.5x"
        " | the loop in a CUDA graph |"
    )


@pytest.mark.slow
def test_a_checkout_does_not_hide_the_installed_package(prove, monkeypatch, tmp_path):
    for name, text in {
        "rnnfuse/__init__.py": "raise SystemExit('the checkout has no extension')",
        "tests/__init__.py": "",
        "tests/test_import.py": "def test(): import rnnfuse",
    }.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    commands = {
        "module": [sys.executable, "-m", "rnnfuse", "--help"],
        "tests": [*prove.PYTEST, str(tmp_path / "tests")],
    }
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(prove, "STAGES", {"": lambda proof: proof.run_commands("", commands, 99)})
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(prove.machine, "describe", dict)
    monkeypatch.setattr(sys, "argv", ["prove.py"])
    assert prove.main() == 0
    steps = json.loads((tmp_path / "gpu-proof.json").read_text())["steps"]
    assert [step["status"] for step in steps] == ["passed"] * 2


@pytest.mark.slow
def test_a_fault_loses_nothing_else(prove, tmp_path):
    proof = prove.Proof(tmp_path / "proof.json")
    tasks = {
        "fails": partial(prove._command, ["sh", "-c", "echo found a race; exit 3"], 1000),
        "hangs": partial(prove._command, ["sleep", "1000"], 0.1),
        "works": partial(prove._command, ["echo", "fine"], 1000),
    }
    assert proof.run("planted", tasks, 100, start_within=100) == {"works": "fine\n"}
    fails, hangs, _ = json.loads(proof.path.read_text())["steps"]
    assert "found a race\n\nexit status 3" in fails["detail"]
    assert (hangs["status"], hangs["detail"].split("\n")[-1]) == ("failed", "no end in 0.1 s")


def test_nothing_starts_that_could_overrun_the_total(prove, tmp_path):
    proof = prove.Proof(tmp_path / "proof.json")
    assert not proof.run("late", {"task": int}, prove.TOTAL_SECONDS + 1)
    assert proof.steps[0]["status"] == "skipped"


def test_it_ends_with_a_table_that_names_each_winner(prove, monkeypatch, tmp_path, capsys):
    whole = "lstm, the whole call: in inference cuDNN (1 us), in training the kernels (2 us)"
    layer = "lstm 8 -> 8: cuda/step (2 us) in inference and cuda/grid rows=8 (1 us) in training"
    timings = {"rnnfuse": Timing(0.002, 0, 0, 5), "torch.nn": Timing(0.004, 0, 0, 5)}
    workloads = [Workload("lstm", 8, 2, 8, 8, mode) for mode in ("inference", "training")]
    rows = [Row(workload, f"{whole}\n{layer}", timings=timings) for workload in workloads]

    def stage(proof):
        proof.rows += rows
        proof.note("calls", "one", prove.Outcome("passed", rows))

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(prove, "STAGES", {"calls": stage})
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(prove.machine, "describe", dict)
    monkeypatch.setattr(sys, "argv", ["prove.py"])
    assert prove.main() == 0
    table = [line.split("|") for line in capsys.readouterr().out.splitlines() if "2.00x" in line]
    assert [cells[3].strip() for cells in table] == ["cuDNN", "cuda/grid rows=8"]
    (step,) = json.loads((tmp_path / "gpu-proof.json").read_text())["steps"]
    assert step["detail"][0]["timings"]["torch.nn"][0] == 0.004

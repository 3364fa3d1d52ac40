"""`python -m rnnfuse check`, with planted faults."""

import json
import os
import signal
import threading
from functools import partial

import pytest
import torch

from rnnfuse.accuracy import Case
from rnnfuse.backends.cpu import CpuBackend, instruction_sets
from rnnfuse.cells import CELLS
from rnnfuse.cli import check, main
from rnnfuse.cli.isolation import run_isolated


class Faulty(CpuBackend):
    def __init__(self, fault):
        super().__init__()
        self.fault = fault

    def forward(self, layer, save):
        if self.fault == "crash":
            os.kill(os.getpid(), signal.SIGKILL)
        results, tape = super().forward(layer, save)
        if self.fault == "wrong":
            results.sequences[0][-1, -1] += 1e-3
        return results, tape


def job(fault):
    return check.KernelCheck(f"cpu/{fault}", partial(Faulty, fault), Case("gru", 3, 2, 5), "cpu")


def hang():
    threading.Event().wait()


@pytest.mark.slow
def test_goes_on_past_a_crash_and_a_wrong_result(tmp_path, capsys):
    jobs = [job(fault) for fault in ("crash", "wrong", "none")]
    assert check.report(jobs, {"cuda": "no GPU"}, tmp_path / "check.json") == 1
    stored = json.loads((tmp_path / "check.json").read_text())
    assert {row["kernel"]: row["status"] for row in stored["checks"]} == {
        "cpu/crash": "crashed",
        "cpu/wrong": "failed",
        "cpu/none": "passed",
    }
    printed = capsys.readouterr().out
    for expected in ("CRASHED: cpu/crash", "sequence 0: L2", "skipped: no GPU", "2 with a fault"):
        assert expected in printed


def test_a_hang_is_ended_and_the_next_task_runs():
    outcomes = dict(run_isolated([hang, partial(abs, -3)], 1, 1.0, 1000))
    assert outcomes[0].status == "hung"
    assert outcomes[1][:2] == ("passed", 3)


def test_tasks_past_the_deadline_are_reported():
    assert [outcome[:2] for _, outcome in run_isolated([hang], 1, 1000, 0)] == [
        ("skipped", "time ran out")
    ]


def test_plans_every_instruction_set_tier_and_cell():
    jobs, skipped = check.plan(["cpu", "cuda"], list(CELLS))
    covered = {(job.kernel, job.case.cell) for job in jobs}
    assert covered >= {(f"cpu/{isa}", cell) for isa in instruction_sets() for cell in CELLS}
    assert ("cuda" in skipped) != torch.cuda.is_available()


@pytest.mark.slow
def test_command(capsys):
    pytest.importorskip("triton")
    assert main(["check", "--cell", "gru"]) == 0
    printed = capsys.readouterr().out
    assert all(text in printed for text in ("cpu/", "triton/", "0 with a fault"))
    assert "time ran out" not in printed


def test_checking_nothing_is_no_success(capsys):
    assert check.report([], {"cuda": "no GPU"}) == 1
    assert "nothing could be checked" in capsys.readouterr().out

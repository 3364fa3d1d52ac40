"""A few steps of the random test in `random_steps/`, whose long run takes the same seeds."""

import pytest
import torch

import rnnfuse
from tests.scan.random_steps.compare import Report, run_step

_STEPS = 12


@pytest.mark.parametrize("first", [0, pytest.param(_STEPS, marks=pytest.mark.slow)])
def test_random_steps(first):
    report = Report()
    for seed in range(first, first + _STEPS):
        run_step(seed, 6, report)
    assert not report.failures, "\n".join(report.failures)
    assert report.counts["steps fused forward"] >= _STEPS // 2
    assert report.counts["steps fused backward"] >= _STEPS // 3


@pytest.mark.parametrize(
    ("spoil", "problem"),
    [
        (lambda y: y * 1.001, "state 0 is off"),
        (lambda y: y + (y - y.detach()) * 0.001, "gradient of"),
        (torch.Tensor.detach, "requires_grad of state 0"),
        (lambda y: y + 0 * torch.rand(()), "the next random number"),
    ],
)
def test_a_planted_fault_is_found(spoil, problem, monkeypatch):
    def spoilt(*arguments, scan=rnnfuse.scan, **options):
        (first, *others), ys = scan(*arguments, **options)
        return (spoil(first), *others), ys

    monkeypatch.setattr(rnnfuse, "scan", spoilt)
    run_step(4, 6, report := Report())
    assert problem in "".join(report.failures)

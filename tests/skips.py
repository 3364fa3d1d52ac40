"""A pytest plugin: where `CI` is set, a test that skips for an unexpected reason fails.

A missing package or compiler would otherwise drop whole files of tests from a run that passes.
"""

import os

import pytest
import torch

NO_GPU = "needs an NVIDIA GPU, or make gpu-test"
NO_SIMULATED_GPU = "needs the simulated GPU: make gpu-test"


def expected_reasons():
    """What `.ci/run` cannot install: hardware, the CUDA toolkit, and what torch has removed."""
    reasons = {
        NO_GPU,
        NO_SIMULATED_GPU,
        "needs nvcc",
        "needs two cores",
        "oneDNN has no bfloat16 LSTM on this processor",
    }
    if torch.cuda.is_available():
        reasons |= {
            "needs real clocks",
            "needs TF32",
            "there the loop's own error ends the use of the GPU",
            "this GPU has no such clusters",
            "the idle driver needs the real one to be absent",
        }
    if torch.cuda.device_count() < 2:
        reasons.add("needs two GPUs")
    if torch.__version__ >= "2.16":
        reasons.add("this torch has no TorchScript")
    return reasons


def _fail_if_unexpected(report):
    if os.environ.get("CI") and report.skipped and not hasattr(report, "wasxfail"):
        path, line, message = report.longrepr
        reason = message.removeprefix("Skipped: ")
        if reason not in expected_reasons():
            report.outcome = "failed"
            report.longrepr = f"{path}:{line}: unexpected skip (see tests/skips.py): {reason}"
    return report


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport():
    return _fail_if_unexpected((yield))


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_make_collect_report():
    return _fail_if_unexpected((yield))

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import rnnfuse
from rnnfuse.cells import CELLS
from rnnfuse.layer.options import CallOptions
from rnnfuse.runtime.routing import Modes, route
from rnnfuse.runtime.spec import Call, check
from tests.layers import make, randn


def gru_call(*, steps=4, batch=2, dtype=torch.float32, lengths=None):
    weights = list(torch.nn.GRU(3, 5, dtype=dtype).parameters())
    x = torch.zeros(steps, batch, 3, dtype=dtype)
    return Call(CELLS["gru"], CallOptions(), x, None, weights, lengths)


@pytest.mark.parametrize(
    ("arguments", "modes", "target", "is_fallback"),
    [
        ({}, Modes(), "kernels", False),
        ({}, Modes(compiling=True), "operator", False),
        ({}, Modes(torch_func=True), "operator", False),
        ({"steps": 1}, Modes(torch_func=True), "loop", False),
        ({}, Modes(forward_ad=True), "loop", True),
        ({}, Modes(torch_func=True, functionalising=True), "stock", True),
        ({}, Modes(dispatch_mode=True), "stock", True),
        ({}, Modes(dispatch_mode=True, forced="cpu"), "operator", False),
        ({"lengths": [4, 1]}, Modes(dispatch_mode=True, counting_flops=True), "loop", False),
        ({}, Modes(writing="trace"), "stock", True),
        ({}, Modes(writing="onnx"), "export", True),
        ({"lengths": [4, 1]}, Modes(writing="trace"), "export", True),
        ({"batch": 0}, Modes(), "stock", True),
        ({"dtype": torch.complex64}, Modes(), "stock", True),
        ({"dtype": torch.complex64, "lengths": [4, 1]}, Modes(), "loop", True),
        ({}, Modes(forced="reference"), "loop", False),
    ],
)
def test_where_a_call_runs(arguments, modes, target, is_fallback, passes):
    call = gru_call(**arguments)
    found = route(call, check(call), modes, is_eager=modes == Modes())
    assert (found.target, found.is_fallback) == (target, is_fallback)
    assert found.reason
    assert not passes


def test_a_loop_warns_at_the_users_line_and_explain_gives_the_same_reason():
    layer, x = rnnfuse.GRU(3, 5, dtype=torch.complex64), torch.randn(4, 2, 3, dtype=torch.complex64)
    reason = "there is no kernel for torch.complex64"
    assert rnnfuse.explain(layer, x, lengths=[4, 1]).endswith(f"the eager loop ({reason})")
    with pytest.warns(rnnfuse.EagerLoopWarning, match=reason) as warned:
        layer(x, lengths=[4, 1])
    assert [warning.filename for warning in warned] == [__file__]


def test_explain_does_not_change_the_route_of_a_short_scan():
    arguments = lambda h, x: (torch.tanh(h + x), None), torch.zeros(2, 16), torch.ones(3, 2, 16)
    assert "the plain loop (the call is too short" in rnnfuse.explain(rnnfuse.scan, *arguments)


def test_the_default_on_a_cpu_is_the_cpu_kernel(passes):
    make("lswm")(randn(3, 2, 3))[0].sum().backward()
    assert passes == [("cpu", "forward"), ("cpu", "backward")]


def test_backward_uses_the_backend_of_its_forward(device, passes):
    loss = make("gru", device)(randn(2, 2, 3, device=device))[0].sum()
    with rnnfuse.backend("reference"):
        loss.backward()
    assert passes[-1] == (passes[0][0], "backward")


def test_forcing_is_per_thread_and_nests(passes):
    layer, x = make("gru"), randn(2, 2, 3)
    with rnnfuse.backend("reference"), ThreadPoolExecutor(1) as other:
        other.submit(layer, x).result()
        assert len(passes) == 1
        with rnnfuse.backend("cpu"):
            layer(x)
        layer(x)
    assert len(passes) == 2


def test_a_forced_backend_runs_or_raises():
    with pytest.raises(ValueError, match="unknown backend"), rnnfuse.backend("gpu"):
        pass
    with rnnfuse.backend("cuda"), pytest.raises(rnnfuse.BackendUnavailable, match="cuda"):
        make("lstm")(randn(2, 2, 3))


def test_explain_names_the_kernel_and_the_reason_and_runs_nothing(passes):
    layer, x = make("lstm", num_layers=2), randn(4, 2, 3)
    lines = rnnfuse.explain(layer, x).splitlines()
    assert [line.split(",")[0] for line in lines] == ["lstm 3 -> 5", "lstm 5 -> 5"]
    assert all("cpu/" in line and "the default" in line for line in lines)
    assert "cpu/" in rnnfuse.explain(rnnfuse.LSWM(5, 4), torch.tensor([[1, 2]]))
    with rnnfuse.backend("reference"):
        assert "forced" in rnnfuse.explain(layer, x)
    assert not passes


@pytest.mark.slow
def test_it_runs_without_triton_or_the_cuda_bindings():
    program = """
import sys
sys.modules["triton"] = sys.modules["cuda"] = None
import torch, rnnfuse, rnnfuse.cli
assert "torch._dynamo" not in sys.modules, "it takes seconds to import"
rnnfuse.LSWM(5, 4)(torch.tensor([[1, 2]])).sum().backward()
sys.exit(rnnfuse.cli.main(["info"]))
"""
    environment = {k: v for k, v in os.environ.items() if k != "TRITON_INTERPRET"}
    done = subprocess.run(
        [sys.executable, "-c", program], env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert "backend triton    unavailable" in done.stdout

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import rnnfuse
from tests.layers import make, randn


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

"""A private PyTorch API that only buys speed, or serves one feature, may go away."""

import subprocess
import sys

import pytest
import torch

from rnnfuse import torch_private

# They are hidden only while rnnfuse is imported, since PyTorch's public functions call some.
WITHOUT_OPTIONAL_NAMES = """
from operator import attrgetter
import torch

hidden = []
for path in (
    "_C._DisableFuncTorch _C._autograd._top_saved_tensors_default_hooks _C._is_tracing "
    "_C._is_any_autocast_enabled _C._autograd._profiler_enabled _C._profiler._RecordFunctionFast "
    "_C._get_deterministic_algorithms _C._get_cudnn_deterministic _C._get_cudnn_enabled "
    "_C._any_requires_grad _C._dynamo.guards _C._dynamo.eval_frame _disable_dynamo _foreach_add_ "
    "_foreach_copy_ _assert_async _check _cudnn_rnn _cudnn_rnn_flatten_weight"
).split():
    parent, _, name = path.rpartition(".")
    owner = attrgetter(parent)(torch) if parent else torch
    hidden.append((owner, name, getattr(owner, name)))
    delattr(owner, name)
import rnnfuse
for owner, name, value in hidden:
    setattr(owner, name, value)

stock, x = torch.nn.LSTM(3, 4, 2), torch.randn(70, 2, 3)
fused = rnnfuse.LSTM(3, 4, 2, recompute=True)
fused.load_state_dict(stock.state_dict())
with rnnfuse.backend("cpu"):
    for layer in (stock, fused):
        layer(x)[0].sum().backward()
    with torch.no_grad():
        torch.testing.assert_close(fused(x), stock(x))
torch.testing.assert_close(fused.weight_hh_l0.grad, stock.weight_hh_l0.grad, rtol=1e-4, atol=1e-4)
try:
    fused(torch.nn.utils.rnn.pack_padded_sequence(x, [70, 3]))
except RuntimeError as error:
    print(error)
"""


def test_it_imports_and_trains_without_the_optional_names():
    command = [sys.executable, "-c", WITHOUT_OPTIONAL_NAMES]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "needs torch._C._DisableFuncTorch for packed input" in done.stdout


def test_the_substitute_for_an_alias_reads_the_same_memory_and_is_no_view():
    flat, part = torch.arange(20.0)[3:], ((2, 3), (3, 1), 4)
    substitute = torch_private._alias(flat, *part)
    assert torch.equal(substitute, torch_private.alias(flat, *part))
    assert substitute.data_ptr() == flat[4:].data_ptr()
    assert not substitute._is_view()


@pytest.mark.slow
def test_it_imports_and_trains_without_what_only_export_needs():
    program = """
import sys, torch
del torch.jit._script.script, torch.jit._trace.trace, torch.jit.export, torch._C._set_tracing_state
del torch._pad_packed_sequence
sys.modules["torch._higher_order_ops.scan"] = None
import rnnfuse
rnnfuse.LSWM(5, 4)(torch.tensor([[1, 2]]), [1]).sum().backward()
assert "rnnfuse.export" not in sys.modules
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr

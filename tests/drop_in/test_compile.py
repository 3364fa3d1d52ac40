import subprocess
import sys

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence
from torch.testing import assert_close

import rnnfuse
from rnnfuse.backends import cpu, selection
from rnnfuse.runtime import autograd, reporting
from rnnfuse.runtime.autograd import ops
from rnnfuse.runtime.autograd.signature import flatten
from tests.drop_in.exported import AS_LOOPS, AS_NODES
from tests.drop_in.pairs import (
    DEVICE,
    FUSED,
    HIDDEN,
    WIDTH,
    assert_same_outcome,
    every_kind,
    fused_kernels,
    kernel_calls,
    model_pair,
    outcome,
    pair,
    randn,
)

slow = pytest.mark.slow


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


@pytest.fixture
def _allow_rnn():
    with torch._dynamo.config.patch(allow_rnn=True):
        yield


def counted(function, backend="aot_eager", **options):
    counter = CompileCounterWithBackend(backend)
    return torch.compile(function, backend=counter, **options), counter


def operators(counter):
    return [n for g in counter.graphs for n in g.graph.nodes if n.target is ops.layer_forward]


@slow
@every_kind
def test_by_default_with_no_recompile_for_a_length(kind):
    stock, fused = model_pair(kind)
    compiled, counter = counted(fused)
    compilations = []
    for steps in (4, 9, 13, 40):
        assert_same_outcome(stock, compiled, randn(steps, 3, WIDTH))
        compilations.append(counter.frame_count)
    assert compilations[1] == compilations[-1]
    assert len(operators(counter)) == 2  # for the first length, then for any


@pytest.mark.usefixtures("_allow_rnn")
@pytest.mark.parametrize("kind", ["lstm", pytest.param("gru", marks=slow)])
def test_as_one_graph_with_allow_rnn(kind):
    stock, fused = model_pair(kind)
    compiled, counter = counted(fused, fullgraph=True, dynamic=True)
    for steps in (4, 9):
        assert_same_outcome(stock, compiled, randn(steps, 3, WIDTH))
    assert len(operators(counter)) == 1


@slow
def test_the_model_as_one_graph():
    model = rnnfuse.LSWM(11, HIDDEN).to(DEVICE)
    compiled, counter = counted(model, fullgraph=True, dynamic=True)
    for steps in (4, 9):
        call = torch.randint(11, (3, steps), device=DEVICE), torch.tensor([steps, 0, 2])
        assert_close(outcome(compiled, *call), outcome(model, *call))
        with torch.no_grad():
            assert_close(compiled(*call), model(*call))
    assert len(operators(counter)) == 2


@slow
def test_functions_and_cells_as_one_graph():
    lstm, gru, lswm = (
        kind(WIDTH, WIDTH).to(DEVICE)
        for kind in (rnnfuse.LSTMCell, rnnfuse.GRUCell, rnnfuse.LSWMCell)
    )

    def run(x):
        x = rnnfuse.functional.lstm(x, None, [tuple(lstm.parameters())])[0]
        x = rnnfuse.functional.gru(x, None, [tuple(gru.parameters())])[0]
        x = rnnfuse.functional.lswm(x, None, [lswm.weights()])[0]
        return lswm(gru(lstm(x[-1])[0]))

    compiled, counter = counted(run, fullgraph=True)
    x = randn(4, 3, WIDTH, dtype=torch.float32)
    assert_close(compiled(x), run(x))
    assert len(operators(counter)) == 6


def ragged_call(how, steps):
    x, lengths = randn(steps, 3, WIDTH, dtype=torch.float32), torch.tensor([steps - 1, steps, 2])
    if how == "packed":
        return (pack_padded_sequence(x, lengths, enforce_sorted=False),), {}
    if how == "sorted":
        return (pack_padded_sequence(x, lengths.sort(descending=True).values),), {}
    return (x,), {"lengths": lengths, "resets": x[..., 0] > 0.5, "return_states": True}


@slow
@pytest.mark.usefixtures("_allow_rnn")
@pytest.mark.parametrize(
    ("kind", "how", "backend"),
    [
        ("lstm", "packed", "aot_eager"),
        ("lswm", "sorted", "aot_eager"),
        ("gru", "masked", "inductor"),
    ],
)
def test_ragged_batches_and_recompute(kind, how, backend):
    layer = FUSED[kind](WIDTH, HIDDEN, bidirectional=True, recompute=True).to(DEVICE)
    compiled, counter = counted(layer, backend, fullgraph=True, dynamic=True)
    for steps in (8, 11, 40):
        args, kwargs = ragged_call(how, steps)
        with fused_kernels():
            actual = outcome(compiled, *args, **kwargs)
        assert_close(actual, outcome(layer, *args, **kwargs))
    assert len(operators(counter)) == 1


@slow
@pytest.mark.usefixtures("_allow_rnn")
def test_autocast_under_inductor():
    _, layer = pair("lstm", torch.float32)
    compiled, counter = counted(layer, "inductor", fullgraph=True, dynamic=True)
    for steps in (4, 9):
        x = randn(steps, 3, WIDTH, dtype=torch.float32)
        with torch.autocast(DEVICE, torch.bfloat16):
            assert_close(outcome(compiled, x), outcome(layer, x), rtol=2**-7, atol=1e-5)
    assert len(operators(counter)) == 1


@slow
def test_a_graph_cached_for_another_processor_is_not_reused(monkeypatch):
    """Narrower vectors pad the tape less."""
    layer, x = rnnfuse.LSWMLayer(4, 4), torch.randn(3, 2, 4)
    for isa in cpu.instruction_sets():
        torch.compiler.reset()
        monkeypatch.setattr(autograd.signature, "BUILD", isa)
        monkeypatch.setattr(selection, "get", lambda *_, isa=isa: cpu.CpuBackend(isa))
        assert_close(torch.compile(layer, fullgraph=True)(x), layer(x))


@slow
def test_values_are_checked_when_the_graph_runs():
    layer = rnnfuse.LSWMLayer(WIDTH, HIDDEN).requires_grad_(False)
    compiled, _ = counted(layer, fullgraph=True)
    x, order = torch.randn(4, 2, WIDTH), torch.arange(2)
    with pytest.raises(ValueError, match=r"within \[0, 4\]"):
        compiled(x, lengths=torch.tensor([5, 1]))
    for sizes in ([2, 1, 2], [2, 2, 2], [3, 1, 1]):
        with pytest.raises(RuntimeError, match="batch_sizes"):
            compiled(PackedSequence(torch.randn(5, WIDTH), torch.tensor(sizes), order, order))


@slow
def test_a_compiled_model_follows_the_forced_backend():
    layer, x = rnnfuse.LSWMLayer(WIDTH, HIDDEN).requires_grad_(False), torch.randn(2, 3, WIDTH)
    compiled, counter = counted(layer, "eager")
    expected = layer(x)
    for name, graphs_with_a_kernel in [("reference", 0), ("cpu", 1), ("reference", 1)]:
        with rnnfuse.backend(name), kernel_calls() as calls:
            assert_close(compiled(x), expected)
        assert len(operators(counter)) == graphs_with_a_kernel
        assert bool(calls) == (name == "cpu")
    with rnnfuse.backend("cuda"), pytest.raises(rnnfuse.BackendUnavailable):
        compiled(x)


def recorded_layer(kind, how, **options):
    args, kwargs = ragged_call(how, 4)
    with reporting.dry_run() as found:
        FUSED[kind](WIDTH, HIDDEN, **options).to(DEVICE)(*args, **kwargs)
    layer, _ = found.layers[0]
    return layer


@slow
@pytest.mark.parametrize(
    ("kind", "how", "options"),
    [
        ("lstm", "packed", {"proj_size": 3}),
        ("gru", "masked", {"bidirectional": True, "recurrent_dropout": 0.5, "recompute": True}),
        ("lswm", "sorted", {}),
    ],
)
def test_opcheck(kind, how, options):
    layer = recorded_layer(kind, how, **options)
    signature, tensors = flatten(layer, selection.choose(layer.x), "recompute" in options)
    tensors = [tensor.detach() for tensor in tensors]
    leaves = [t.clone().requires_grad_(k < signature.differentiable) for k, t in enumerate(tensors)]
    # A tape has slots that are never written, so only a call without one can be compared by value.
    structural = ("test_schema", "test_autograd_registration", "test_faketensor")
    torch.library.opcheck(ops.layer_forward, (leaves, *signature), test_utils=structural)
    torch.library.opcheck(ops.layer_forward, (leaves, *signature._replace(save=False)))
    outputs = ops.layer_forward(tensors, *signature)
    torch.library.opcheck(ops.layer_backward, (tensors + outputs, True, True, *signature))


@every_kind
def test_export_at_110_steps_runs_and_trains_at_7(kind):
    stock, fused = model_pair(kind)
    time = torch.export.Dim("time")
    program = torch.export.export(fused, (randn(110, 3, WIDTH),), dynamic_shapes=({0: time},))
    assert len(program.graph.nodes) < 80
    assert_same_outcome(stock, program.module(), randn(7, 3, WIDTH))


@slow
@pytest.mark.parametrize("case", [AS_NODES[2], AS_LOOPS[1], AS_LOOPS[2]], ids=str)
def test_export_keeps_the_options(case, tmp_path):
    model, inputs = case.model(), case.inputs(11, 4)
    program = torch.export.export(model, case.inputs(6, 3), dynamic_shapes=case.dynamic_shapes())
    torch.export.save(program, tmp_path / "model.pt2")
    assert_close(torch.export.load(tmp_path / "model.pt2").module()(*inputs), model(*inputs))


FRESH_PROCESS = """
import sys, torch, rnnfuse
layer, x = rnnfuse.LSWMLayer(4, 4), torch.randn(3, 2, 4)
expected = layer(x)
assert "torch._inductor.decomposition" not in sys.modules
torch.testing.assert_close(torch.compile(layer, fullgraph=True)(x), expected)
"""


@slow
def test_inductor_imported_after_the_operators():
    done = subprocess.run([sys.executable, "-c", FRESH_PROCESS], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr

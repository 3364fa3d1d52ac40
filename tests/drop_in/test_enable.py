"""`enable`: stock modules, untouched, on the kernels."""

import io
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import permutations
from os.path import relpath

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence
from torch.testing import assert_close

import rnnfuse
from tests.drop_in.pairs import floats, fused_kernels, kernel_calls, needs_torchscript, outcome

pytestmark = pytest.mark.filterwarnings(
    "ignore::DeprecationWarning", "ignore::FutureWarning", "ignore:LSTM with projections"
)
DEEP = {"num_layers": 2, "bidirectional": True}
LAYERS = [
    nn.LSTM(3, 5),
    nn.LSTM(3, 5, proj_size=2, bias=False, batch_first=True, **DEEP),
    nn.LSTM(3, 5, proj_size=2),
    nn.GRU(3, 5, batch_first=True, **DEEP),
    nn.GRU(3, 5, bias=False),
    nn.RNN(3, 5, **DEEP),
    nn.RNN(3, 5, nonlinearity="relu"),
]
CELLS = [
    nn.LSTMCell(3, 5),
    nn.GRUCell(3, 5, bias=False),
    nn.RNNCell(3, 5),
    nn.RNNCell(3, 5, nonlinearity="relu"),
]
X = torch.randn(4, 4, 3, generator=torch.Generator().manual_seed(0))
PACKED = pack_padded_sequence(X, [2, 4, 1, 3], enforce_sorted=False)
CALLS = [(m, x) for m in LAYERS for x in (X, X[0], PACKED)]
CALLS += [(m, x) for m in CELLS for x in (X[0], X[0, 0])]
every_call = pytest.mark.parametrize(("module", "x"), CALLS, ids=lambda v: type(v).__name__)


@pytest.fixture(autouse=True)
def _disabled_after():
    yield
    rnnfuse.disable()


def runs_fused(module=LAYERS[0], x=X):
    with kernel_calls() as calls:
        module(x)
    return bool(calls)


def layouts(results):
    return [(part.dtype, part.shape, part.is_contiguous()) for part in floats(results)]


@every_call
def test_results_and_gradients_are_those_of_stock(module, x):
    state = module(x) if module in CELLS else module(x)[1]
    expected, text = outcome(module, x, state), repr(module)
    with rnnfuse.enable():
        with fused_kernels():
            actual = outcome(module, x, state)
        with torch.inference_mode(), fused_kernels():
            assert_close(floats(module(x, state)), expected[0])
    assert_close(actual, expected)
    assert layouts(actual[0]) == layouts(expected[0])
    assert repr(module) == text


@every_call
def test_autocast_returns_the_dtypes_of_stock(module, x):
    with torch.autocast("cpu"):
        try:
            expected = floats(module(x))
        except RuntimeError:
            pytest.skip("oneDNN has no bfloat16 LSTM on this processor")
        with rnnfuse.enable(), fused_kernels():
            assert_close(floats(module(x)), expected, rtol=2**-5, atol=2**-5)


def test_dropout_draws_the_masks_of_stock():
    def run():
        torch.manual_seed(1)
        return outcome(layer, X)

    layer = nn.GRU(3, 5, 3, dropout=0.5, batch_first=True)
    expected = run()
    with rnnfuse.enable(), fused_kernels():
        assert_close(run(), expected)


@pytest.mark.parametrize("x", [X, PACKED], ids=["dense", "packed"])
@pytest.mark.parametrize("dropout", [0.0, 0.5, 1.0])
@pytest.mark.parametrize("make", [nn.LSTM, nn.GRU, nn.RNN])
def test_dropout_leaves_the_generator_where_stock_does(make, dropout, x):
    def run():
        torch.manual_seed(1)
        return outcome(layer, x), floats(torch.no_grad()(layer)(x)), torch.rand(3)

    layer = make(3, 5, 3, dropout=dropout, bidirectional=True)
    expected = run()
    with rnnfuse.enable(), fused_kernels():
        assert_close(run(), expected)


def restrided(tensor):
    """With its dimensions in every order, dense and with gaps, and then broadcast along each."""
    for order in permutations(range(tensor.dim())):
        inverse = [order.index(axis) for axis in range(tensor.dim())]
        dense = tensor.permute(order).contiguous()
        yield dense.permute(inverse)
        yield torch.stack([dense, dense], -1)[..., 0].permute(inverse)
    for axis in range(tensor.dim()):
        yield tensor.narrow(axis, 0, 1).expand_as(tensor)


@pytest.mark.parametrize("module", [*LAYERS, *CELLS], ids=lambda module: type(module).__name__)
def test_strides_are_stocks_whatever_those_of_the_arguments(module):
    x = X[0] if module in CELLS else X
    state = [part.detach() for part in floats(module(x) if module in CELLS else module(x)[1])]
    calls = [(other, state) for other in restrided(x)]
    for k, part in enumerate(state):
        calls += [(x, [*state[:k], other, *state[k + 1 :]]) for other in restrided(part)]

    def strides():
        results = (module(x, tuple(state) if state[1:] else state[0]) for x, state in calls)
        return [[part.stride() for part in floats(result)] for result in results]

    expected = strides()
    with rnnfuse.enable(), fused_kernels():
        assert strides() == expected


def test_it_nests_and_is_undone_completely():
    table = torch._C._dispatch_dump_table("aten::lstm.input")
    assert not runs_fused()
    with rnnfuse.enable():
        with rnnfuse.enable():
            assert runs_fused()
        assert runs_fused()
    assert not runs_fused()
    rnnfuse.enable(), rnnfuse.enable()
    with rnnfuse.enable():
        pass
    assert runs_fused()
    with rnnfuse.enable():
        rnnfuse.disable()
        assert not runs_fused()
    assert torch._C._dispatch_dump_table("aten::lstm.input") == table


def test_threads_run_while_it_comes_and_goes():
    layer, expected = LAYERS[3], LAYERS[3](X)
    with ThreadPoolExecutor(2) as pool:
        with rnnfuse.enable():
            assert pool.submit(runs_fused).result()
        results = [pool.submit(layer, X) for _ in range(300)]
        while not results[-1].done():
            with rnnfuse.enable():
                pass
        assert_close([result.result() for result in results], [expected] * 300)


def test_what_the_kernels_cannot_do_goes_to_pytorch():
    layer, x = nn.GRU(3, 5, dtype=torch.complex64), X.to(torch.complex64)
    gradient = torch.func.grad(lambda x: LAYERS[4](x)[0].sum())
    expected = layer(x), LAYERS[0](X[:, :0]), gradient(X)
    with pytest.raises(RuntimeError) as stock_error:
        CELLS[0](X[0, :, :2])
    with rnnfuse.enable():
        with kernel_calls() as calls:
            assert_close((layer(x), LAYERS[0](X[:, :0]), gradient(X)), expected)
            assert_close(rnnfuse.accelerate(layer)(x), expected[0])
        assert not calls
        with pytest.raises(RuntimeError) as error:
            CELLS[0](X[0, :, :2])
        assert str(error.value) == str(stock_error.value)
        with rnnfuse.backend("cpu"), pytest.raises(rnnfuse.BackendUnavailable):
            rnnfuse.restore(layer)(x)


def test_storage_that_has_shrunk_is_not_handed_on():
    cell = nn.GRUCell(3, 5)
    cell.weight_hh.untyped_storage().resize_(16)
    with rnnfuse.enable(), pytest.raises(RuntimeError, match="resized"):
        cell(X[0])


def test_inference_mode_on_this_device_and_on_others():
    with rnnfuse.enable(), torch.inference_mode():
        assert runs_fused()
        assert nn.GRU(3, 5, device="meta")(X.to("meta"))[0].shape == (4, 4, 5)


def test_a_mistake_in_dtypes_is_still_one():
    cell = nn.GRUCell(3, 5).bfloat16()
    with rnnfuse.enable(), pytest.raises(RuntimeError, match="dtype"):
        cell(X[0].bfloat16(), torch.zeros(4, 5))


def test_second_derivatives():
    layer = nn.LSTM(3, 2, batch_first=True).double()
    with rnnfuse.enable(), fused_kernels():
        assert torch.autograd.gradgradcheck(
            lambda x: layer(x)[0], X[:2, :2].double().requires_grad_()
        )


class Both(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.cell = nn.LSTM(3, 5), nn.GRUCell(5, 5)

    def forward(self, x):
        return self.cell(self.layer(x)[0][-1]).sin()


@needs_torchscript
@pytest.mark.parametrize(
    "record",
    [torch.jit.script, lambda m: torch.jit.trace(m, X)] if hasattr(torch.jit, "script") else [],
)
def test_files_are_stock_and_run_fused(record):
    model, file = Both(), io.BytesIO()
    expected, graph = model(X), record(model).inlined_graph
    with rnnfuse.enable():
        recorded = record(model)
        torch.jit.save(recorded, file)
        loaded = torch.jit.load(io.BytesIO(file.getvalue()))
        for _ in range(4):  # the profiling executor rewrites the graph after its first runs
            with kernel_calls() as calls:
                assert_close(loaded(X), expected)
            assert len(calls) == 1 + ("gru_cell" in str(graph))  # a trace has only its parts
        assert rnnfuse.explain(loaded, X).startswith("lstm 3 -> 5")
    assert [n.kind() for n in recorded.inlined_graph.nodes()] == [n.kind() for n in graph.nodes()]


@pytest.mark.slow
def test_an_exported_program_is_stock_and_runs_fused():
    model = Both()
    targets = [node.target for node in torch.export.export(model, (X,)).graph.nodes]
    with rnnfuse.enable():
        program = torch.export.export(model, (X,))
        assert [node.target for node in program.graph.nodes] == targets
        assert runs_fused(program.module())
        decomposed = [str(node.target) for node in program.run_decompositions().graph.nodes]
    assert not [name for name in decomposed if "lstm" in name or "gru" in name]


@pytest.mark.slow
@pytest.mark.parametrize("allow_rnn", [False, True])
def test_compile(allow_rnn):
    model = Both()
    expected = outcome(model, X)
    torch.compiler.reset()
    with rnnfuse.enable(), torch._dynamo.config.patch(allow_rnn=allow_rnn), kernel_calls() as calls:
        assert_close(outcome(torch.compile(model, backend="aot_eager"), X), expected)
    assert allow_rnn or calls
    torch.compiler.reset()
    with torch._dynamo.config.patch(allow_rnn=allow_rnn):
        assert_close(outcome(torch.compile(model, backend="aot_eager"), X), expected)


SCRIPT = """
import logging.config, os, sys, threading, torch, beside
assert __name__ == "__main__" and sys.argv[1:] == ["--help", "-x"], sys.argv
assert os.path.isabs(__file__)
logging.config.dictConfig({"version": 1})
def after_the_script():
    threading.main_thread().join()
    for batch in sys.modules["__main__"].BATCHES:
        torch.nn.GRU(3, 5, 2)(torch.randn(4, batch, 3))
BATCHES = 1, 2
threading.Thread(target=after_the_script).start()
torch.nn.LSTMCell(3, 5, dtype=torch.complex64)(torch.randn(2, 3, dtype=torch.complex64))
sys.exit(7)
"""


@pytest.mark.slow
def test_run_reports_what_was_fused(tmp_path):
    (tmp_path / "beside.py").touch()
    (tmp_path / "script.py").write_text(SCRIPT)
    command = [
        sys.executable,
        "-m",
        "rnnfuse",
        "run",
        relpath(tmp_path / "script.py"),
        "--help",
        "-x",
    ]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 7, done.stderr
    assert done.stderr.splitlines()[-3:] == [
        "rnnfuse:",
        "  fused: gru 3 -> 5, 2 layers, float32 on cpu",
        "  not fused: lstm, on PyTorch's own operator (there is no kernel for torch.complex64)",
    ]

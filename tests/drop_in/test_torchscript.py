import io
import pickle
import subprocess
import sys
import warnings

import pytest
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
from torch.testing import assert_close

import rnnfuse
from tests.drop_in.exported import AS_LOOPS, AS_NODES
from tests.drop_in.pairs import FUSED, HIDDEN, WIDTH, Model, every_kind, needs_torchscript, outcome
from tests.stored import ScaledLSTM

pytestmark = [
    needs_torchscript,
    pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning"),
]


def reloaded(compiled):
    file = io.BytesIO()
    torch.jit.save(compiled, file)
    return torch.jit.load(io.BytesIO(file.getvalue()))


@pytest.mark.parametrize("case", AS_NODES + AS_LOOPS, ids=str)
def test_a_trace_runs_at_other_sizes(case):
    model, inputs = case.model(), case.inputs(11, 4)
    with warnings.catch_warnings():
        warnings.simplefilter("error", torch.jit.TracerWarning)
        traced = reloaded(torch.jit.trace(model, case.inputs(6, 3)))
    assert_close(traced(*inputs), model(*inputs))


@pytest.mark.parametrize("case", AS_NODES + AS_LOOPS, ids=str)
def test_script_alone(case):
    layer = case.model().rnn
    x, *rest = case.inputs(11, 4)
    keywords = dict(zip(case.call, rest, strict=False))
    scripted = reloaded(torch.jit.script(layer))
    assert scripted.state_dict().keys() == layer.state_dict().keys()
    assert_close(outcome(scripted, x, **keywords), outcome(layer, x, **keywords))


class PacksAndPads(nn.Module):
    def __init__(self, rnn):
        super().__init__()
        self.rnn = rnn

    def forward(self, x: Tensor, lengths: Tensor):
        self.rnn.flatten_parameters()
        _, state = self.rnn(x, lengths=lengths)
        packed, state = self.rnn(pack_padded_sequence(x, lengths, enforce_sorted=False), state)
        return pad_packed_sequence(packed)[0], state, self.rnn(input=x[:, 0])


@every_kind
@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")  # from PyTorch's packing
def test_inside_a_parent_which_stays_fused(kind):
    model = PacksAndPads(FUSED[kind](WIDTH, HIDDEN, 2, bidirectional=True))
    layer, before = model.rnn, set(vars(model.rnn))
    example = torch.randn(6, 3, WIDTH), torch.tensor([2, 6, 4])
    inputs = torch.randn(9, 4, WIDTH), torch.tensor([3, 9, 1, 7])
    for compiled in (torch.jit.trace(model, example), torch.jit.script(model)):
        assert_close(reloaded(compiled)(*inputs), model(*inputs))
    assert (model.rnn, type(layer), set(vars(layer))) == (layer, FUSED[kind], before)
    assert_close(pickle.loads(pickle.dumps(model))(*inputs), model(*inputs))


class Steps(nn.Module):
    def __init__(self, cell):
        super().__init__()
        self.cell = cell

    def forward(self, x: Tensor):
        return self.cell(x, self.cell(x)), self.cell(x[0], self.cell(x[1]))


@pytest.mark.parametrize("kind", [rnnfuse.LSTMCell, rnnfuse.GRUCell, rnnfuse.LSWMCell])
def test_cells(kind):
    cell, x = kind(WIDTH, HIDDEN), torch.randn(4, WIDTH)
    for model in (cell, Steps(cell)):
        for compiled in (torch.jit.trace(model, x[:2]), torch.jit.script(model)):
            assert_close(reloaded(compiled)(x), model(x))


def in_a_script_module(child):
    class Parent(torch.jit.ScriptModule):
        def __init__(self):
            super().__init__()
            self.child = child

        @torch.jit.script_method
        def forward(self, x):
            return self.child(x)

    return Parent()


@pytest.mark.parametrize(
    "new",
    [
        *(nn.LSTM, nn.GRU, nn.RNN, nn.LSTMCell, nn.GRUCell, nn.RNNCell, ScaledLSTM),
        *(rnnfuse.LSWMLayer, rnnfuse.LSWMCell),
        lambda *sizes: rnnfuse.LSTM(*sizes, layer_norm=True),
        lambda *sizes: nn.Sequential(nn.GRU(*sizes)),
    ],
)
def test_inside_a_subclass_of_script_module(new):
    layer, x = rnnfuse.accelerate(new(WIDTH, HIDDEN)), torch.randn(4, WIDTH)
    parent = in_a_script_module(layer)
    assert_close(reloaded(parent)(x), layer(x))
    for scripted, own in zip(parent.parameters(), layer.parameters(), strict=True):
        assert scripted is own
    assert_close(torch.jit.trace(layer, x)(x), layer(x))  # which scripting left as it was


def test_lswm_inside_a_subclass_of_script_module():
    model, tokens = rnnfuse.LSWM(11, HIDDEN, padding_idx=0), torch.randint(11, (3, 6))
    assert_close(reloaded(in_a_script_module(model))(tokens), model(tokens))
    model.W_q.register_forward_hook(lambda *_: None)
    with pytest.raises(NotImplementedError, match="W_q has a hook"):
        in_a_script_module(model)


class ExportsAStep(Steps):
    @torch.jit.export
    def step(self, x: Tensor):
        return self.cell(x)


@pytest.mark.parametrize("new", [nn.LSTMCell, nn.GRUCell, nn.RNNCell])
def test_a_trace_compiles_an_exported_method_that_calls_a_cell(new):
    model, x = rnnfuse.accelerate(ExportsAStep(new(WIDTH, HIDDEN))), torch.randn(4, WIDTH)
    traced = reloaded(torch.jit.trace(model, x[:2]))
    assert_close((traced(x), traced.step(x)), (model(x), model.step(x)))


@pytest.mark.slow
def test_files_load_without_rnnfuse(tmp_path):
    models = [(Model(kind(WIDTH, HIDDEN)), torch.randn(9, 4, WIDTH)) for kind in FUSED.values()]
    models.append((rnnfuse.LSWM(11, HIDDEN), torch.randint(11, (9, 4))))
    for k, (model, x) in enumerate(models):
        torch.jit.script(model).save(tmp_path / f"{k}-script.pt")
        torch.jit.trace(model, x[:3, :2]).save(tmp_path / f"{k}-trace.pt")
        torch.save((x, model(x).detach()), tmp_path / f"{k}.values")
    program = """
import glob, sys, torch
sys.modules["rnnfuse"] = None
for file in glob.glob("*.pt"):
    x, expected = torch.load(file[0] + ".values")
    torch.testing.assert_close(torch.jit.load(file)(x), expected)
    print(file)
"""
    done = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, capture_output=True)
    assert len(done.stdout.split()) == 8, done.stderr.decode()


@every_kind
def test_a_scripted_layer_keeps_its_dropout(kind):
    x = torch.randn(6, 3, WIDTH)
    for options in ({"dropout": 0.5}, {"recurrent_dropout": 0.5}):
        layer = FUSED[kind](WIDTH, HIDDEN, 2, **options)
        scripted = torch.jit.script(layer)
        assert not scripted(x)[0].equal(scripted(x)[0])
        assert_close(scripted.eval()(x), layer.eval()(x))


def test_script_refuses_return_states():
    class WantsStates(PacksAndPads):
        def forward(self, x: Tensor):
            return self.rnn(x, return_states=True)

    with pytest.raises(RuntimeError, match="return_states"):
        torch.jit.script(WantsStates(rnnfuse.GRU(WIDTH, HIDDEN)))


def test_a_subclass_keeps_its_own_forward():
    class Doubles(rnnfuse.GRUCell):
        def forward(self, x: Tensor):
            return 2 * x

    x = torch.randn(3, WIDTH)
    assert_close(torch.jit.script(Doubles(WIDTH, HIDDEN))(x), 2 * x)
    assert_close(torch.jit.script(nn.Sequential(Doubles(WIDTH, HIDDEN)))(x), 2 * x)


@every_kind
def test_a_scripted_layer_checks_its_input(kind):
    scripted, x = torch.jit.script(FUSED[kind](WIDTH, HIDDEN)), torch.randn(6, 3, WIDTH)
    for message, call in {
        r"hidden\[0\]": lambda: scripted(x, scripted(x[:, :1])[1]),
        "last dimension": lambda: scripted(x[..., :1]),
        "within": lambda: scripted(x, lengths=torch.tensor([1, 7, 2])),
        "resets": lambda: scripted(x, resets=torch.zeros(6, 1, dtype=torch.bool)),
    }.items():
        with pytest.raises(torch.jit.Error, match=message):
            call()


def test_a_forced_kernel_is_not_traced_into_something_else():
    layer, x = rnnfuse.GRU(WIDTH, HIDDEN), torch.randn(6, 3, WIDTH)
    with rnnfuse.backend("cpu"), pytest.raises(rnnfuse.BackendUnavailable, match="traced"):
        torch.jit.trace(layer, x)

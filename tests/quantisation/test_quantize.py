"""`rnnfuse.quantize` as a user meets it."""

import copy
import io
import pickle

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, prune

import rnnfuse
from rnnfuse.backends.cpu import CpuBackend, instruction_sets
from rnnfuse.quantisation import rounding
from tests.quantisation.simulation import LAYERS, error, flat, for_features, running_on

each_dtype = pytest.mark.parametrize("dtype", [torch.int8, torch.float16])


class Subclass(nn.GRU):
    pass


class Everything(nn.Module):
    def __init__(self, width=20):
        super().__init__()
        stock = nn.LSTM, nn.GRU, nn.RNN, nn.LSTMCell, nn.GRUCell, nn.RNNCell, Subclass
        ours = rnnfuse.LSTM, rnnfuse.GRUCell, rnnfuse.LSWMLayer, rnnfuse.LSWMCell
        self.layers = nn.ModuleList(kind(width - 3, width) for kind in (*stock, *ours))
        self.lswm, self.head = rnnfuse.LSWM(5, width), nn.Linear(width, 2)

    def forward(self, x):
        tokens = (x > 0).long()[:, :4]
        return [layer(x) for layer in self.layers], self.head(self.lswm(tokens))


X = torch.randn(6, 17, generator=torch.Generator().manual_seed(1))


def saved(value):
    file = io.BytesIO()
    torch.save(value, file)
    file.seek(0)
    return file


@pytest.mark.parametrize(("dtype", "bound"), [(torch.int8, 0.02), (torch.float16, 5e-4)])
@torch.no_grad()
def test_it_converts_every_layer_in_place(dtype, bound, passes):
    model = Everything()
    expected = model(X)
    passes.clear()
    assert rnnfuse.quantize(model, dtype) is model
    assert not model.training
    matrices = [name for name, p in model.named_parameters() if p.dim() == 2]
    assert matrices == ["lswm.embedding.weight", "head.weight"]
    results = model(X)
    assert passes == [("cpu", "forward")] * 12
    for result, wanted in zip([*results[0], results[1]], [*expected[0], expected[1]], strict=True):
        assert 0 < error(result, wanted) < bound
    assert isinstance(model.layers[6], Subclass)
    assert torch.equal(flat(rnnfuse.quantize(model, dtype)(X)), flat(results))


@each_dtype
@torch.no_grad()
def test_copies_and_files_give_the_same_results(dtype):
    model = rnnfuse.quantize(Everything(), dtype)
    loaded = rnnfuse.quantize(Everything(), dtype)
    loaded(X)  # what is prepared for its first weights must not outlast them
    loaded.load_state_dict(torch.load(saved(model.state_dict()), weights_only=True))
    for other in (loaded, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert torch.equal(flat(other(X)), flat(model(X)))
        torch.testing.assert_close(other.state_dict(), model.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(("dtype", "share"), [(torch.int8, 0.27), (torch.float16, 0.51)])
def test_the_size_of_a_state_dict(dtype, share):
    layer = nn.LSTM(256, 256)
    before = len(saved(layer.state_dict()).read())
    assert len(saved(rnnfuse.quantize(layer, dtype).state_dict()).read()) < share * before


@each_dtype
def test_nothing_stored_depends_on_the_instruction_set(dtype):
    layer, x = nn.GRU(17, 21), X[:, None]
    here = rnnfuse.quantize(copy.deepcopy(layer), dtype)
    expected, stored = here(x), pickle.dumps(here)
    with running_on(CpuBackend(instruction_sets()[-1])):
        there = rnnfuse.quantize(layer, dtype)
        torch.testing.assert_close(there.state_dict(), here.state_dict(), rtol=0, atol=0)
        assert error(pickle.loads(stored)(x), expected) < 0.02


def test_the_format_of_version_1():
    cell = rnnfuse.quantize(nn.RNNCell(2, 2, nonlinearity="relu", bias=False))
    stored = {
        "quantisation_version": torch.tensor(1),
        "weight_ih_float16": torch.tensor([[63.5, 0], [-16, 31.75]], dtype=torch.float16),
        "weight_hh_int8": torch.tensor([[0, 127], [0, 0]], dtype=torch.int8),
        "weight_hh_scales": torch.tensor([2.0, 0.0]),
    }
    cell.load_state_dict(stored)
    torch.testing.assert_close(cell.state_dict(), stored)
    result = cell(torch.ones(2), torch.tensor([0.0, 1.0]))
    torch.testing.assert_close(result, torch.tensor([63.5 + 254, 15.75]), rtol=1e-4, atol=0)


def test_the_format_of_version_2():
    cell = rnnfuse.quantize(nn.RNNCell(2, 2, nonlinearity="relu", bias=False))
    stored = {
        "quantisation_version": torch.tensor(2),
        "weight_ih_float16": torch.tensor([[1.5, 0], [-1, 2]], dtype=torch.float16),
        "weight_ih_column_scales": torch.tensor([2.0**-30, 4.0]),
        "weight_hh_int8": torch.tensor([[0, 127], [0, 0]], dtype=torch.int8),
        "weight_hh_scales": torch.tensor([2.0, 0.0]),
        "weight_hh_column_scales": torch.ones(2),
    }
    cell.load_state_dict(stored)
    torch.testing.assert_close(cell.state_dict(), stored, rtol=0, atol=0)
    result = cell(torch.tensor([2.0**30, 1.0]), torch.tensor([0.0, 1.0]))
    torch.testing.assert_close(result, torch.tensor([1.5 + 254, 7.0]), rtol=1e-4, atol=0)


@each_dtype
def test_column_scales_come_and_go_with_the_file(dtype):
    sizes = torch.logspace(0, 7, 17)
    plain = rnnfuse.quantize(nn.GRU(17, 8), dtype)
    scaled = rnnfuse.quantize(for_features(nn.GRU(17, 8), sizes), dtype)
    for source, target, x in ((scaled, plain, X * sizes), (plain, scaled, X)):
        loaded = copy.deepcopy(target)
        loaded(x)  # what is prepared for its first weights must not outlast them
        loaded.load_state_dict(torch.load(saved(source.state_dict()), weights_only=True))
        loaded.load_state_dict({}, strict=False)
        for other in (loaded, pickle.loads(pickle.dumps(source))):
            assert torch.equal(flat(other(x)), flat(source(x)))
            torch.testing.assert_close(other.state_dict(), source.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("quantisation_version", torch.tensor(3), "is 3, and this release of rnnfuse reads 1 to 2"),
        ("quantisation_version", torch.tensor(2), "Missing key.*weight_ih_l0_column_scales"),
        ("weight_ih_l0_column_scales", torch.tensor([0.0, 1.0]), "must be positive"),
        ("weight_ih_l0_column_scales", torch.ones(3), r"of shape \[2\], got"),
        ("weight_hh_l0_int8", torch.zeros(9, 4, dtype=torch.int8), r"of shape \[9, 3\], got"),
        ("weight_hh_l0_int8", torch.zeros(9, 3), "must be a torch.int8 tensor"),
        ("weight_hh_l0_int8", torch.full((9, 3), -128, dtype=torch.int8), r"\[-127, 127\]"),
        ("weight_hh_l0_scales", torch.full((9,), torch.nan), "must be finite"),
    ],
)
def test_a_damaged_state_dict(key, value, message):
    layer = rnnfuse.quantize(nn.GRU(2, 3))
    with pytest.raises(RuntimeError, match=message):
        layer.load_state_dict(layer.state_dict() | {key: value})


def test_float32_and_int8_do_not_load_each_other():
    plain, int8 = nn.GRU(2, 3), rnnfuse.quantize(nn.GRU(2, 3))
    with pytest.raises(RuntimeError, match=r"Missing key.*weight_hh_l0_int8"):
        int8.load_state_dict(plain.state_dict())
    assert "weight_ih_l0" in plain.load_state_dict(int8.state_dict(), strict=False).missing_keys


def _with_nan():
    layer = nn.GRU(2, 3)
    layer.weight_hh_l0.data[1, 1] = torch.nan
    return layer


def _hooked():
    layer = rnnfuse.LSWMCell(3, 3)
    layer.W_q.register_forward_hook(lambda *_: None)
    return layer


class OwnForward(nn.LSTM):
    def forward(self, x):
        return x @ self.weight_ih_l0.T


@pytest.mark.parametrize(
    ("new", "reason"),
    [
        (lambda: nn.GRU(2, 3).double(), "torch.float64 on cpu"),
        (lambda: nn.GRU(2, 3, device="meta"), "on meta"),
        (lambda: prune.identity(nn.GRU(2, 3), "weight_hh_l0"), "weight_hh_l0 is pruned"),
        (lambda: parametrizations.weight_norm(nn.GRUCell(2, 3), "weight_ih"), "parametrised"),
        (lambda: rnnfuse.quantize(nn.GRU(2, 3), torch.float16), "to torch.float16 already"),
        (lambda: OwnForward(2, 3), "overrides forward"),
        (_with_nan, "weight_hh_l0 has a value that torch.int8 cannot hold"),
        (_hooked, "W_q has a hook"),
    ],
)
def test_a_layer_that_cannot_be_converted_is_named_and_nothing_changes(new, reason):
    model = nn.ModuleDict({"good": nn.LSTM(2, 3), "bad": new()})
    keys = list(model.state_dict())
    with pytest.raises(ValueError, match=rf"model\.bad: .*{reason}"):
        rnnfuse.quantize(model)
    assert (type(model.good), model.training, list(model.state_dict())) == (nn.LSTM, True, keys)


def test_a_failure_on_the_way_changes_nothing(monkeypatch):
    model, results = Everything(), iter([rounding.to_int8] * 5)
    keys = list(model.state_dict())
    monkeypatch.setattr(rounding, "to_int8", lambda weight: next(results, None)(weight))
    with pytest.raises(TypeError, match="not callable"):
        rnnfuse.quantize(model)
    assert (type(model.layers[0]), list(model.state_dict())) == (nn.LSTM, keys)


def test_bad_arguments():
    with pytest.raises(ValueError, match="dtype must be one of"):
        rnnfuse.quantize(nn.GRU(2, 3), torch.bfloat16)
    with pytest.warns(rnnfuse.NotConvertedWarning, match="no recurrent layer"):
        rnnfuse.quantize(nn.Linear(2, 3))


@pytest.mark.parametrize(
    ("sizes", "stored"),
    [((40, 64, 3), torch.float16), ((16, 8, 2), torch.float16), ((64, 64, 2), torch.int8)],
)
def test_a_small_input_matrix_stays_in_float16(sizes, stored):
    layer = rnnfuse.quantize(nn.GRU(*sizes))
    assert layer.weight_ih_l0.stored == stored
    assert layer.weight_hh_l0.stored == layer.weight_ih_l1.stored == torch.int8


@torch.no_grad()
def test_features_of_very_different_sizes():
    layer, sizes = nn.LSTM(10, 64), torch.logspace(-2, 2, 10)
    layer.weight_ih_l0.div_(sizes)
    x = torch.randn(20, 3, 10) * sizes
    expected = layer(x)
    assert error(rnnfuse.quantize(layer)(x), expected) < 0.005


@each_dtype
@pytest.mark.parametrize("exponents", [(7, 7), (-7, -7), (0, 7), (-25, 25)], ids=str)
@pytest.mark.parametrize("width", [8, 70], ids=["narrow", "wide"])
@pytest.mark.parametrize("cell", LAYERS)
@torch.no_grad()
def test_the_size_of_the_features_does_not_matter(cell, width, exponents, dtype, passes):
    sizes, x = torch.logspace(*exponents, width), torch.randn(9, 3, width)
    layer = LAYERS[cell](width, 33, bidirectional=True)
    rescaled = for_features(copy.deepcopy(layer), sizes)
    expected = layer(x)
    passes.clear()
    at_unit_size = error(rnnfuse.quantize(layer, dtype)(x), expected)
    assert error(rnnfuse.quantize(rescaled, dtype)(x * sizes), expected) < 3 * at_unit_size
    assert passes == [("cpu", "forward")] * 2


@torch.no_grad()
def test_a_later_matrix_keeps_its_small_weights_in_float16():
    """A ReLU's output has no bound, so any matrix may read large values."""
    layer = nn.RNN(8, 33, 2, nonlinearity="relu")
    layer.weight_ih_l1.div_(1e7)
    x = torch.randn(9, 3, 8) * 1e7
    expected = layer(x)[0]
    assert error(rnnfuse.quantize(layer, torch.float16)(x)[0], expected) < 1e-3


@pytest.mark.parametrize("scaled", ["W_f", "W_i"])
@torch.no_grad()
def test_column_scales_do_not_reach_another_matrix_of_the_same_operand(scaled):
    layer, x = rnnfuse.LSWMLayer(17, 17), X[:, None]
    getattr(layer.cells[0], scaled).weight[:, :9] *= 1e-6
    expected = layer(x)
    assert error(rnnfuse.quantize(layer, torch.float16)(x), expected) < 1e-3


@pytest.mark.parametrize("flaw", ["outlier", "sparse column", "unused columns"])
@torch.no_grad()
def test_uneven_weights_on_even_features(flaw):
    layer, x = nn.GRU(64, 64), torch.randn(9, 3, 64)
    if flaw == "outlier":
        layer.weight_ih_l0[5, 5] = 10
    elif flaw == "sparse column":
        layer.weight_ih_l0[:, 5] = 0
        layer.weight_ih_l0[5, 5] = 0.1
    else:
        layer.weight_ih_l0[:, :16] *= 1e-3
        layer.weight_ih_l0[:, 16:32] = 0
    expected = layer(x)
    assert error(rnnfuse.quantize(layer)(x), expected) < 0.02
    assert layer.weight_ih_l0.has_column_scales == (flaw == "unused columns")


def test_tied_weights_stay_tied():
    model = nn.ModuleList([nn.GRUCell(20, 20), nn.GRUCell(20, 20)])
    model[1].weight_ih = model[0].weight_hh
    rnnfuse.quantize(model)
    assert model[1].weight_ih is model[0].weight_hh


@each_dtype
@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_a_call_builds_no_graph(dtype, backend):
    """A stream would otherwise keep a node for every call, through its state."""
    model = rnnfuse.quantize(Everything(), dtype)
    with rnnfuse.backend(backend):
        layers, classified = model(X)
        published = model.lswm(torch.tensor([[1, 2]]), return_state=True)
    assert not flat((layers, published)).requires_grad
    classified.sum().backward()  # what comes after the layers still trains
    assert [name for name, p in model.named_parameters() if p.grad is not None] == [
        "head.weight",
        "head.bias",
    ]


def test_reset_parameters_is_refused_and_changes_nothing():
    model = rnnfuse.quantize(Everything())
    before = copy.deepcopy(model.state_dict())
    for layer in (*model.layers, model.lswm):
        with pytest.raises(RuntimeError, match="its weights cannot be reset"):
            layer.reset_parameters()
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_training_is_refused():
    model = rnnfuse.quantize(Everything())
    model.lswm.embedding.requires_grad_()
    layers, published = model(X.clone().requires_grad_())
    state = torch.zeros(1, 20, requires_grad=True)
    for result in (*layers, published, model.layers[1](X, state)):
        with pytest.raises(RuntimeError, match="inference only, and has no gradient"):
            flat(result).sum().backward()
    with pytest.raises(RuntimeError, match="inference only, and this one is in training mode"):
        model.train()(X)


def test_what_else_is_refused():
    layer = rnnfuse.quantize(nn.LSTM(17, 4))
    for x in (X.to("meta"), X.double()):
        with pytest.raises(RuntimeError, match="a quantised layer runs on the CPU, on float32"):
            copy.deepcopy(layer).to(x)(x)
    with pytest.raises(rnnfuse.BackendUnavailable, match="cpu backend"), rnnfuse.backend("triton"):
        layer(X)
    with pytest.raises(ValueError, match="cannot restore model: it is quantised"):
        rnnfuse.restore(layer)
    with pytest.raises(TypeError, match="dequantize"):
        nn.functional.linear(X, layer.weight_ih_l0)
    with pytest.raises(NotImplementedError, match="cannot be exported"):
        torch.export.export(layer, (X,))
    layer.weight_ih_l0 = nn.Parameter(layer.weight_ih_l0.dequantize())
    with pytest.raises(RuntimeError, match="weight_ih was not quantised together"):
        layer(X)


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")
@pytest.mark.filterwarnings("ignore:.*deprecated")
@pytest.mark.parametrize("kind", [nn.GRU, rnnfuse.LSWMLayer])
def test_torchscript_is_refused(kind):
    layer = rnnfuse.quantize(kind(17, 4))

    class Parent(torch.jit.ScriptModule):
        def __init__(self, child):
            super().__init__()
            self.child = child

    for convert in (torch.jit.script, lambda module: torch.jit.trace(module, (X,)), Parent):
        with pytest.raises(NotImplementedError, match="cannot be exported"):
            convert(layer)


@torch.no_grad()
def test_autocast_explain_and_repr():
    layer = rnnfuse.quantize(nn.LSTM(17, 40))
    with torch.autocast("cpu"):
        narrow = layer(X)
    assert narrow[0].dtype == torch.bfloat16
    assert error(narrow, layer(X)) < 0.02
    assert "int8 weights" in rnnfuse.explain(layer, X)
    assert "weights=torch.int8" in repr(layer)


@pytest.mark.slow
@torch.no_grad()
def test_it_runs_under_torch_compile(passes):
    layer = rnnfuse.quantize(nn.GRU(17, 8))
    compiled = torch.compile(lambda x: layer(x * 2)[0] + 1, backend="eager")
    assert torch.equal(compiled(X), layer(X * 2)[0] + 1)
    assert len(passes) == 2


def test_rounding_keeps_the_error_out_of_the_directions_that_training_favoured():
    directions = torch.randn(4, 300)
    weight = torch.randn(200, 4) @ directions + torch.randn(200, 300)
    values, scales = rounding.to_int8(weight)
    nearest = (weight / scales[:, None]).round()
    ours, plain = (each * scales[:, None] - weight for each in (values, nearest))
    assert (ours @ directions.T).norm() < 0.5 * (plain @ directions.T).norm()
    assert ours.norm() < 1.1 * plain.norm()


@pytest.mark.parametrize("size", [0.0, 1e-42, 1e-30, 1e37])
def test_rounding_at_any_scale(size):
    weight = torch.randn(5, 9) * size
    weight[2] = 0
    values, scales = rounding.to_int8(weight)
    assert (values * scales[:, None] - weight).abs().max() <= 0.03 * size + 1e-40

import abc
import copy
import pickle
import warnings

import pytest
import safetensors.torch
import torch
from torch import nn
from torch.nn.utils import parametrizations, parametrize
from torch.testing import assert_close

import rnnfuse
from rnnfuse import NotConvertedWarning, accelerate, convert, restore
from tests.drop_in.pairs import (
    DEVICE,
    HIDDEN,
    WIDTH,
    Model,
    PublishedModel,
    assert_same_outcome,
    fused_kernels,
    loss_of,
    needs_gpu,
    needs_torchscript,
    outcome,
)

pytestmark = pytest.mark.filterwarnings("error::rnnfuse.NotConvertedWarning")
STOCK = [nn.LSTM, nn.GRU, nn.RNN, nn.LSTMCell, nn.GRUCell, nn.RNNCell]
every_class = pytest.mark.parametrize("stock_class", STOCK)


@pytest.fixture
def x():
    """A sequence for a layer, a batch for a cell."""
    return torch.randn(4, WIDTH)


@every_class
def test_there_and_back(stock_class, x):
    layer = stock_class(WIDTH, HIDDEN).eval()
    original, before = copy.deepcopy(layer), dict(vars(layer))
    for _ in range(2):
        assert accelerate(layer) is layer
        assert type(layer) is getattr(rnnfuse, stock_class.__name__)
    assert isinstance(layer, stock_class)
    assert repr(layer) == f"rnnfuse.{original!r}"
    assert vars(layer).keys() == before.keys()
    assert all(value is before[name] for name, value in vars(layer).items())
    assert_close(outcome(layer, x), outcome(original, x))
    for _ in range(2):
        assert type(restore(layer)) is stock_class
    assert_close(layer(x), original(x), rtol=0, atol=0)


def test_optimiser_hooks_ties_and_keys_survive():
    def build():
        torch.manual_seed(0)
        first, second = Model(nn.LSTM(WIDTH, HIDDEN)), Model(nn.LSTM(WIDTH, HIDDEN))
        second.rnn.weight_hh_l0 = first.rnn.weight_hh_l0
        first.rnn.register_forward_hook(lambda _, args, result: (2 * result[0], result[1]))
        second.rnn.weight_ih_l0.register_hook(torch.neg)
        model = nn.Sequential(first, nn.Linear(3, WIDTH), second, nn.Linear(3, WIDTH), first)
        return model.to(DEVICE).double(), torch.optim.Adam(model.parameters(), 0.05)

    (stock, stock_optimiser), (fused, fused_optimiser) = build(), build()
    x = torch.randn(6, 2, WIDTH, dtype=torch.float64, device=DEVICE)
    accelerate(fused)
    with fused_kernels():
        for model, optimiser in [(stock, stock_optimiser), (fused, fused_optimiser)] * 3:
            optimiser.zero_grad()
            loss_of(model(x)).backward()
            optimiser.step()
    assert_close(fused.state_dict(), stock.state_dict())
    assert list(fused.state_dict()) == list(stock.state_dict())


class OwnInitialisation(nn.LSTM):
    def __init__(self, width):
        super().__init__(WIDTH, width)

    def reset_parameters(self):
        for parameter in self.parameters():
            nn.init.normal_(parameter)

    def __setstate__(self, state):
        super().__setstate__(state)
        self.was_loaded = True


def test_a_subclass_that_computes_the_same_is_fused(x):
    layer = OwnInitialisation(HIDDEN).double()
    original = copy.deepcopy(layer)
    accelerate(layer)
    for each in (layer, copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))):
        assert isinstance(each, OwnInitialisation)
        assert hasattr(each, "was_loaded") == (each is not layer)
        assert_same_outcome(original.to(DEVICE), each.to(DEVICE), x.double().to(DEVICE))
        assert type(restore(each)) is OwnInitialisation


class CallsSuper(nn.LSTM):
    def forward(self, x):
        self._flat_weights[0] = 2 * self.weight_ih_l0
        return super().forward(x)


class OwnLoop(nn.GRUCell):
    def forward(self, x):
        return x @ self.weight_ih.t()


class OwnPermutation(nn.GRU):
    def permute_hidden(self, hx, permutation):
        return -hx


class OwnOption(nn.LSTM):
    recurrent_dropout = 0.5


class Lazy(nn.modules.lazy.LazyModuleMixin, nn.GRUCell):
    cls_to_become = nn.GRUCell

    def __init__(self, _, width):
        super().__init__(1, width)
        self.weight_ih = nn.UninitializedParameter()

    def initialize_parameters(self, x):
        self.weight_ih.materialize((3 * self.hidden_size, x.shape[-1]))
        nn.init.normal_(self.weight_ih)


def patched(*sizes):
    layer = nn.GRU(*sizes)
    layer.forward = lambda x: nn.GRU.forward(layer, -x)
    return layer


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize(
    ("build", "reason"),
    [
        (CallsSuper, "overrides forward"),
        (OwnLoop, "overrides forward"),
        (OwnPermutation, "overrides permute_hidden"),
        (OwnOption, "attribute recurrent_dropout"),
        (patched, "forward has been replaced"),
        (Lazy, "lazy"),
        pytest.param(
            lambda *sizes: torch.jit.script(nn.GRUCell(*sizes)),
            "TorchScript",
            marks=needs_torchscript,
        ),
    ],
)
def test_what_is_left_alone_is_named(build, reason):
    model = nn.ModuleDict({"odd": build(WIDTH, HIDDEN), "plain": nn.GRU(WIDTH, HIDDEN)})
    kind = type(model["odd"])
    with pytest.warns(NotConvertedWarning, match=f"model.odd: .*{reason}") as caught:
        accelerate(model)
    assert "plain" not in str(caught[0].message)
    assert (type(model["odd"]), type(model["plain"])) == (kind, rnnfuse.GRU)


class Masking(abc.ABC, nn.RNNBase):
    def forward(self, x, hx=None, scale=1):
        output, state = super().forward(scale * x, hx=hx)
        return output.relu(), state


class MaskingLSTM(Masking, nn.LSTM):
    """As pytorch-forecasting has it."""


def test_a_forward_that_calls_super_is_fused(x):
    stock, x = MaskingLSTM(WIDTH, HIDDEN).to(DEVICE).double(), x.to(DEVICE).double()
    fused = pickle.loads(pickle.dumps(accelerate(copy.deepcopy(stock))))
    assert_same_outcome(stock, fused, x, scale=2)
    assert type(restore(fused)) is MaskingLSTM


def test_converting_nothing_warns():
    with pytest.warns(NotConvertedWarning, match="no recurrent layer"):
        accelerate(nn.Linear(2, 2))


def test_a_lazy_layer_converts_once_it_has_run(x):
    layer = Lazy(None, HIDDEN)
    expected = layer(x)
    assert_close(accelerate(layer)(x), expected)
    assert type(layer) is rnnfuse.GRUCell


@pytest.mark.parametrize("stock_class", [nn.LSTM, lambda _, width: OwnInitialisation(width)])
def test_parametrised_layers(stock_class, x):
    layer = stock_class(WIDTH, HIDDEN)
    kind = type(layer)
    parametrizations.weight_norm(layer, "weight_hh_l0")
    twin = copy.deepcopy(layer)
    expected = outcome(twin, x)
    assert_close(outcome(accelerate(layer), x), expected)
    assert isinstance(layer, rnnfuse.LSTM)
    assert not isinstance(twin, rnnfuse.LSTM)
    assert_close(copy.deepcopy(layer.float())(x), twin(x))

    restored = restore(copy.deepcopy(layer))
    assert_close(outcome(restored, x), expected)
    assert type(parametrize.remove_parametrizations(restored, "weight_hh_l0")) is kind


OPTIONS = [
    (rnnfuse.LSTM, "layer_norm", True),
    (rnnfuse.LSTM, "recurrent_dropout", 0.25),
    (rnnfuse.GRU, "reset_after", False),
    (rnnfuse.GRU, "recompute", True),
]


@pytest.mark.parametrize(("kind", "option", "value"), OPTIONS)
def test_restore_refuses_an_option_and_changes_nothing(kind, option, value):
    model = nn.ModuleList([rnnfuse.GRU(WIDTH, HIDDEN), kind(WIDTH, HIDDEN, **{option: value})])
    with pytest.raises(ValueError, match=f"model.1: .*{option}={value}"):
        restore(model)
    assert [type(layer) for layer in model] == [rnnfuse.GRU, kind]


def test_a_layer_built_here_restores_and_converts_again():
    layer = restore(rnnfuse.LSTM(WIDTH, HIDDEN))
    assert vars(layer).keys() == vars(nn.LSTM(WIDTH, HIDDEN)).keys()
    assert b"rnnfuse" not in pickle.dumps(layer)
    assert type(accelerate(layer)) is rnnfuse.LSTM


def test_restore_names_what_has_no_stock_class():
    class Derived(rnnfuse.GRU):
        pass

    model = nn.ModuleList([rnnfuse.LSWMLayer(WIDTH, HIDDEN), Derived(WIDTH, HIDDEN)])
    with pytest.warns(NotConvertedWarning, match=r"model.0: .*LSWM\n  model.1: .*Derived"):
        restore(model)


@pytest.mark.parametrize(
    ("kind", "option", "value"),
    [*OPTIONS, (rnnfuse.LSWMLayer, "recurrent_dropout", 0.25), (rnnfuse.LSWM, "recompute", True)],
)
def test_options_survive_repr_pickle_and_deepcopy(kind, option, value, x, tmp_path):
    layer = kind(WIDTH, HIDDEN, **{option: value})
    x = torch.randint(WIDTH, (2, 4)) if kind is rnnfuse.LSWM else x

    def run(module):
        torch.manual_seed(1)
        return outcome(module, x)

    expected = run(layer)
    safetensors.torch.save_file(layer.state_dict(), tmp_path / "layer")
    loaded = kind(WIDTH, HIDDEN, **{option: value})
    loaded.load_state_dict(safetensors.torch.load_file(tmp_path / "layer"))
    for twin in (copy.deepcopy(layer), pickle.loads(pickle.dumps(layer)), loaded):
        assert f"{option}={value}" in repr(twin)
        assert_close(run(twin), expected, rtol=0, atol=0)


def test_views_of_one_buffer_become_saveable(x, tmp_path):
    layer = accelerate(nn.LSTM(WIDTH, HIDDEN))
    parameters, expected = list(layer.parameters()), layer(x)
    nn.utils.vector_to_parameters(nn.utils.parameters_to_vector(parameters).detach(), parameters)
    convert._give_own_storage(layer)
    safetensors.torch.save_model(layer, tmp_path / "layer")
    assert len(safetensors.torch.load_file(tmp_path / "layer")) == 4
    assert_close(layer(x), expected)


@needs_gpu
@pytest.mark.parametrize("bias", [False, True])
def test_a_layer_flattened_by_cudnn_can_be_saved(bias, tmp_path):
    layer = accelerate(nn.LSTM(WIDTH, HIDDEN, 2, bias).cuda())
    layer.flatten_parameters()
    safetensors.torch.save_model(layer, tmp_path / "layer")
    assert_close(safetensors.torch.load_file(tmp_path / "layer", "cuda"), layer.state_dict())


def quantised(model):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # PyTorch's notices of deprecation
        return torch.ao.quantization.quantize_dynamic(model, {nn.LSTM, nn.GRU, nn.Linear})


@pytest.mark.parametrize("stock_class", [nn.LSTM, nn.GRU])
def test_int8_through_restore_is_the_stock_result(stock_class):
    stock = nn.ModuleList([stock_class(WIDTH, HIDDEN)])
    x, fused = torch.randn(6, 2, WIDTH), accelerate(copy.deepcopy(stock))
    assert_close(quantised(fused)[0](x), stock[0](x))  # skipped, and still right
    actual = quantised(restore(fused))[0](x)
    assert_close(actual, quantised(stock)[0](x), rtol=0, atol=0)
    assert not actual[0].equal(stock[0](x)[0])


def test_int8_lswm_is_the_published_models():
    published, tokens = PublishedModel(11, HIDDEN), torch.randint(11, (3, 6))
    model = quantised(rnnfuse.LSWM.from_module(published))
    with pytest.warns(rnnfuse.EagerLoopWarning, match="called at every step"):
        actual = model(tokens)
    assert_close(actual, quantised(published)(tokens))
    assert not torch.allclose(actual, published(tokens))


def test_from_module_shares_the_published_models_parameters():
    published = PublishedModel(11, HIDDEN).to(DEVICE).double().eval()
    adopted = rnnfuse.LSWM.from_module(published)
    assert {id(p) for p in adopted.parameters()} == {id(p) for p in published.parameters()}
    assert not adopted.training
    assert_same_outcome(published, adopted, torch.randint(11, (3, 6), device=DEVICE))


def test_from_module_refuses_another_model():
    with pytest.raises(TypeError, match=r"lacks.*W_f"):
        rnnfuse.LSWM.from_module(nn.LSTM(WIDTH, HIDDEN))
    extended = PublishedModel(11, HIDDEN)
    extended.head = nn.Linear(HIDDEN, 2)
    with pytest.raises(TypeError, match=r"head\.weight"):
        rnnfuse.LSWM.from_module(extended)

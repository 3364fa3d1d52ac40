"""Bad input is named in Python, and no kernel sees it."""

import pytest
import torch
from torch.nn.utils.rnn import PackedSequence, pack_sequence

import rnnfuse
from rnnfuse import functional
from tests.layers import KINDS, three_cells

X = torch.zeros(4, 2, 3)
H = torch.zeros(1, 2, 5)


@pytest.fixture(autouse=True)
def _no_kernel_runs(passes):
    yield
    assert not passes


def packed(rows, sizes):
    return PackedSequence(torch.zeros(rows, 3), torch.tensor(sizes))


@three_cells
@pytest.mark.parametrize(
    ("x", "options", "error", "message"),
    [
        (torch.zeros(4, 2, 7), {}, RuntimeError, "input_size.*7.*3"),
        (torch.zeros(3), {}, ValueError, "1D"),
        (torch.zeros(1, 4, 2, 3), {}, ValueError, "4D"),
        (torch.zeros(0, 2, 3), {}, RuntimeError, "length"),
        (X.double(), {}, ValueError, "dtype.*float64"),
        (X.long(), {}, ValueError, "dtype.*int64"),
        (X.to("meta"), {}, RuntimeError, "device"),
        (packed(5, [2, 3]), {}, RuntimeError, "must not grow"),
        (packed(5, [3, 3]), {}, RuntimeError, "add up to 6"),
        (X, {"lengths": [-1, 2]}, ValueError, r"within \[0, 4\].*-1"),
        (X, {"lengths": torch.tensor([5, 2])}, ValueError, r"within \[0, 4\].*5"),
        (X, {"lengths": [1, 2, 3]}, ValueError, r"shape \[2\]"),
        (X, {"lengths": [[1, 2]]}, ValueError, r"shape \[2\]"),
        (X, {"lengths": [1.0, 2.0]}, TypeError, "integers"),
        (X, {"lengths": [True, False]}, TypeError, "integers"),
        (pack_sequence([X[:, 0]]), {"lengths": [4]}, ValueError, "packed"),
        (X, {"resets": torch.zeros(2, 4, dtype=torch.bool)}, ValueError, r"shape \[4, 2\]"),
        (X, {"resets": torch.zeros(4, 2)}, TypeError, "bool"),
    ],
)
@pytest.mark.parametrize("training", [False, True])
def test_bad_input(kind, x, options, error, message, training):
    with pytest.raises(error, match=message):
        KINDS[kind](3, 5).requires_grad_(training)(x, **options)


@pytest.mark.parametrize(
    ("state", "message"),
    [
        ((H, H), "5 tensors"),
        ((H, H, H, H, H[:, :1]), r"hidden\[4\].*shape"),
        ((H[0],) * 5, r"hidden\[0\].*shape"),
        ((H, H.double(), H, H, H), "dtype"),
        ((H, H.to("meta"), H, H, H), "device"),
    ],
)
def test_bad_state(state, message):
    with pytest.raises(RuntimeError, match=message):
        rnnfuse.LSWMLayer(3, 5)(X, state)


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("weight_hh_l1", torch.zeros(20, 4), "weight_hh must have shape"),
        ("bias_ih_l0", torch.zeros(19), "bias_ih must have shape"),
        ("weight_ih_l1", torch.zeros(20, 5, dtype=torch.float16), "dtype"),
    ],
)
def test_a_parameter_replaced_by_a_wrong_one(name, value, message):
    layer = rnnfuse.LSTM(3, 5, 2)
    getattr(layer, name).data = value
    with pytest.raises((RuntimeError, ValueError), match=message):
        layer(X)


def test_incomplete_weights():
    weights = functional.LSTMWeights(torch.zeros(20, 3), torch.zeros(20, 5))
    with pytest.raises(RuntimeError, match="gain_hh is missing"):
        functional.lstm(X, None, [weights._replace(gain_ih=torch.ones(20))])
    with pytest.raises(ValueError, match="directions"):
        functional.lstm(X, None, [weights], bidirectional=True)
    with pytest.raises(TypeError, match="a list"):
        functional.lstm(X, None, weights)


@pytest.mark.parametrize(
    ("tokens", "error", "message"),
    [
        (torch.zeros(2, 4), TypeError, "LSWMLayer"),
        (torch.zeros(2, 4, 6), TypeError, "LSWMLayer"),
        (torch.tensor([1, 2]), ValueError, r"\[batch, time\]"),
        (torch.tensor([[1, 9]]), IndexError, r"token id 9.*\[0, 8\]"),
        (torch.tensor([[-1, 3]]), IndexError, "token id -1"),
        (torch.zeros(2, 0, dtype=torch.long), RuntimeError, "length"),
    ],
)
def test_bad_tokens(tokens, error, message):
    with pytest.raises(error, match=message):
        rnnfuse.LSWM(9, 6)(tokens)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: rnnfuse.LSWM(0, 4), "vocab_size"),
        (lambda: rnnfuse.LSWMLayer(3, -1), "hidden_size"),
        (lambda: rnnfuse.LSWMLayer(3, 4, 0), "num_layers"),
        (lambda: rnnfuse.LSWMLayer(3, 4, dropout=1.5), "dropout"),
        (lambda: rnnfuse.GRU(3, 4, recurrent_dropout=-0.1), "recurrent_dropout"),
    ],
)
def test_bad_settings(build, message):
    with pytest.raises(ValueError, match=message):
        build()

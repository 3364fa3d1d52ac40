"""A prepared call gives what the operators do, and remembers nothing that can change."""

import copy

import pytest
import torch
from torch.nn.utils.rnn import pack_padded_sequence
from torch.utils._pytree import tree_map

import rnnfuse
from rnnfuse.backends.cpu import CpuBackend
from rnnfuse.layer import KERNEL_DTYPES, BackendUnavailable
from rnnfuse.runtime import dispatch
from tests.layers import (
    KINDS,
    assert_same,
    every_kind,
    floats,
    make,
    randn,
    three_cells,
    with_gradients,
)


def assert_as_through_the_operators(module, *arguments, monkeypatch):
    def outcomes():
        with torch.no_grad():
            inferred = module(*arguments)
        leaves = tree_map(lambda t: t.detach().requires_grad_(), arguments)
        return inferred, with_gradients(module(*leaves), leaves, list(module.parameters()))

    with monkeypatch.context() as patch:
        patch.setattr(dispatch, "is_plain_mode", lambda: False)
        expected = outcomes()
    for _ in range(2):
        torch.testing.assert_close(outcomes(), expected, rtol=0, atol=0)
    return expected[0]


@every_kind
@pytest.mark.parametrize("dtype", KERNEL_DTYPES, ids=str)
@pytest.mark.parametrize("shape", [(1, 1, 3), (2, 7, 3), (4, 3)], ids=str)
@pytest.mark.parametrize("layers", [1, 3])
def test_layers(kind, dtype, shape, layers, monkeypatch):
    layer = KINDS[kind](3, 11, layers, bidirectional=True, batch_first=True).to(dtype)
    x = torch.randn(shape).to(dtype)
    _, state = assert_as_through_the_operators(layer, x, monkeypatch=monkeypatch)
    strided = tree_map(lambda part: part.detach().mT.contiguous().mT, (x, state))
    assert_as_through_the_operators(layer, *strided, monkeypatch=monkeypatch)
    assert len(dispatch._prepared) == 2


@pytest.mark.parametrize("kind", [rnnfuse.LSTMCell, rnnfuse.GRUCell, rnnfuse.LSWMCell])
@pytest.mark.parametrize("dtype", KERNEL_DTYPES, ids=str)
@pytest.mark.parametrize("shape", [(3,), (2, 3)], ids=str)
def test_cells(kind, dtype, shape, monkeypatch):
    cell, x = kind(3, 11).to(dtype), torch.randn(shape).to(dtype)
    state = assert_as_through_the_operators(cell, x, monkeypatch=monkeypatch)
    assert_as_through_the_operators(cell, x, state, monkeypatch=monkeypatch)
    assert len(dispatch._prepared) == 2


def test_weights_may_change_in_any_way_between_calls(monkeypatch):
    cell, x = rnnfuse.GRUCell(4, 4), torch.randn(2, 4)
    before = cell(x)
    cell.weight_ih.data.mul_(2)
    assert not torch.equal(
        assert_as_through_the_operators(cell, x, monkeypatch=monkeypatch), before
    )
    cell.weight_ih.data = cell.weight_ih.data.view(4, 12).t()
    assert_as_through_the_operators(cell, x, monkeypatch=monkeypatch)
    cell.weight_ih.data = cell.weight_ih.data[:8]
    with torch.no_grad(), pytest.raises(RuntimeError, match="weight_ih must have shape"):
        cell(x)


@pytest.mark.parametrize("learning", ["weight_hh_l0", "bias_ih_l1_reverse", "weight_ih_l2"])
def test_a_stack_of_which_one_parameter_learns(learning):
    stock = torch.nn.LSTM(3, 8, 3, bidirectional=True).double().requires_grad_(False)
    getattr(stock, learning).requires_grad_()
    layer, x = rnnfuse.accelerate(copy.deepcopy(stock)), torch.randn(4, 2, 3).double()
    for module in (stock, layer):
        output, (_, c) = module(x)
        (output.square().sum() + c.sum()).backward()
    torch.testing.assert_close(*([p.grad for p in m.parameters()] for m in (layer, stock)))


@pytest.mark.parametrize("batch_first", [False, True])
def test_a_new_length_prepares_nothing_and_no_length_is_refused(batch_first):
    layer = make("gru", batch_first=batch_first)
    for steps in range(1, 6):
        x = randn(2, steps, 3) if batch_first else randn(steps, 2, 3)
        layer(x), layer(x[0] if batch_first else x[:, 0].contiguous()), layer(x, lengths=[steps, 0])
        layer(pack_padded_sequence(x, [steps, 1], batch_first))
    assert len(dispatch._prepared) == 4
    with pytest.raises(RuntimeError, match="length"):
        layer(x[:, :0] if batch_first else x[:0])


def test_the_number_of_prepared_calls_is_bounded(monkeypatch):
    monkeypatch.setattr(dispatch, "_MOST_PREPARED", 4)
    layer = rnnfuse.GRU(2, 2)
    for batch in range(1, 10):
        layer(torch.zeros(1, batch, 2))
    assert 0 < len(dispatch._prepared) <= 4


@three_cells
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_call_is_one_autograd_node(kind, dtype):
    options = {"dropout": 0.2, "recurrent_dropout": 0.2, "bidirectional": True, "batch_first": True}
    layer, x = KINDS[kind](3, 5, 3, **options).to(dtype), torch.randn(2, 4, 3).to(dtype)
    state = tree_map(lambda part: part.detach().requires_grad_(), layer(x)[1])
    for given in (x, pack_padded_sequence(x, [2, 4], True, enforce_sorted=False)):
        results = floats(layer(given, state, return_states=True))
        (node,) = {part.grad_fn for part in results}
        assert all(edge is None or hasattr(edge, "variable") for edge, _ in node.next_functions)


def test_second_derivatives_of_a_chain_of_cells():
    cell, x = rnnfuse.LSTMCell(3, 4).double(), torch.randn(2, 3).double().requires_grad_()
    assert torch.autograd.gradgradcheck(lambda x: cell(x, cell(x)), x)


@three_cells
def test_second_derivatives_meet_the_same_dropout(kind):
    layer, x = make(kind, num_layers=3, dropout=0.3, recurrent_dropout=0.3), randn(3, 2, 3)

    def run(x):
        torch.manual_seed(1)
        return layer(x)[0]

    assert torch.autograd.gradgradcheck(run, x, fast_mode=True)


def test_what_the_caller_changes_before_backward_is_not_seen():
    layer, x = make("lstm"), randn(4, 2, 3)
    lengths, resets = torch.tensor([4, 2]), torch.eye(4, 2, dtype=torch.bool).flip(0)
    packed, state = pack_padded_sequence(x.detach(), [2, 4], False, False), (randn(1, 2, 5),) * 2
    expected, actual = (
        layer(x, lengths=lengths, resets=resets)[0].sum() + layer(packed, state)[1][0][0, 0].sum()
        for _ in range(2)
    )
    expected = torch.autograd.grad(expected, [layer.weight_hh_l0, state[0]])
    lengths.fill_(1 << 40), resets.logical_not_(), packed.batch_sizes.fill_(1 << 40)
    packed.sorted_indices.zero_(), packed.unsorted_indices.zero_()
    assert_same(torch.autograd.grad(actual, [layer.weight_hh_l0, state[0]]), expected)


@three_cells
@pytest.mark.parametrize("in_operators", [False, True])
def test_without_a_kernel_there_is_one_fallback_and_one_warning(kind, in_operators, monkeypatch):
    def no_kernel(*_):
        raise BackendUnavailable("every kernel was rejected")

    layer, x = make(kind, num_layers=2), randn(4, 2, 3)
    wrt = x, list(layer.parameters())
    expected = [with_gradients(layer(x, lengths=n), *wrt) for n in (None, [4, 1])]
    dispatch._prepared.clear()
    monkeypatch.setattr(CpuBackend, "prepare", no_kernel)
    monkeypatch.setattr(dispatch, "is_plain_mode", lambda: not in_operators)
    with pytest.warns(rnnfuse.EagerLoopWarning, match="every kernel was rejected") as warned:
        assert_same([with_gradients(layer(x, lengths=n), *wrt) for n in (None, [4, 1])], expected)
    assert len(warned) == 1
    with rnnfuse.backend("cpu"), pytest.raises(BackendUnavailable):
        layer(x)

import pytest
import torch
from torch import nn
from torch.func import functional_call

import rnnfuse
from rnnfuse import accuracy, functional
from rnnfuse.backends import selection
from tests.layers import KINDS, assert_same, every_kind, floats, make, randn, three_cells


@every_kind
def test_gradcheck(kind, device):
    layer = make(kind, device, bidirectional=True)
    sizes = {name: parameter.numel() for name, parameter in layer.named_parameters()}

    def run(flat):
        x, *values = flat.split([12, *sizes.values()])
        given = {n: v.view_as(layer.get_parameter(n)) for n, v in zip(sizes, values, strict=True)}
        results = functional_call(layer, given, x.view(2, 2, 3))
        return torch.cat([result.flatten() for result in floats(results)])

    flat = torch.cat([randn(12, device=device), *(p.flatten() for p in layer.parameters())])
    # Every entry where a call is cheap, else a random projection.
    fast = selection.current.forced != "cpu"
    assert torch.autograd.gradcheck(run, flat.detach().requires_grad_(), fast_mode=fast)


@three_cells
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_a_stack_meets_the_accuracy_rule(kind, dtype, device):
    layer = KINDS[kind](9, 20, 2, bidirectional=True, batch_first=True).to(device, dtype)
    x, upstream = torch.randn(3, 6, 9).to(device, dtype), torch.randn(3, 6, 40).to(device, dtype)

    def outcomes(module):
        given = x.to(next(module.parameters()).dtype).requires_grad_()
        output, state = module(given)
        assert {part.dtype for part in floats((output, state))} == {given.dtype}
        grads = torch.autograd.grad(output, [given, *module.parameters()], upstream.to(given.dtype))
        return {str(k): value for k, value in enumerate(floats((output, state, grads)))}

    accuracy.check_module(layer, outcomes, lambda: rnnfuse.backend("reference"))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_sixteen_bit_state_is_carried_in_float32(dtype, device):
    """Each step adds to `c` less than half of what the 16-bit type could resolve."""
    layer, steps, increment = rnnfuse.LSTM(1, 20).to(device, dtype), 32, 2.0**-12
    for parameter in layer.parameters():
        nn.init.zeros_(parameter)
    layer.bias_ih_l0.data.view(4, 20).copy_(torch.tensor([[30], [30], [increment], [0]]))
    ones = torch.ones(1, 1, 20, device=device, dtype=dtype)
    _, (_, c) = layer(torch.zeros(steps, 1, 1, device=device, dtype=dtype), (ones, ones))
    assert torch.equal(c, ones * (1 + steps * increment))


@every_kind
def test_a_returned_state_continues_the_sequence(kind):
    layer, x = make(kind, num_layers=2), randn(7, 2, 3)
    first, state = layer(x[:3])
    second, state = layer(x[3:], state)
    assert_same((torch.cat([first, second]), state), layer(x))


def test_lswm_cell_is_one_step_of_the_layer(device):
    layer, x, state = make("lswm", device), randn(3, 2, 3, device=device), None
    for x_t in x:
        state = layer.cells[0](x_t, state)
    assert_same(list(state), [part[0] for part in layer(x)[1]])


def test_lswm_starts_as_published():
    model = rnnfuse.LSWM(7, 4)
    assert [m.bias.unique().tolist() for m in (model.W_f, model.W_i, model.W_o)] == [[3], [0], [0]]
    assert model.W_q.bias.abs().min() > 0
    zeros, ones = torch.zeros(1, 2, 5).double(), torch.ones(1, 2, 5).double()
    layer, x = make("lswm"), randn(3, 2, 3)
    assert_same(layer(x), layer(x, (zeros, zeros, ones, ones, ones)))


def test_lswm_layer_projects_only_an_input_of_another_width():
    def projected(layer):
        return [hasattr(cell, "W_x") for cell in layer.cells]

    assert projected(rnnfuse.LSWMLayer(3, 5, 2)) == [True, False]
    assert projected(rnnfuse.LSWMLayer(5, 5, 2, bidirectional=True)) == [False, False, True, True]


@three_cells
def test_dropout_acts_between_layers_in_training_only(kind):
    layer, x = make(kind, num_layers=2, dropout=1.0), randn(4, 2, 3)
    assert_same(layer(x)[0], layer(x + 1)[0])
    assert layer(x)[0].abs().min() > 0
    layer.eval()
    assert not torch.allclose(layer(x)[0], layer(x + 1)[0])


@three_cells
def test_the_output_may_be_changed_in_place(kind):
    layer, x = make(kind), randn(4, 2, 3)
    expected = torch.autograd.grad(layer(x)[0].relu().sum(), x)
    assert_same(torch.autograd.grad(layer(x)[0].relu_().sum(), x), expected)


def test_backward_twice_and_frozen_parameters(device):
    layer, x = make("gru", device), randn(3, 2, 3, device=device)
    loss = layer(x)[0].sum()
    first = torch.autograd.grad(loss, x, retain_graph=True)
    assert_same(torch.autograd.grad(loss, x), first)
    layer.requires_grad_(False)
    assert_same(torch.autograd.grad(layer(x)[0].sum(), x), first)


def test_functional_takes_the_weights_of_a_stock_layer():
    stock, x = nn.LSTM(3, 5, 2, bidirectional=True).double(), randn(4, 2, 3)
    assert_same(functional.lstm(x, None, stock.all_weights, bidirectional=True), stock(x))
    stock = nn.GRUCell(3, 5).double()
    weights = functional.GRUWeights(*stock.parameters())
    assert_same(functional.gru_cell(x[0], None, weights), stock(x[0]))


def test_lswm_learns_to_recall_its_first_token():
    model = nn.Sequential(rnnfuse.LSWM(4, 16), nn.Linear(16, 4))
    optimiser = torch.optim.Adam(model.parameters(), 2e-2)
    for _ in range(120):
        tokens = torch.randint(4, (32, 5))
        optimiser.zero_grad()
        nn.functional.cross_entropy(model(tokens), tokens[:, 0]).backward()
        optimiser.step()
    tokens = torch.randint(4, (256, 5))
    assert (model(tokens).argmax(1) == tokens[:, 0]).float().mean() > 0.95


@pytest.mark.parametrize("dtype", [torch.uint8, torch.uint16, torch.int32], ids=str)
def test_lswm_takes_ids_of_any_integer_type(dtype):
    model, tokens, lengths = rnnfuse.LSWM(9, 4), torch.randint(9, (2, 5)), torch.tensor([5, 2])
    assert_same(model(tokens.to(dtype), lengths.to(dtype)), model(tokens, lengths))

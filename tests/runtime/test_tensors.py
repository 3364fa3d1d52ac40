"""Tensors whose memory is not simply their values."""

import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import rnnfuse
from rnnfuse.layer.tensors import describe
from tests.layers import assert_same, floats, make, randn, three_cells, with_gradients


def negated(tensor):
    """The same values, stored with the opposite sign, and as dense as can be."""
    view = torch._neg_view(-tensor.detach())
    assert view.is_neg()
    return view.requires_grad_(tensor.requires_grad)


@three_cells
def test_a_gradient_of_zeros_without_memory(kind, device):
    layer, x = make(kind, device, num_layers=2), randn(3, 2, 3, device=device)
    sum(part.sgn().sum() for part in floats(layer(x))).backward()
    assert not any(leaf.grad.any() for leaf in (x, *layer.parameters()))


@three_cells
@pytest.mark.parametrize(
    "loss", [lambda y: y.norm(1), lambda y: nn.functional.l1_loss(y, y.detach() * 0)]
)
def test_second_derivatives_of_an_absolute_value(kind, loss):
    def penalty():
        (grad,) = torch.autograd.grad(loss(layer(x)[0]), x, create_graph=True)
        return torch.autograd.grad(grad.square().sum(), [x, *layer.parameters()])

    layer, x = make(kind), randn(3, 2, 3)
    with rnnfuse.backend("reference"):
        expected = penalty()
    assert_same(penalty(), expected)


def test_the_imaginary_part_of_a_conjugate():
    stock, x = nn.GRU(1, 1), torch.tensor([[[1 + 2j]]]).conj().imag
    assert_close(rnnfuse.accelerate(copy.deepcopy(stock))(x), stock(x))


@pytest.mark.parametrize("call", [lambda f, *a: f(*a), lambda f, *a: torch.func.vjp(f, *a)[0]])
def test_negated_views_in_every_place(device, call):
    layer, x = make("lstm", device), randn(3, 2, 3, device=device)
    state, upstream = (
        [randn(1, 2, 5, device=device) for _ in range(2)],
        randn(3, 2, 5, device=device).detach(),
    )

    def outcome(change):
        parameters = {name: change(p) for name, p in layer.named_parameters()}
        given = change(x), tuple(change(part) for part in state)
        output = call(
            lambda *a: torch.func.functional_call(layer, a[0], a[1:])[0], parameters, *given
        )
        return output, torch.autograd.grad(output, floats((parameters, given)), change(upstream))

    assert_same(outcome(negated), outcome(lambda tensor: tensor))


@pytest.mark.parametrize("size", [0, 16])
@pytest.mark.parametrize("offset", [0, 100])
@pytest.mark.parametrize("victim", ["weight_ih_l0", "weight_hh_l1", "bias_hh_l0", "x", "h"])
@pytest.mark.parametrize("when", ["first call", "repeated call", "backward", "operator"])
def test_storage_that_has_shrunk(size, offset, victim, when):
    layer = rnnfuse.GRU(8, 8, 2)
    tensors = {
        "x": torch.randn(3, 2, 8),
        "h": torch.randn(2, 2, 8),
        **dict(layer.named_parameters()),
    }
    shrunk = tensors[victim]
    shrunk.data = torch.randn(offset + shrunk.numel())[offset:].view_as(shrunk)

    def call():
        return layer(tensors["x"], tensors["h"])[0].sum()

    loss = None if when == "first call" else call()
    shrunk.untyped_storage().resize_(size)
    actions = {
        "backward": lambda: loss.backward(),
        "operator": torch.func.grad(lambda s: s * call()),
    }
    with pytest.raises(RuntimeError, match="storage"):
        actions[when](torch.ones(())) if when == "operator" else actions.get(when, call)()


@three_cells
def test_rows_are_read_where_they_are(kind, device):
    layer, wide = (
        make(kind, device, bidirectional=True, batch_first=True),
        randn(5, 4, 7, device=device),
    )
    for x in (wide[::2, 1:, 2:5], wide[..., :3].transpose(0, 1), wide[:1, :, :3].expand(2, -1, -1)):
        assert_same(with_gradients(layer(x), wide), with_gradients(layer(x.contiguous()), wide))


@pytest.mark.parametrize(
    "convert",
    [
        torch.Tensor.to_sparse,
        torch.Tensor.to_mkldnn,
        lambda t: t.to("meta"),
        lambda t: t.as_subclass(type("Subclass", (torch.Tensor,), {})),
        torch.Tensor.tolist,
    ],
)
def test_only_plain_tensors_are_described(convert):
    assert describe([torch.ones(2, 3), None], -1) is not None
    assert describe([convert(torch.ones(2, 3)), None], -1) is None


def test_descriptions_differ_in_all_that_a_prepared_call_depends_on():
    x = torch.ones(2, 3)
    variants = [x, x[None], x.view(3, 2), x.view(3, 2).t(), x.double(), x.int(), x.half(), None]
    assert len({describe([t], -1) for t in [*variants, x.bfloat16()]}) == len(variants) + 1
    assert describe([x], -1) == describe([nn.Parameter(torch.zeros(5, 3)[2:4])], -1)


class Tagged(torch.Tensor):
    pass


def test_lengths_and_resets_of_a_subclass_are_read_and_checked():
    layer, x = make("lstm", bidirectional=True), randn(4, 2, 3)
    plain = {"lengths": torch.tensor([4, 2]), "resets": torch.eye(4, 2, dtype=torch.bool).flip(0)}
    tagged = {name: value.as_subclass(Tagged) for name, value in plain.items()}
    assert_same(layer(x, **tagged), layer(x, **plain))
    with pytest.raises(ValueError, match="lengths"):
        layer(x, lengths=torch.tensor([10**6, 3]).as_subclass(Tagged))

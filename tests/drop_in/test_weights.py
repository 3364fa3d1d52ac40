"""The ways in which real models change weights behind a layer's back."""

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, prune
from torch.testing import assert_close

import rnnfuse
from tests.drop_in.pairs import (
    DEVICE,
    HIDDEN,
    WIDTH,
    assert_same_outcome,
    every_kind,
    fused_kernels,
    kernel_calls,
    loss_of,
    needs_torchscript,
    outcome,
    pair,
    randn,
    random_state,
)


def recurrent_weight(kind, layer):
    return (layer.cells[0].W_q, "weight") if kind == "lswm" else (layer, "weight_hh_l0")


REPARAMETRISATIONS = {
    "hooked weight_norm": nn.utils.weight_norm,
    "weight_norm": parametrizations.weight_norm,
    "orthogonal": lambda *target: parametrizations.orthogonal(*target, "cayley"),
    "pruning": lambda *target: prune.l1_unstructured(*target, 0.4),
}


@every_kind
@pytest.mark.parametrize("how", REPARAMETRISATIONS)
@pytest.mark.filterwarnings("error", "ignore:.*weight_norm.* is deprecated")
def test_reparametrised_weights_follow_each_step(kind, how):
    x, histories = randn(6, 2, WIDTH), []
    with kernel_calls() as calls, torch.backends.cudnn.flags(enabled=False):
        for layer in pair(kind):
            torch.manual_seed(1)
            REPARAMETRISATIONS[how](*recurrent_weight(kind, layer))
            optimiser, history = torch.optim.SGD(layer.parameters(), 0.05), []
            for _ in range(3):
                optimiser.zero_grad()
                history.append(layer(x))
                loss_of(history[-1]).backward()
                optimiser.step()
            histories.append(history)
    assert len(calls) == 6
    assert_close(*histories)


@every_kind
def test_weight_drop(kind):
    x, outcomes = randn(6, 2, WIDTH), []
    for layer in pair(kind):
        torch.manual_seed(1)
        owner, name = recurrent_weight(kind, layer)
        owner.raw = nn.Parameter(getattr(owner, name).detach())
        delattr(owner, name)
        for _ in range(2):
            setattr(owner, name, nn.functional.dropout(owner.raw, 0.5))
            outcomes.append(outcome(layer, x))
    assert_close(outcomes[2:], outcomes[:2])


@every_kind
@pytest.mark.parametrize("steps", [1, 40])
@torch.no_grad()
def test_writes_through_data_take_effect(kind, steps):
    stock, fused = pair(kind)
    x = randn(steps, 2, WIDTH)
    fused(x)
    for parameter in [*stock.parameters(), *fused.parameters()]:
        parameter.data[HIDDEN // 2 : HIDDEN] = 0.25
    with fused_kernels():
        assert_close(fused(x), stock(x))


class LowRank(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base, self.weight, self.bias = base, base.weight, base.bias
        self.direction = nn.Parameter(torch.linspace(-1, 1, HIDDEN).to(base.weight))

    def forward(self, x):
        return self.base(x) + (x @ self.direction)[..., None] * self.direction


def wrap(cell):
    cell.W_k = LowRank(cell.W_k)


def hook(cell):
    cell.W_o.register_forward_hook(lambda _, args, result: -result)


@pytest.mark.parametrize("change", [wrap, hook])
def test_lswm_calls_a_map_that_is_not_plain(change):
    stock, fused = pair("lswm")
    change(stock.cells[0])
    change(fused.cells[0])
    x, state = randn(6, 2, WIDTH), random_state("lswm", 2)
    with pytest.warns(rnnfuse.EagerLoopWarning, match="called at every step"):
        whole, one_step = outcome(fused, x, state), fused.cells[0](x[0, 0])
    assert_close(whole, outcome(stock, x, state))
    assert_close(one_step, [part[0] for part in stock(x[:1, 0])[1]])
    with rnnfuse.backend("cpu"), pytest.raises(rnnfuse.BackendUnavailable, match="wrapped"):
        fused(x) if change is hook else fused.cells[0](x[0])  # a wrapped layer goes through scan


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@needs_torchscript
def test_lswm_with_such_a_map_is_not_exported_unrolled():
    _, fused = pair("lswm")
    wrap(fused.cells[0])
    for export in (torch.jit.script, lambda layer: torch.jit.trace(layer, randn(6, 2, WIDTH))):
        with pytest.raises(NotImplementedError, match="wrapped"):
            export(fused)


def test_lswm_calls_a_hooked_cell_with_every_option():
    layer = rnnfuse.LSWMLayer(WIDTH, HIDDEN, 2, bidirectional=True, batch_first=True)
    layer, x = layer.to(DEVICE).double(), randn(3, 6, WIDTH)
    call = {"lengths": [6, 0, 4], "resets": x[..., 0] > 0.5, "return_states": True}
    expected, seen = outcome(layer, x, **call), []
    layer.cells[1].register_forward_pre_hook(lambda _, args: seen.append(args))
    with pytest.warns(rnnfuse.EagerLoopWarning, match="cells.1 has a hook"):
        assert_close(outcome(layer, x, **call), expected)
    assert len(seen) == 6


@every_kind
def test_built_on_the_meta_device(kind):
    stock, _ = pair(kind)
    with torch.device("meta"):
        _, fused = pair(kind, device="meta")
        x = torch.empty(6, 2, WIDTH, dtype=torch.float64)
        assert fused(x)[0].shape == fused(x, lengths=[6, 1])[0].shape == (6, 2, HIDDEN)
    fused.to_empty(device=DEVICE).reset_parameters()
    assert all(p.abs().max() <= 3 for p in fused.parameters())
    fused.load_state_dict(stock.state_dict(), assign=True)
    assert_same_outcome(stock, fused, randn(6, 2, WIDTH))

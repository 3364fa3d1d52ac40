"""An LSWM whose maps are wrapped runs through `scan`."""

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence
from torch.testing import assert_close

import rnnfuse
from rnnfuse.modules.children import MAPS
from tests.scan.checking import outcomes


class Lora(nn.Module):
    """With the moves of peft's."""

    def __init__(self, base, dropout=0.0):
        super().__init__()
        self.base, self.dropout = base.requires_grad_(False), nn.Dropout(dropout)
        self.down, self.up = (
            nn.Linear(base.in_features, 2, False),
            nn.Linear(2, base.out_features, False),
        )

    def forward(self, x):
        result = self.base(x)
        result = result + self.up(self.down(self.dropout(x.to(self.down.weight.dtype)))) * 0.7
        return result.to(x.dtype)


def wrapped(model, wrap=Lora):
    for owner in list(model.modules()):
        for name, child in list(owner.named_children()):
            if name in (*MAPS, "W_x"):
                setattr(owner, name, wrap(child))
    return model.double()


def compare(model, run):
    fused = outcomes(run, list(model.parameters()))
    with rnnfuse.backend("reference"):
        assert_close(fused, outcomes(run, list(model.parameters())))


@pytest.mark.parametrize("dropout", [0, 0.2])
def test_the_model(dropout, passes):
    model = wrapped(rnnfuse.LSWM(9, 12), lambda base: Lora(base, dropout))
    tokens = torch.randint(9, (3, 7))
    compare(model, lambda: model(tokens, [7, 2, 5]) if not dropout else model(tokens))
    assert passes == [("cpu", "forward"), ("cpu", "backward")]
    assert f"of the state {12 if dropout else 6}," in rnnfuse.explain(model, tokens)


@pytest.mark.parametrize("packed", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_stack_with_every_option(packed, passes):
    layer = wrapped(
        rnnfuse.LSWMLayer(5, 12, 2, bidirectional=True, recurrent_dropout=0.3, batch_first=True)
    )
    x, resets, lengths = torch.randn(3, 7, 5).double(), torch.rand(3, 7) < 0.3, [4, 7, 1]

    def run():
        if not packed:
            return layer(x, lengths=lengths, resets=resets, return_states=True)
        output, final = layer(pack_padded_sequence(x, lengths, True, False))
        return output.data, final

    compare(layer, run)
    assert len(passes) == 8


def test_a_wrapper_that_cannot_be_fused(passes):
    class Counting(Lora):
        calls = 0

        def forward(self, x):
            self.calls += 1
            return super().forward(x)

    model = wrapped(rnnfuse.LSWM(9, 12), Counting)
    with pytest.warns(
        rnnfuse.EagerLoopWarning, match="W_f is a Counting.*`self.calls \\+= 1` changes"
    ):
        model(torch.randint(9, (3, 7)))
    assert (model.W_f.calls, passes) == (7, [])

"""Ways to reach the operators around the modules' checks."""

import pytest
import torch

import rnnfuse


@pytest.mark.slow
def test_an_exported_program_given_other_dtypes(passes):
    x, h = torch.randn(5, 2, 8), torch.zeros(1, 2, 8)
    program = torch.export.export(rnnfuse.LSTM(8, 8), (x, (h, h.clone()))).module()
    for arguments in [(x.double(), (h, h)), (x.bfloat16(), (h, h)), (x, (h, h.double()))]:
        with pytest.raises((RuntimeError, ValueError), match=r"torch\.(float64|bfloat16)"):
            program(*arguments)
    assert not passes


@pytest.mark.parametrize(
    "change",
    [
        torch.nn.Module.double,
        torch.nn.Module.half,
        lambda layer: setattr(layer.weight_hh_l0, "data", torch.empty(0)),
        lambda layer: layer.bias_hh_l0.untyped_storage().resize_(0),
    ],
)
def test_a_model_changed_between_forward_and_backward(change, passes):
    layer = rnnfuse.GRU(8, 8)
    loss = layer(torch.randn(5, 2, 8))[0].sum()
    change(layer)
    with pytest.raises((RuntimeError, ValueError), match=r"dtype|weight_hh|freed"):
        loss.backward()
    assert passes == [("cpu", "forward")]


@pytest.mark.parametrize("options", [{}, {"lengths": [20, 3, 0, 9]}])
def test_a_tape_that_a_hook_has_shrunk_is_computed_again(options):
    layer, x = rnnfuse.GRU(3, 8), torch.randn(20, 4, 3)
    hooks = (lambda t: t.half() if t.numel() > 2000 else t), (lambda t: t)
    with torch.autograd.graph.saved_tensors_hooks(*hooks):
        losses = [layer(x, **options)[0].sum()]
    losses.append(layer(x, **options)[0].sum())
    torch.testing.assert_close(*(torch.autograd.grad(loss, layer.weight_hh_l0) for loss in losses))


def test_the_operator_refuses_a_tape_that_a_hook_has_shrunk():
    class Subclass(torch.Tensor):
        """Takes the way through the operators."""

    layer, x = rnnfuse.GRU(3, 8), torch.randn(20, 4, 3).as_subclass(Subclass)
    hooks = (lambda t: t.half() if t.numel() > 2000 else t), (lambda t: t)
    with torch.autograd.graph.saved_tensors_hooks(*hooks):
        loss = layer(x)[0].sum()
    with pytest.raises(RuntimeError, match="the tape"):
        loss.backward()

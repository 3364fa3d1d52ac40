"""A fused module is still the module that it was."""

import copy
import inspect
import pickle
from unittest import mock

import pytest
import torch
from torch import nn
from torch.nn.utils.parametrizations import weight_norm
from torch.utils.checkpoint import checkpoint

import rnnfuse
from rnnfuse.scan.capture import dynamo
from rnnfuse.scan.runtime import build
from tests.fuse.checking import B, H, T, assert_same, check_module, fused_steps, outcome, sequence


class Elman(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(H, H)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        """Batch first."""
        h, outputs = x.new_zeros(x.shape[0], x.shape[2]), []
        for t in range(x.size(1)):
            h = torch.tanh(self.linear(h) + x[:, t])
            outputs.append(h)
        return torch.stack(outputs, 1)


def smoothed(x, rate=0.5):
    h = x[0]
    for a in x:
        h = h + rate * (a - h)
    return h


class Derived(Elman):
    __rate = 0.25

    def __init__(self):
        super().__init__()
        self.gru = nn.GRU(H, H)

    def forward(self, x):
        x = super().forward(x).transpose(0, 1)
        return self.__own(x), self._static(x), self._frozen(x), smoothed(x)

    def __own(self, x):
        h = x[0]
        for a in x:
            h = h * self.__rate + a * super(Derived, self).__getattr__("linear").bias  # noqa: UP008
        return h

    @staticmethod
    def _static(x):
        h = x[0]
        for a in x:
            h = torch.tanh(h - a)
        return h

    @torch.no_grad()
    def _frozen(self, x):
        h = x[0]
        for a in x:
            h = torch.sigmoid(h - a)
        return h


def _call(module, *arguments):
    return module(*arguments)


def test_it_reaches_bases_methods_and_helpers():
    assert check_module(nn.Sequential(Derived()), sequence(B, T, H)) == 5 * T


def test_it_keeps_its_parameters_hooks_and_class_and_is_restored():
    model, calls = Derived(), []
    weight_norm(model.linear)
    model.register_forward_hook(lambda *_: calls.append(1))
    parameters, keys = list(model.parameters()), list(model.state_dict())
    assert rnnfuse.fuse(rnnfuse.fuse(model)) is model
    assert isinstance(model, Derived)
    assert isinstance(model.gru, rnnfuse.GRU)
    assert all(a is b for a, b in zip(parameters, model.parameters(), strict=True))
    assert list(model.state_dict()) == keys
    with fused_steps() as lengths:
        model(sequence(B, T, H))
        assert (len(lengths), calls) == (5, [1])
        rnnfuse.restore(model)(sequence(B, T, H))
        assert len(lengths) == 5
    assert (type(model), type(model.gru)) == (Derived, nn.GRU)


def test_a_method_keeps_its_signature_and_source():
    fused = type(rnnfuse.fuse(Elman())).forward
    for facts in (inspect.signature, inspect.getsource, inspect.getdoc):
        assert facts(fused) == facts(Elman.forward)


@pytest.mark.parametrize("copied", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_a_copy_is_fused_and_has_its_own_weights(copied):
    model, x = rnnfuse.fuse(Elman()), sequence(B, T, H)
    twin, expected = copied(model), model(x)
    model.linear.weight.data.zero_()
    with fused_steps() as lengths:
        assert_same(twin(x), expected)
    assert lengths == [T]


def test_a_hook_in_the_step_fires_at_every_step():
    model, calls = rnnfuse.fuse(Elman()), []
    model(sequence(B, T, H))
    model.linear.register_forward_hook(lambda *_: calls.append(1))
    with pytest.warns(rnnfuse.EagerLoopWarning):
        model(sequence(B, T, H))
    assert len(calls) == T


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_checkpointing(use_reentrant):
    model, x = Elman(), sequence(B, T, H)
    expected = torch.autograd.grad(model(x).square().sum(), x)[0]
    with fused_steps() as lengths:
        checkpoint(rnnfuse.fuse(model), x, use_reentrant=use_reentrant).square().sum().backward()
    assert lengths[0] == T
    assert_same(x.grad, expected)


def test_autocast():
    model, x = Elman(), sequence(B, T, H)
    with torch.autocast("cpu", torch.bfloat16), fused_steps() as lengths:
        expected = outcome(_call, (model, x))
        assert_same(outcome(_call, (rnnfuse.fuse(model), x)), expected, tolerance=2**-5)
    assert lengths == [T]


def test_distributed_data_parallel(tmp_path):
    model, x = Elman(), sequence(B, T, H)
    expected = torch.autograd.grad(model(x).square().sum(), model.linear.weight)[0]
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        with fused_steps() as lengths:
            nn.parallel.DistributedDataParallel(rnnfuse.fuse(model))(x).square().sum().backward()
    finally:
        torch.distributed.destroy_process_group()
    assert lengths == [T]
    assert_same(model.linear.weight.grad, expected)


def test_a_new_length_compiles_nothing():
    model = rnnfuse.fuse(Elman())
    model(sequence(B, T, H))
    with (
        mock.patch.object(dynamo.Frame, "capture", side_effect=AssertionError),
        mock.patch.object(build, "program", side_effect=AssertionError),
        fused_steps() as lengths,
    ):
        for steps in (7, 33, 100):
            model(sequence(B, steps, H))
    assert lengths == [7, 33, 100]


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_compilers_get_the_function_as_it_was_written():
    model, x = Elman(), sequence(B, 6, H)
    expected = model(x)
    rnnfuse.fuse(model)
    with fused_steps() as lengths:
        assert_same(torch.compile(model, backend="eager", fullgraph=True)(x), expected)
        assert_same(torch.export.export(model, (x,)).module()(x), expected)
        assert_same(torch.jit.script(model)(x), expected)
        assert_same(torch.vmap(model)(x[None])[0], expected)
    assert lengths == []


def test_accelerate_rewrites_no_loop():
    assert type(rnnfuse.accelerate(Derived())) is Derived


def test_explain_lists_each_loop():
    @rnnfuse.fuse
    def mixed(x):
        h = x[0]
        for a in x:
            h = torch.tanh(h + a)
        for t in range(3):
            h = h + x[t]
        for b in x:
            h = h + b
            if h.sum() > 0:
                break
        return h

    lines = [line for line in rnnfuse.explain(mixed, sequence()).splitlines() if "`for" in line]
    assert [line.startswith(f"{__file__}:") for line in lines] == [True] * 3
    assert lines[0].endswith(f"`for a in x`: {T} of {T} steps are fused")
    assert "`for t in range(3)`: a kernel would not gain" in lines[1]
    assert "the loop has a `break`, so it runs as written" in lines[2]

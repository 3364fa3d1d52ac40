"""A model that calls `scan` is exported at one length and batch, and runs at others."""

import io

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves

import rnnfuse

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning"),
    pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning"),
]


class Model(nn.Module):
    def __init__(self, **options):
        super().__init__()
        self.cell, self.gate, self.head = nn.GRUCell(5, 8), nn.Linear(5, 8), nn.Linear(8, 2)
        self.norm = nn.LayerNorm(8)
        self.decay, self.options = 0.9, options

    def forward(self, x, lengths=None):
        gate = self.gate(x.select(self.options.get("dim", 0), 0)).sigmoid()

        def step(state, x):
            h = self.cell(x, state["h"]) * gate
            grouped = h.view(h.shape[0], 2, 4).softmax(-1).flatten(1)
            mean = self.decay * state["mean"] + F.silu(self.norm(grouped))
            return {"mean": mean, "h": h}, (self.head(h), h)

        init = {"h": torch.zeros_like(gate), "mean": torch.zeros_like(gate)}
        final, ys = rnnfuse.scan(step, init, x, lengths=lengths, **self.options)
        return final["h"], final["mean"], *ys


def arguments(steps, batch, ragged, dim=0):
    x = torch.randn(steps, batch, 5).movedim(0, dim).contiguous()
    return (x, torch.randint(1, steps + 1, (batch,))) if ragged else (x,)


def dynamic_shapes(ragged, dim=0):
    steps, batch = torch.export.Dim("steps"), torch.export.Dim("batch")
    return ({dim: steps, 1 - dim: batch}, {0: batch})[: 1 + ragged]


CASES = [({}, False), ({"reverse": True, "dim": 1}, True)]


@pytest.mark.parametrize(("options", "ragged"), CASES)
@pytest.mark.parametrize("strict", [False, True])
def test_torch_export(options, ragged, strict):
    model, dim = Model(**options), options.get("dim", 0)
    program = torch.export.export(
        model,
        arguments(6, 3, ragged, dim),
        dynamic_shapes=dynamic_shapes(ragged, dim),
        strict=strict,
    )
    other = arguments(11, 4, ragged, dim)
    assert_close(program.module()(*other), model(*other))


@pytest.mark.parametrize(("options", "ragged"), CASES)
@pytest.mark.parametrize("dynamo", [False, True])
def test_onnx(options, ragged, dynamo, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    model, dim, path = Model(**options).eval(), options.get("dim", 0), str(tmp_path / "model.onnx")
    names = ["x", "lengths"][: 1 + ragged]
    axes = {"x": {dim: "steps", 1 - dim: "batch"}, "lengths": {0: "batch"}}
    free = (
        {"dynamic_shapes": dynamic_shapes(ragged, dim)}
        if dynamo
        else {"dynamic_axes": {name: axes[name] for name in names}}
    )
    example = arguments(6, 3, ragged, dim)
    torch.onnx.export(model, example, path, input_names=names, dynamo=dynamo, verbose=False, **free)
    other = arguments(11, 4, ragged, dim)
    feed = {name: tensor.numpy() for name, tensor in zip(names, other, strict=True)}
    results = onnxruntime.InferenceSession(path).run(None, feed)
    assert_close(list(map(torch.from_numpy, results)), tree_leaves(model(*other)))


def test_torchscript_trace():
    model, file = Model(), io.BytesIO()
    torch.jit.save(torch.jit.trace(model, arguments(6, 3, False)), file)
    file.seek(0)
    other = arguments(11, 4, False)
    assert_close(torch.jit.load(file)(*other), model(*other))


class Printing(nn.Module):
    def forward(self, x):
        return rnnfuse.scan(lambda h, x: (h + x, print(end="")), x[0], x)[0]


def test_a_step_that_cannot_be_captured_is_never_unrolled_in_silence(tmp_path):
    x = torch.randn(6, 3, 5)
    with pytest.raises(NotImplementedError, match="would fix its length"):
        torch.onnx.export(Printing(), (x,), str(tmp_path / "model.onnx"), dynamo=False)
    with pytest.warns(rnnfuse.EagerLoopWarning, match="would fix its length"):
        traced = torch.jit.trace(Printing(), x, check_trace=False)
    assert_close(traced(x), x[0] + x.sum(0))


def test_an_example_with_a_batch_of_one(tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    model, path, axes = (
        Model().eval(),
        str(tmp_path / "model.onnx"),
        {"x": {0: "steps", 1: "batch"}},
    )
    example = arguments(6, 1, False)
    torch.onnx.export(model, example, path, input_names=["x"], dynamic_axes=axes, dynamo=False)
    (x,) = arguments(11, 4, False)
    results = onnxruntime.InferenceSession(path).run(None, {"x": x.numpy()})
    assert_close(list(map(torch.from_numpy, results)), tree_leaves(model(x)))

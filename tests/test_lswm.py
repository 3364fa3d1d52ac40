"""LSWM as something to build on: stacks, streams, padding, embeddings and odd weights."""

import copy
import warnings

import pytest
import safetensors.torch
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils._pytree import tree_map_only

import rnnfuse
from tests.drop_in.pairs import needs_torchscript
from tests.layers import assert_same, floats, randn, with_gradients
from tests.test_checkpoints import DATA

OLD_STACKS = [
    entry
    for entry in torch.load(DATA / "modules-0.1.pt", weights_only=False)
    if "state_dict" in entry
]


@pytest.mark.parametrize("layers", [2, 3, 4])
@pytest.mark.parametrize("bidirectional", [False, True])
def test_the_output_of_a_new_stack_depends_on_its_input(layers, bidirectional):
    layer = rnnfuse.LSWMLayer(64, 64, layers, bidirectional=bidirectional)
    first, second = (layer(torch.randn(20, 8, 64))[0] for _ in range(2))
    assert (first - second).norm() > 0.2 * first.norm()


@pytest.mark.parametrize(("layers", "bidirectional"), [(2, False), (4, False), (3, True)])
def test_a_stack_learns_to_repeat_its_previous_token(layers, bidirectional):
    width = 32 * (1 + bidirectional)
    embedding, head = nn.Embedding(8, 32), nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 8))
    layer = rnnfuse.LSWMLayer(32, 32, layers, bidirectional=bidirectional)
    optimiser = torch.optim.Adam(nn.ModuleList([embedding, layer, head]).parameters(), 3e-3)
    for _ in range(200):
        tokens = torch.randint(8, (10, 16))
        logits = head(layer(embedding(tokens))[0])[1:]
        optimiser.zero_grad()
        nn.functional.cross_entropy(logits.flatten(0, 1), tokens[:-1].flatten()).backward()
        optimiser.step()
    assert (logits.argmax(2) == tokens[:-1]).float().mean() > 0.9


def test_a_stack_is_its_layers_with_a_norm_between(device):
    stack, x = rnnfuse.LSWMLayer(3, 5, 2).to(device).double(), randn(4, 2, 3, device=device)
    lower, upper = (rnnfuse.LSWMLayer(width, 5) for width in (3, 5))
    lower.cells[0], upper.cells[0] = stack.cells
    between = nn.functional.layer_norm(lower(x, lengths=[4, 2])[0], (5,), eps=1e-12)
    outputs = stack(x, lengths=[4, 2])[0], upper(between, lengths=[4, 2])[0]
    assert_same(*(with_gradients(output, x, list(stack.parameters())) for output in outputs))


@pytest.mark.parametrize("entry", OLD_STACKS, ids=["deep", "bidirectional"])
def test_a_stack_from_0_1_computes_what_it_did(entry):
    old = entry["module"]
    layer = rnnfuse.LSWMLayer(old.input_size, 4, old.num_layers, bidirectional=old.bidirectional)
    new = copy.deepcopy(layer)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        layer.load_state_dict(entry["state_dict"])
    assert_close(layer(entry["input"]), entry["output"])
    assert "normalise=False" in repr(layer)
    assert layer.state_dict().keys() == entry["state_dict"].keys()
    assert len([*layer.parameters()]) == len([*new.parameters()]), "an optimiser's state fits"

    parent = nn.Sequential(copy.deepcopy(new))
    bare = safetensors.torch.load(safetensors.torch.save(nn.Sequential(old).state_dict()))
    with pytest.warns(UserWarning, match="0.normalised"):
        parent.load_state_dict(bare)
    assert_close(parent(entry["input"]), entry["output"])

    layer.load_state_dict(safetensors.torch.load(safetensors.torch.save(new.state_dict())))
    layer.load_state_dict({"cells.1.W_q.bias": new.cells[1].W_q.bias}, strict=False)
    assert_close(layer(entry["input"]), new(entry["input"]))


def test_only_whole_saved_weights_turn_the_norm_off():
    layer = rnnfuse.LSWMLayer(4, 8, 2)
    layer.load_state_dict(dict(rnnfuse.LSWMLayer(4, 8, 2).named_parameters()), strict=False)
    with pytest.raises(RuntimeError, match="size mismatch"):
        layer.load_state_dict(rnnfuse.LSWMLayer(4, 6, 2, normalise=False).state_dict())
    assert "normalised" in layer.state_dict()


@pytest.mark.parametrize("normalise", [False, True])
def test_the_function_computes_a_stack(normalise):
    layer, x = rnnfuse.LSWMLayer(4, 8, 2, normalise=normalise), torch.randn(5, 2, 4)
    weights = [cell.weights() for cell in layer.cells]
    assert_close(rnnfuse.functional.lswm(x, None, weights, normalise=normalise), layer(x))


def test_the_norm_of_padding_is_finite_in_float16():
    layer, x = rnnfuse.LSWMLayer(16, 16, 2).half(), torch.randn(9, 2, 16).half().requires_grad_()
    loss = layer(x, lengths=[9, 4])[0].sum()
    (grad,) = torch.autograd.grad(loss, x, create_graph=True)
    (loss + grad.float().square().sum()).backward()
    assert all(parameter.grad.isfinite().all() for parameter in layer.parameters())


def test_an_embedding_sees_the_padding_id():
    model, seen = rnnfuse.LSWM(9, 4, padding_idx=3), []
    model.embedding.register_forward_pre_hook(lambda _, ids: seen.extend(ids))
    model(torch.tensor([[3, 1, 3, 0]]))
    assert seen[0].tolist() == [[1, 0, 3, 3]]


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16], ids=str)
def test_a_stream_gives_what_the_whole_does(dtype):
    model, tokens = rnnfuse.LSWM(9, 6, dtype=dtype), torch.randint(9, (3, 8))
    state = model.initial_state(3)
    for piece in tokens.split([3, 1, 4], 1):
        summary, state = model(piece, state=state, return_state=True)
    assert_close((summary, state), model(tokens, return_state=True))
    assert [part.shape for part in state] == [(3, 6)] * 5
    assert_close(summary, model(tokens))
    with pytest.raises(RuntimeError, match=r"hidden\[0\] must have shape \[2, 6\]"):
        model(tokens[:2], state=state)


@pytest.mark.parametrize(
    ("module", "x"),
    [
        (rnnfuse.LSWMLayer(3, 5, 2, bidirectional=True), torch.randn(4, 2, 3)),
        (rnnfuse.LSWMCell(3, 5).bfloat16(), torch.randn(2, 3).bfloat16()),
    ],
    ids=["layer", "cell"],
)
def test_the_initial_state_is_the_default(module, x):
    assert_close(module(x, module.initial_state(2)), module(x), rtol=0, atol=0)
    with pytest.raises(ValueError, match="batch"):
        module.initial_state(-1)


def test_every_step_is_the_summary_of_its_prefix():
    model, tokens = rnnfuse.LSWM(9, 6).double(), torch.randint(9, (2, 4))
    model.norm.bias.data.normal_()
    expected = torch.stack([model(tokens[:, : t + 1]) for t in range(4)], 1)
    expected[1, 2:] = 0
    assert_same(model(tokens, [4, 2], every_step=True), expected)


PADDED = torch.tensor([[8, 8, 1, 0, 3], [4, 5, 8, 8, 8], [8, 2, 8, 6, 8], [8] * 5])


@pytest.mark.parametrize("padding_idx", [8, -1])
def test_padding_anywhere_is_skipped(padding_idx):
    model = rnnfuse.LSWM(9, 6, padding_idx=padding_idx).double()
    rows, parameters = [row[row != 8][None] for row in PADDED[:3]], list(model.parameters())
    alone = torch.cat([model(row) for row in rows])
    assert_same(with_gradients(model(PADDED)[:3], parameters), with_gradients(alone, parameters))
    steps, state = model(PADDED, every_step=True, return_state=True)
    assert_same(steps[PADDED != 8], torch.cat([model(row, every_step=True)[0] for row in rows]))
    assert not steps[PADDED == 8].any()
    assert_same([part[3] for part in state], [part[0] for part in model.initial_state(1)])
    assert_same(model(PADDED, [3, 1, 2, 0])[:3], model(torch.tensor([[1], [4], [2]])))
    with pytest.raises(ValueError, match="padding_idx"):
        rnnfuse.LSWM(9, 6, padding_idx=9)


@needs_torchscript
@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_files_skip_padding_too():
    model = rnnfuse.LSWM(9, 6, padding_idx=8)
    for compiled in (torch.jit.script(model), torch.jit.trace(model, PADDED[:2, :3])):
        assert_close(compiled(PADDED), model(PADDED))


class Positional(nn.Embedding):
    def forward(self, ids):
        return super().forward(ids) + torch.arange(ids.shape[1])[:, None] / 10


@pytest.mark.parametrize(
    "embedding",
    [
        nn.Sequential(nn.Embedding(20, 6), nn.Dropout(0.5)),
        nn.Sequential(nn.Embedding.from_pretrained(torch.randn(20, 11)), nn.Linear(11, 6)),
        Positional(20, 6),
    ],
    ids=["dropout", "pretrained", "positional"],
)
def test_any_module_is_an_embedding(embedding, monkeypatch):
    monkeypatch.setattr("rnnfuse.backends.windows._CPU_WINDOW_VALUES", 20)
    model, layer, tokens = rnnfuse.LSWM(9, 6), rnnfuse.LSWMLayer(6, 6), torch.randint(20, (2, 7))
    model.embedding = embedding
    layer.cells[0].load_state_dict(model.state_dict(), strict=False)
    with torch.no_grad():
        expected = model.norm(layer(model.eval().embedding(tokens).transpose(0, 1))[0][-1])
        assert_close(model(tokens), expected)
    assert_close(rnnfuse.LSWM.from_module(model)(tokens), expected)
    model.reset_parameters()
    with pytest.raises(IndexError, match=r"token id 20.*\[0, 19\]"):
        model(tokens * 0 + 20)
    model.embedding = nn.Embedding(20, 5)
    with pytest.raises(ValueError, match=r"embedding must give \[batch, time, 6\]"):
        model(tokens)


class Halved(torch.Tensor):
    """As a quantised weight: it has no memory of its own, and knows only a few operators."""

    def __new__(cls, doubled):
        wrapper = torch.Tensor._make_wrapper_subclass(cls, doubled.shape, dtype=doubled.dtype)
        wrapper.doubled = doubled
        return wrapper

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        if func is torch.ops.aten.detach.default:
            return cls(args[0].doubled)
        if func.namespace != "aten":
            raise NotImplementedError(func)
        return func(*tree_map_only(cls, lambda t: t.doubled / 2, args), **(kwargs or {}))


@pytest.mark.parametrize(
    ("build", "x", "child"),
    [
        (lambda: rnnfuse.LSWM(9, 6), torch.randint(9, (2, 4)), "W_k"),
        (lambda: rnnfuse.LSWMLayer(3, 6, 2), torch.randn(4, 2, 3), "cells.1.W_q"),
        (lambda: rnnfuse.LSWMCell(3, 6), torch.randn(2, 3), "W_x"),
    ],
)
def test_a_weight_of_a_tensor_subclass_is_right_and_named_once(build, x, child):
    for model in (build(), build()):
        expected, linear = model(x), model.get_submodule(child)
        linear.weight = nn.Parameter(Halved(linear.weight.detach() * 2), requires_grad=False)
        reason = f"{child} has a weight of class Halved"
        assert reason in rnnfuse.explain(model, x)
        with pytest.warns(rnnfuse.EagerLoopWarning, match=reason) as warned:
            assert_close([model(x), model(x)], [expected] * 2)
        assert len(warned) == 1


@pytest.mark.parametrize(
    ("name", "option"), [("LSTM", {"layer_norm": True}), ("GRU", {"reset_after": False})]
)
@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_a_trained_layer_can_be_stepped(name, option, bias):
    layer, cell = (getattr(rnnfuse, name + end)(3, 5, bias=bias, **option) for end in ("", "Cell"))
    for parameter in layer.parameters():
        parameter.data.normal_()
    cell.load_state_dict({key.removesuffix("_l0"): p for key, p in layer.state_dict().items()})
    x = torch.randn(4, 2, 3)
    for stepper in (cell, getattr(torch.jit, "script", copy.deepcopy)(cell)):
        state = None
        for x_t in x:
            state = stepper(x_t, state)
        assert_close(floats(state), [part[0] for part in floats(layer(x)[1])])
    with pytest.raises(ValueError, match=next(iter(option))):
        rnnfuse.restore(cell)

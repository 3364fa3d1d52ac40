"""Steps of every kind that is promised to fuse. The backend is forced, so each does or fails."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import rnnfuse
from rnnfuse.bench.steps import STEPS
from tests.scan.checking import call, check

T, B, H = 6, 3, 20


@pytest.fixture(autouse=True)
def _on_the_kernels(passes):
    with rnnfuse.backend("cpu"):
        yield
    assert ("cpu", "forward") in passes


def draw(*shape):
    return torch.randn(shape) / math.sqrt(shape[-1] if len(shape) > 1 else 1)


@pytest.mark.parametrize("name", STEPS)
def test_steps_from_papers(name):
    step = STEPS[name](H)
    check(call, step, step.initial(B), step.inputs(T, B))


class Clipped(torch.autograd.Function):
    @staticmethod
    def forward(x, limit):
        return x

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.limit = inputs[1]

    @staticmethod
    def backward(ctx, grad):
        return grad.clamp(-ctx.limit, ctx.limit), None


class Masked(torch.autograd.Function):
    """In the style of most spiking code."""

    @staticmethod
    def forward(ctx, x, threshold, window=0.5):
        ctx.save_for_backward(x - threshold)
        ctx.window = window
        out = torch.zeros_like(x)
        out[x > threshold] = 1.0
        return out

    @staticmethod
    def backward(ctx, grad):
        grad = grad.clone()
        grad[ctx.saved_tensors[0].abs() > ctx.window] = 0
        return grad, -grad


def written_in_place(w, h, x):
    both = h.new_empty(B, 2 * H)
    both[:, :H], both[:, H:] = h @ w.m, x
    view = both.view(B, 2, H)
    view[:, 1] *= h
    return both.tanh_().view(B, 2, H).sum(1)


def without_grad(w, h, x):
    with torch.no_grad():
        scale, spike = h.abs() + 1, Masked.apply(h, w.v)
    return (h @ w.m + x + spike) / scale + h.data * h.detach().sigmoid()


def rotation(w, h, x):
    re, im = h.view(B, -1, 2).unbind(-1)
    cos, sin = w.v[::2].cos(), w.v[::2].sin()
    return torch.stack([re * cos - im * sin, re * sin + im * cos], -1).flatten(1) + x


def attention(w, h, x):
    memory = w.memory
    scores = torch.bmm(memory, h[:, :, None]).squeeze(2).softmax(-1)
    return torch.tanh(torch.einsum("bn,bnh->bh", scores, memory) + x)


def heads(h):
    return h.view(B, 4, -1)


# Each takes the weights, h and x, and returns the next h.
UPDATES = {
    "no product": lambda w, h, x: torch.tanh(w.v * h + x),
    "no input": lambda w, h, x: torch.tanh(h @ w.m),
    "input alone": lambda w, h, x: F.layer_norm(x @ w.m, [H]).cumsum(1),
    "norm of the input": lambda w, h, x: (
        F.layer_norm(x @ w.m, [H])[:, :, None] * h[..., None]
    ).sum(2),
    "in series": lambda w, h, x: torch.tanh(torch.relu(h @ w.wide + x @ w.wide) @ w.wide.t()),
    "narrow": lambda w, h, x: torch.tanh(h @ w.narrow @ w.narrow.t() + x),
    "weight first": lambda w, h, x: torch.tanh(w.m @ h.t()).t() + x,
    "computed weight": lambda w, h, x: torch.tanh(F.linear(h, w.m - w.m.t(), w.v.exp()) + x),
    "concatenated": lambda w, h, x: torch.tanh(torch.cat([x, h, w.context], 1) @ w.wide.t()),
    "scalar gate": lambda w, h, x: torch.lerp(h, x, torch.sigmoid(h @ w.v)[:, None]),
    "heads by bmm": lambda w, h, x: (
        torch.bmm(heads(h).transpose(0, 1), w.heads).transpose(0, 1).flatten(1).tanh() + x
    ),
    "heads by matmul": lambda w, h, x: (heads(h)[:, :, None] @ w.heads).flatten(1).tanh() + x,
    "heads that share": lambda w, h, x: (heads(h) @ w.heads[0]).flatten(1).tanh() + x,
    "gate of a head": lambda w, h, x: (
        (heads(h) * (h @ w.narrow).sigmoid()[..., None]).flatten(1) + x
    ),
    "norm of a head": lambda w, h, x: F.group_norm(h @ w.m + x, 4, w.v, w.v),
    "rms norm": lambda w, h, x: F.rms_norm(h @ w.m + x, [H], w.v),
    "softmax": lambda w, h, x: (h @ w.m + 30 * x).softmax(-1) + F.log_softmax(h, 1) / 9,
    "cumax": lambda w, h, x: (h @ w.m + x).softmax(-1).cumsum(-1) * h + x,
    "statistics": lambda w, h, x: (h + x - h.mean(1, True)) / (1 + h.std(1, keepdim=True)),
    "norm of zeros": lambda w, h, x: F.normalize(torch.relu(h - 9)) + F.normalize(h + x),
    "narrow sum": lambda w, h, x: h * (h @ w.narrow).logsumexp(1, True).sigmoid() + x,
    "tied maxima": lambda w, h, x: x + h.clamp(max=0.1).amax(1, True) + h.relu().min(1, True)[0],
    "selections": lambda w, h, x: torch.where(
        (h > x) & ~(h < -0.1), h.clamp(-w.v.abs(), w.v), x
    ).masked_fill(x > 1, 0.3),
    "custom backward": lambda w, h, x: Clipped.apply(h @ w.m, 0.2) * h + Masked.apply(h + x, w.v),
    "in place": written_in_place,
    "without grad": without_grad,
    "rotation": rotation,
    "flip": lambda w, h, x: torch.tanh(h.flip(1) * h + x),
    "attention": attention,
    "glu": lambda w, h, x: F.glu(torch.cat([h @ w.m, x], 1)),
    "dropout": lambda w, h, x: torch.tanh(F.dropout(torch.cat([h, x, h], 1), 0.25) @ w.wide.t()),
}


class Weights(nn.Module):
    def __init__(self):
        super().__init__()
        shapes = {"m": (H, H), "v": (H,), "wide": (H, 3 * H), "narrow": (H, 4), "heads": (4, 5, 5)}
        for name, shape in (shapes | {"context": (B, H), "memory": (B, 3, H)}).items():
            self.register_parameter(name, nn.Parameter(draw(*shape)))


@pytest.mark.parametrize("name", UPDATES)
def test_updates(name):
    def step(w, h, x):
        h = UPDATES[name](w, h, x)
        return h, h

    check(step, Weights(), draw(B, H), torch.randn(T, B, H))


FUNCTIONS = [
    [torch.exp, torch.expm1, torch.erf, torch.sin, torch.cos, torch.atan, torch.sinh, torch.abs],
    [F.gelu, F.silu, F.softplus, F.elu, F.selu, F.mish, F.leaky_relu, F.logsigmoid, F.softsign],
    [F.hardtanh, F.hardsigmoid, F.hardswish, F.relu6, F.softshrink, torch.floor, torch.round],
    [torch.ceil, torch.trunc, torch.sign, torch.square, lambda z: F.gelu(z, approximate="tanh")],
    [lambda z, f=f: f(z.abs() + 1e-3) for f in (torch.log, torch.log1p, torch.log2, torch.rsqrt)],
    [lambda z: z**3, lambda z: z.abs() ** 1.7, lambda z: 2**z, lambda z: z.abs() ** z.tanh()],
    [lambda z: z % 0.75, lambda z: z % -2, lambda z: (z + 7) % (z.tanh() + 3)],
]


@pytest.mark.parametrize(
    "dtype", [torch.float32, pytest.param(torch.float64, marks=pytest.mark.slow)]
)
@pytest.mark.parametrize("functions", FUNCTIONS)
def test_elementwise_functions(functions, dtype):
    def step(w, state, x):
        return [f(part * 0 + x) + part / 2 for f, part in zip(functions, state, strict=True)], None

    check(step, (), [draw(B, H) for _ in functions], 3 * torch.randn(T, B, H), dtype)


def test_functions_at_their_limits():
    edges = [0, 1e-30, 1e-7, 1, 87.5, 88.5, 89, 104, 5000, 1e30, math.inf, math.nan]
    x = torch.tensor([*edges, *(-edge for edge in edges)]).expand(1, B, -1)
    functions = [torch.exp, torch.expm1, torch.log, torch.log1p, torch.erf, torch.sin, torch.cos]
    functions += [torch.sqrt, torch.relu, torch.sigmoid, torch.tanh, lambda z: z.clamp(-1, 1)]
    state = [x[0]] * len(functions)
    final, _ = rnnfuse.scan(lambda s, x: ([f(p) for f, p in zip(functions, s)], None), state, x)  # noqa: B905
    torch.testing.assert_close(
        final, [f(x[0]) for f in functions], atol=1e-37, rtol=1e-5, equal_nan=True
    )


def test_stock_cells_in_a_stack_with_nests():
    cells = nn.ModuleList(
        [nn.LSTMCell(7, H), nn.GRUCell(H, 12), rnnfuse.GRUCell(12, 5), nn.Linear(5, 2)]
    )

    def step(cells, state, x):
        first = cells[0](x["value"] * x["scale"], state["first"])
        second = cells[1](first[0], state["second"] * x["keep"][:, None])
        third = cells[2](second, state["third"])
        y = cells[3](third).log_softmax(-1)
        return {"third": third, "second": second, "first": first}, (
            y,
            None,
            y.argmax(1),
            x["value"],
        )

    init = {"first": (draw(B, H), draw(B, H)), "second": draw(B, 12), "third": draw(B, 5)}
    xs = {"value": torch.randn(T, B, 7), "scale": torch.rand(T), "keep": torch.rand(T, B) < 0.7}
    check(step, cells, init, xs)


def test_anything_runs_before_and_after():
    modules = nn.ModuleList([nn.Embedding(9, H), nn.Conv1d(1, 1, 3, padding=1), nn.Linear(H, H)])

    def step(m, h, token):
        x = m[1](m[0](token)[:, None])[:, 0] + F.one_hot(token, H)
        new = torch.tanh(m[2](h) + x - x.mean(0))
        return new, (new.sort(1)[0], (new * h).sum(), torch.ones(B))

    check(step, modules, draw(B, H), torch.randint(9, (T, B)))


def test_states_of_any_shape():
    def step(w, state, x):
        layers, line, total, fired, constant = state
        below = torch.tanh(layers[:, 0] @ w + x + line[:, 0] * constant)
        above = torch.where(fired, below, layers[:, 1] / total[:, None])
        line = torch.cat([line[:, 1:], above[:, None]], 1)
        state = (
            torch.stack([below, above], 1),
            line,
            total + above.square().mean(1),
            below > 0,
            constant,
        )
        return state, (layers, fired)

    init = draw(B, 2, H), draw(B, 3, H), torch.ones(B), torch.rand(B, H) < 0.5, draw(B, 1)
    check(step, draw(H, H), init, torch.randn(T, B, H))


@pytest.mark.parametrize(
    "use",
    [
        lambda v: v / (1 + v.abs().amax(1, True)),
        lambda v: v - v.min(1, True).values,
        lambda v: v * (v >= v.amax(1, True)),
        lambda v: torch.where(v <= v.amin(1, True), v, 0.5 * v),
    ],
    ids=["amax", "min", "winner", "loser"],
)
def test_backward_finds_the_extreme_that_forward_found(use):
    """Computed again, `blend` may have the other of its products fused with the sum."""

    def step(weight, h, x):
        z = (h @ weight).sigmoid()
        kept = z * h
        blend = kept + (1 - z) * x
        h = use(blend) + kept
        return h, h

    check(step, draw(H, H), draw(B, H), torch.randn(T, B, H))


def test_an_input_so_wide_that_pytorch_multiplies_it():
    def step(weight, h, x):
        h = torch.tanh(torch.cat([h, x], 1) @ weight)
        return h, h

    check(step, torch.randn(H + 17_000, H) / 130, draw(B, H), torch.randn(T, B, 17_000))

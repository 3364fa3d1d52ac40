"""A stock layer beside its fused twin. LSWM's stock layer is its published loop."""

import copy
from contextlib import contextmanager

import pytest
import torch
from torch import nn
from torch.nn.functional import softsign as s
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence, pad_packed_sequence
from torch.utils._pytree import tree_leaves, tree_map

import rnnfuse
from tests.watching import watching_kernels as kernel_calls

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
WIDTH, HIDDEN = 5, 7
KINDS = ("lstm", "gru", "lswm")
STATES = {"lstm": 2, "gru": 1, "lswm": 5}
FUSED = {"lstm": rnnfuse.LSTM, "gru": rnnfuse.GRU, "lswm": rnnfuse.LSWMLayer}
needs_torchscript = pytest.mark.skipif(
    not hasattr(torch.jit, "script"), reason="this torch has no TorchScript"
)
every_kind = pytest.mark.parametrize("kind", KINDS)
needs_gpu = pytest.mark.gpu


class PublishedCell(nn.Module):
    def __init__(self, input_size, d):
        super().__init__()
        for name in "fioqkv":
            self.add_module(f"W_{name}", nn.Linear(d, d))
        if input_size != d:
            self.W_x = nn.Linear(input_size, d)

    def loop(self, x, state=None):
        x = self.W_x(x) if hasattr(self, "W_x") else x
        h, c, q, k, v = state or [torch.full_like(x[0], value) for value in (0, 0, 1, 1, 1)]
        history = []
        for x_t in x:
            u = x_t + h + s(c)
            f, i = (s(self.W_f(u)) + 1) / 2, (s(self.W_i(u)) + 1) / 2
            q, k, v = self.W_q(u * s(q)), self.W_k(u * s(k)), self.W_v(u * s(v))
            c = f * c + i * k * v
            h = (s(self.W_o(c)) + 1) / 2 * s(c * q)
            history.append(h)
        return torch.stack(history), (h, c, q, k, v)


class PublishedModel(PublishedCell):
    def __init__(self, vocab_size, d):
        super().__init__(d, d)
        self.embedding, self.norm = nn.Embedding(vocab_size, d), nn.LayerNorm(d)

    def forward(self, tokens):
        return self.norm(self.loop(self.embedding(tokens).transpose(0, 1))[0][-1])


class PublishedLayer(nn.Module):
    def __init__(self, input_size=WIDTH, d=HIDDEN):
        super().__init__()
        self.cells = nn.ModuleList([PublishedCell(input_size, d)])

    def flatten_parameters(self):
        pass

    def forward(self, input, hx=None):
        if isinstance(input, PackedSequence):
            return self._packed(input, hx)
        output, final = self.cells[0].loop(input, hx and [part[0] for part in hx])
        return output, tuple(part[None] for part in final)

    def _packed(self, packed, hx):
        x, lengths = pad_packed_sequence(packed)
        outputs, finals = zip(
            *(
                self(x[:n, b], hx and [part[:, b] for part in hx])
                for b, n in enumerate(lengths.tolist())
            ),
            strict=True,
        )
        padded = nn.utils.rnn.pad_sequence(outputs)
        if packed.sorted_indices is not None:
            padded = padded[:, packed.sorted_indices]
        rows = pack_padded_sequence(padded, lengths.sort(descending=True).values).data
        final = tuple(torch.stack(parts, 1) for parts in zip(*finals, strict=True))
        return PackedSequence(rows, *packed[1:]), final


class Model(nn.Module):
    """Linear, a recurrent layer, Linear."""

    def __init__(self, rnn, width=HIDDEN):
        super().__init__()
        self.before, self.rnn, self.after = nn.Linear(WIDTH, WIDTH), rnn, nn.Linear(width, 3)

    def forward(self, x):
        self.rnn.flatten_parameters()
        return self.after(self.rnn(self.before(x))[0])


def pair(kind, dtype=torch.float64, device=DEVICE, **options):
    if kind == "lswm":
        fused, stock = rnnfuse.LSWMLayer(WIDTH, HIDDEN), PublishedLayer()
        stock.load_state_dict(fused.state_dict())
    else:
        stock = {"lstm": nn.LSTM, "gru": nn.GRU}[kind](WIDTH, HIDDEN, **options)
        fused = rnnfuse.accelerate(copy.deepcopy(stock))
    return stock.to(device, dtype), fused.to(device, dtype)


def model_pair(kind, dtype=torch.float64, device=DEVICE):
    stock, fused = (Model(rnn).to(device, dtype) for rnn in pair(kind, dtype, device))
    fused.load_state_dict(stock.state_dict())
    return stock, fused


def randn(*shape, dtype=torch.float64):
    return torch.randn(*shape, dtype=dtype, device=DEVICE)


def as_state(kind, parts):
    return parts[0] if kind == "gru" else tuple(parts)


def random_state(kind, batch, count=1):
    return as_state(kind, [randn(count, batch, HIDDEN) for _ in range(STATES[kind])])


def floats(tree):
    return [t for t in tree_leaves(tree) if torch.is_tensor(t) and t.is_floating_point()]


def loss_of(results):
    return sum(part.sin().sum() for part in floats(results))


def outcome(module, *args, **kwargs):
    """Results, and the gradients of inputs and parameters."""
    args, kwargs = tree_map(_as_leaf, (args, kwargs))
    results = module(*args, **kwargs)
    parameters = [p for _, p in sorted(module.named_parameters())]
    return floats(results), torch.autograd.grad(
        loss_of(results), floats((args, kwargs)) + parameters
    )


def _as_leaf(value):
    return value.detach().requires_grad_() if floats(value) else value


@contextmanager
def fused_kernels():
    with kernel_calls() as calls:
        yield
    assert calls, "no kernel ran"


def assert_same_outcome(stock, fused, *args, **kwargs):
    with fused_kernels():
        actual = outcome(fused, *args, **kwargs)
    torch.testing.assert_close(actual, outcome(stock, *args, **kwargs))

"""Steps that are not gated vector cells, each written once for PyTorch and for JAX.

A step is `step(ops, weights, state, x)`, where `ops` has the few functions that the two spell
differently. Each function here returns a `Problem` of PyTorch tensors.
"""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import rand, randn


class Problem(NamedTuple):
    step: Callable[..., Any]
    weights: dict[str, torch.Tensor]
    init: Any
    xs: Any
    trains: bool = True


TORCH = SimpleNamespace(
    **{name: getattr(torch, name) for name in ("exp", "tanh", "minimum", "maximum", "where")},
    **{name: getattr(torch, name) for name in ("abs", "cat", "logsumexp", "softmax", "sigmoid")},
    solve=torch.linalg.solve,
    lookup=lambda table, ids: F.embedding(ids, table),
    gru=lambda w, x, h: torch.gru_cell(x, h, w["from_x"], w["from_h"], w["bias_x"], w["bias_h"]),
)


def jax_ops(jax: Any) -> SimpleNamespace:
    numpy = jax.numpy

    def gru(w: Any, x: Any, h: Any) -> Any:
        x_r, x_z, x_n = numpy.split(x @ w["from_x"].T + w["bias_x"], 3, -1)
        h_r, h_z, h_n = numpy.split(h @ w["from_h"].T + w["bias_h"], 3, -1)
        n = numpy.tanh(x_n + jax.nn.sigmoid(x_r + h_r) * h_n)
        return n + jax.nn.sigmoid(x_z + h_z) * (h - n)

    names = "exp", "tanh", "minimum", "maximum", "where", "abs"
    return SimpleNamespace(
        **{name: getattr(numpy, name) for name in names},
        **{name: getattr(jax.nn, name) for name in ("logsumexp", "softmax", "sigmoid")},
        cat=numpy.concatenate,
        solve=numpy.linalg.solve,
        lookup=lambda table, ids: table[ids],
        gru=gru,
    )


def _matrix(*shape: int) -> torch.Tensor:
    return randn(shape) / shape[-1] ** 0.5 / 2


def _gru(inputs: int, width: int) -> dict[str, torch.Tensor]:
    shapes = {"from_x": (3 * width, inputs), "from_h": (3 * width, width)}
    shapes |= {"bias_x": (3 * width,), "bias_h": (3 * width,)}
    return {name: _matrix(*shape) for name, shape in shapes.items()}


def selective_scan(steps=1024, batch=1, channels=1536, order=16):
    """Mamba (Gu and Dao, 2023)."""

    def step(ops, w, h, inputs):
        x, dt, b, c = inputs
        h = ops.exp(dt[..., None] * w["decay"]) * h + (dt * x)[..., None] * b[:, None]
        return h, (h * c[:, None]).sum(-1)

    wide, narrow = (steps, batch, channels), (steps, batch, order)
    xs = randn(wide), rand(wide) / 10, randn(narrow), randn(narrow)
    return Problem(
        step, {"decay": -4 * rand(channels, order)}, torch.zeros(batch, channels, order), xs
    )


def gated_delta_rule(steps=512, batch=2, heads=4, width=64):
    def step(ops, w, memory, inputs):
        q, k, v, keep, rate = inputs
        memory = memory * keep[..., None, None]
        change = (v - (memory * k[..., None]).sum(-2)) * rate[..., None]
        memory = memory + k[..., None] * change[..., None, :]
        return memory, (memory * q[..., None]).sum(-2)

    q, k, v = randn(3, steps, batch, heads, width)
    xs = F.normalize(q, dim=-1), F.normalize(k, dim=-1), v, *rand(2, steps, batch, heads)
    return Problem(step, {}, torch.zeros(batch, heads, width, width), xs)


def crf(steps=100, batch=32, tags=17):
    """The forward algorithm."""

    def step(ops, w, score, emission):
        score = ops.logsumexp(score[:, :, None] + w["transitions"] + emission[:, None], 1)
        return score, score

    weights = {"transitions": randn(tags, tags)}
    return Problem(step, weights, torch.zeros(batch, tags), randn(steps, batch, tags))


def attention_decoder(steps=50, batch=8, source=60, width=128):
    """Additive attention over each sequence's own memory, then a GRU cell."""

    def step(ops, w, h, x):
        scores = (ops.tanh(w["keys"] + (h @ w["query"].T)[:, None]) * w["score"]).sum(-1)
        context = (ops.softmax(scores, -1)[..., None] * w["values"]).sum(1)
        h = ops.gru(w, ops.cat([x, context], -1), h)
        return h, h

    weights = _gru(2 * width, width) | {"query": _matrix(64, width), "score": randn(64) / 8}
    weights |= {"keys": randn(batch, source, 64), "values": randn(batch, source, width)}
    return Problem(step, weights, torch.zeros(batch, width), randn(steps, batch, width))


def generation(steps=500, batch=1, width=128, vocabulary=100):
    """The chosen token is the next input."""

    def step(ops, w, state, noise):
        h = ops.gru(w, ops.lookup(w["embedding"], state[1]), state[0])
        token = (h @ w["head"].T + noise).argmax(-1)
        return (h, token), token

    weights = _gru(64, width) | {"embedding": randn(vocabulary, 64)}
    weights["head"] = _matrix(vocabulary, width)
    init = torch.zeros(batch, width), torch.zeros(batch, dtype=torch.long)
    return Problem(step, weights, init, randn(steps, batch, vocabulary), trains=False)


def reservoirs(steps=365, batch=10_000):
    """One number for each sequence, and many sequences."""

    def step(ops, w, level, rain):
        flow = ops.minimum(level + rain, w["capacity"]) * w["rate"]
        return level + rain - flow, flow

    weights = {"capacity": rand(batch), "rate": rand(batch)}
    return Problem(step, weights, torch.zeros(batch), rand(steps, batch))


def compressor(steps=4800, batch=1):
    """An audio envelope: one number, with an attack and a release."""

    def step(ops, w, gain, x):
        pole = ops.where(x < gain, w["attack"], w["release"])
        gain = pole * gain + (1 - pole) * x
        return gain, gain

    weights = {"attack": torch.tensor(0.5), "release": torch.tensor(0.99)}
    return Problem(step, weights, torch.zeros(batch), rand(steps, batch))


def mlstm(steps=128, batch=4, heads=4, width=48):
    """The matrix memory of xLSTM (Beck et al., 2024)."""

    def step(ops, w, state, inputs):
        (c, n), (q, k, v, write, keep) = state, inputs
        c = keep[..., None] * c + (write * k)[..., None] * v[..., None, :]
        n = keep * n + write * k
        scale = ops.abs((q * n).sum(-1))[..., None] + 1
        return (c, n), (q[..., None] * c).sum(-2) / scale

    shape = steps, batch, heads, width
    init = torch.zeros(batch, heads, width, width), torch.zeros(shape[1:])
    return Problem(step, {}, init, (*randn(3, *shape) / 4, *rand(2, *shape[:-1], 1)))


def kalman(steps=200, batch=100, size=4, observed=2):
    def step(ops, w, state, z):
        mean = state[0] @ w["motion"].T
        covariance = w["motion"] @ state[1] @ w["motion"].T + w["drift"]
        cross = w["observe"] @ covariance
        gain = ops.solve(cross @ w["observe"].T + w["noise"], cross).mT
        mean = mean + (gain * (z - mean @ w["observe"].T)[:, None]).sum(-1)
        return (mean, covariance - gain @ cross), mean

    weights = {"motion": _matrix(size, size), "observe": _matrix(observed, size)}
    weights |= {"drift": torch.eye(size), "noise": torch.eye(observed)}
    init = torch.zeros(batch, size), torch.eye(size).repeat(batch, 1, 1)
    return Problem(step, weights, init, randn(steps, batch, observed))


def liquid(steps=100, batch=24, width=19):
    """A liquid time-constant network (Hasani et al., 2021): each synapse has its own sigmoid."""

    def step(ops, w, v, x):
        open_ = w["weight"] * ops.sigmoid((v[..., None] - w["centre"]) * w["slope"])
        v = (v + x + (open_ * w["reversal"]).sum(1)) / (1 + open_.sum(1))
        return v, v

    weights = {name: rand(width, width) for name in ("weight", "centre", "slope", "reversal")}
    return Problem(step, weights, torch.zeros(batch, width), randn(steps, batch, width))


# The first six are the ones that the kernels were tuned on.
TUNED = {f.__name__: f for f in (selective_scan, gated_delta_rule, crf, attention_decoder)}
TUNED |= {f.__name__: f for f in (generation, reservoirs)}
FRESH = {f.__name__: f for f in (compressor, mlstm, kalman, liquid)} | {
    "compressor 48,000": lambda: compressor(48_000),
    "selective_scan 3 x 203 x 11": lambda: selective_scan(300, 3, 203, 11),
    "gated_delta_rule 1 x 3 x 40": lambda: gated_delta_rule(333, 1, 3, 40),
    "crf 5 x 43": lambda: crf(77, 5, 43),
    "attention_decoder 3 x 171 x 90": lambda: attention_decoder(41, 3, 171, 90),
    "generation 2 x 64, 30,000 tokens": lambda: generation(20, 2, 64, 30_000),
    "reservoirs 1,000,000": lambda: reservoirs(10, 1_000_000),
}

"""Steps that run as loop nests. The backend is forced, so each fuses or fails."""

import re

import pytest
import torch
import torch.nn.functional as F
from torch import nn, rand, randn
from torch.distributions import Categorical, Normal
from torch.testing import assert_close

import rnnfuse
from rnnfuse.backends.cpu import CpuBackend, instruction_sets
from rnnfuse.scan.compiler.nests import choice
from rnnfuse.scan.compiler.nests.layout import NestTiling
from rnnfuse.scan.runtime import build, nest_kernel
from tests.scan.checking import check, loop, outcomes

T, B = 7, 3


@pytest.fixture(autouse=True)
def nests(monkeypatch):
    """Each loop-nest kernel that has run a call. No step is offered to the cell compiler first."""
    ran, forward = [], nest_kernel.PreparedNests.forward

    def recorded(prepared, *arguments):
        ran.append(prepared)
        return forward(prepared, *arguments)

    monkeypatch.setattr(nest_kernel.PreparedNests, "forward", recorded)
    monkeypatch.setattr(build, "_is_like_a_cell", lambda _: False)
    with rnnfuse.backend("cpu"):
        yield ran
    assert ran


def selective_scan(batch=B, steps=T, channels=21):
    def step(decay, h, inputs):
        x, dt, b, c = inputs
        h = torch.exp(dt[..., None] * decay) * h + (dt * x)[..., None] * b[:, None]
        return h, (h @ c[..., None]).squeeze(-1)

    wide, narrow = (steps, batch, channels), (steps, batch, 5)
    xs = randn(wide), rand(wide), randn(narrow), randn(narrow)
    return step, -rand(channels, 5), randn(batch, channels, 5), xs


def delta_rule():
    def step(_, memory, inputs):
        q, k, v, keep = inputs
        memory = memory * keep[..., None, None]
        change = v - torch.einsum("bhkv,bhk->bhv", memory, k)
        memory = memory + torch.einsum("bhk,bhv->bhkv", k, change)
        return memory, torch.einsum("bhkv,bhk->bhv", memory, q)

    xs = randn(T, B, 2, 6), randn(T, B, 2, 6) / 3, randn(T, B, 2, 19), rand(T, B, 2)
    return step, (), randn(B, 2, 6, 19), xs


def mlstm():
    def step(_, state, inputs):
        (c, n, m), (q, k, v, i, f) = state, inputs
        peak = torch.maximum(F.logsigmoid(f) + m, i)
        keep, write = torch.exp(F.logsigmoid(f) + m - peak), torch.exp(i - peak)
        c = keep[..., None] * c + write[..., None] * (k.unsqueeze(-1) @ v.unsqueeze(-2))
        n = keep * n + write * k
        scale = torch.maximum((q * n).sum(-1, keepdim=True).abs(), torch.exp(-peak))
        return (c, n, peak), (q.unsqueeze(-2) @ c).squeeze(-2) / scale

    init = randn(B, 2, 6, 18), randn(B, 2, 6), randn(B, 2, 1)
    return step, (), init, (*randn(2, T, B, 2, 6), randn(T, B, 2, 18), *randn(2, T, B, 2, 1))


def crf(batch=B):
    def step(transitions, score, inputs):
        emission, mask = inputs
        summed = torch.logsumexp(score[:, :, None] + transitions + emission[:, None], 1)
        return torch.where(mask[:, None], summed, score), None

    return step, randn(5, 5), randn(batch, 5), (randn(T, batch, 5), rand(T, batch) < 0.8)


def viterbi():
    def step(transitions, score, emission):
        best, previous = (score[:, :, None] + transitions).max(1)
        return best + emission, previous

    return step, randn(5, 5), randn(B, 5), randn(T, B, 5)


def mass_conserving():
    def step(linear, mass, x):
        mixing = linear(torch.cat([x, F.normalize(mass, p=1)], -1)).view(-1, 4, 4).softmax(-1)
        mass = torch.matmul(mass.unsqueeze(1), mixing).squeeze(1) + x[:, :1].abs()
        return mass, mass

    return step, nn.Linear(7, 16), rand(B, 4), randn(T, B, 3)


def kalman(inverts=False, size=3):
    def step(weights, state, z):
        (mean, covariance), (motion, observe) = state, weights
        eye = torch.eye(size, dtype=z.dtype)
        mean, covariance = mean @ motion.T, motion @ covariance @ motion.T + eye / 10
        spread, cross = (
            observe @ covariance @ observe.T + eye.flip(0) / 9 + eye,
            observe @ covariance,
        )
        gain = (
            torch.linalg.inv(spread) @ cross if inverts else torch.linalg.solve(spread, cross)
        ).mT
        mean = mean + (gain @ (z - mean @ observe.T)[..., None])[..., 0]
        return (mean, covariance - gain @ cross), mean

    weights = randn(size, size) / size, randn(size, size) / size
    return step, weights, (randn(B, size), torch.eye(size).repeat(B, 1, 1)), randn(T, B, size)


def pivoting():
    def step(_, x, matrix):
        return torch.linalg.solve(matrix + 0.1 * x[:, None].tanh(), x), x

    return step, (), randn(B, 4), randn(T, B, 4, 4) / 5 + torch.eye(4)[[2, 0, 3, 1]] * 2


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell, self.query = nn.LSTMCell(12, 8), nn.Linear(8, 8)
        self.location = nn.Conv1d(2, 8, 5, padding=2)
        self.memory, self.score = nn.Parameter(randn(B, 9, 8)), nn.Parameter(randn(8))
        self.register_buffer("mask", torch.arange(9) < torch.tensor([[9], [4], [1]]))

    def additive(self, query, last):
        located = self.location(last).transpose(1, 2)
        scores = torch.tanh(self.memory + query[:, None] + located) @ self.score
        weights = scores.masked_fill(~self.mask, -torch.inf).softmax(-1)
        last = torch.stack([weights, last[:, 1] + weights], 1)
        return torch.bmm(weights[:, None], self.memory)[:, 0], last

    def masked_in_place(self, query, last):
        scores = F.linear(torch.tanh(self.memory + query[:, None]), self.score[None]).squeeze(-1)
        scores.data.masked_fill_(~self.mask, -torch.inf)
        return torch.bmm(scores.softmax(1)[:, None], self.memory)[:, 0], last

    def scaled(self, query, last):
        heads = self.memory.view(B, 9, 2, 4).transpose(1, 2)
        mask = self.mask[:, None, None]
        return F.scaled_dot_product_attention(query.view(B, 2, 1, 4), heads, heads, mask).flatten(
            1
        ), last


def attention(name):
    def step(decoder, state, x):
        (h, c), last = state
        context, last = getattr(decoder, name)(decoder.query(h), last)
        h, c = decoder.cell(torch.cat([x, context], -1), (h, c))
        return ((h, c), last), h

    return step, Decoder(), ((randn(B, 8), randn(B, 8)), rand(B, 2, 9)), randn(T, B, 4)


def greedy():
    def step(modules, state, noise):
        h = modules[1](modules[0](state[1]), state[0])
        logits = modules[2](h)
        token = (logits + noise).argmax(-1)
        chosen = logits.log_softmax(-1).gather(1, token[:, None])
        return (h, token), (token, chosen, F.one_hot(token, 11).to(h.dtype) * logits)

    modules = nn.ModuleList(
        [nn.Embedding(11, 6, padding_idx=2), nn.GRUCell(6, 8), nn.Linear(8, 11)]
    )
    return step, modules, (randn(B, 8), torch.arange(B)), 9 * randn(T, B, 11)


def delay_lines():
    def step(gain, state, x):
        ring, place, line = state
        rows = torch.arange(len(x))
        y = x + gain * ring[rows, (place - 3) % 5] + line[:, -1]
        ring, line = ring.clone(), line.roll(1, 1)
        ring[rows, place] = y
        line[:, 0] = y.tanh()
        return (ring, (place + 1 + (y > 0)) % 5, line), y

    return step, rand(()), (randn(B, 5), torch.arange(B), randn(B, 40)), randn(T, B)


def ring_with_one_pointer():
    def step(delays, state, x):
        ring, place = state
        y = x + ring.gather(1, (place - delays) % 5)[:, 0] / 2
        ring = ring.index_put((torch.arange(len(x)), place.expand(len(x))), y)
        return (ring, (place + 1) % 5), y

    return step, torch.randint(5, (B, 1)), (randn(B, 5), torch.tensor(0)), randn(T, B)


def envelope():
    def step(poles, level, x):
        pole = torch.where(x < level, poles[0], poles[1])
        level = pole * level + (1 - pole) * x
        return level, level.relu() * 3 - x.clamp(0.2, 0.8)

    return step, rand(2), randn(1), rand(T, 1)


def oscillator():
    def step(_, phase, frequency):
        phase = (phase + frequency) % 6.25
        return phase, phase.sin() * ((phase > 3).cumsum(1) < 2) + phase.norm(3, 1, True)

    return step, (), rand(B, 4), 9 * randn(T, B, 4)


def neighbours():
    """Statements with the same loops, which read other places than the last one wrote."""

    def step(_, state, x):
        a, b = state
        c = (a + x).tanh()
        d = (c.mT * c + b.flip(-1)).sin()
        return (d.flip(-2) * d + b, a.mT * c), d

    return step, (), (randn(B, 19, 19), randn(B, 19, 19)), randn(T, B, 19, 19)


def integers():
    def step(_, state, x):
        seed, small, flag = state
        seed = (seed * 6364136223846793005 + x) ^ (seed // -7)
        return (seed, small * 37 - 1, flag ^ (seed % 3 == 0)), torch.where(flag, seed, x).clamp(
            min=5
        )

    init = torch.arange(B) + 2**60, torch.ones(B, dtype=torch.int8), rand(B) < 0.5
    return step, (), init, torch.randint(2**40, (T, B))


def reservoirs(batch=1000):
    def step(weights, level, rain):
        flow = torch.minimum(level + rain, weights[0]) * weights[1]
        return level + rain - flow, flow

    return step, (rand(batch), rand(())), rand(batch), rand(T, batch)


def wide_input():
    def step(weight, h, x):
        return torch.tanh(torch.cat([h, x * h[:, :1]], 1) @ weight), h

    return step, randn(5003, 3) / 70, randn(B, 3), randn(T, B, 5000)


CASES = {
    **{f.__name__: f for f in (selective_scan, delta_rule, mlstm, crf, viterbi, mass_conserving)},
    **{f.__name__: f for f in (kalman, pivoting, greedy, delay_lines, integers, reservoirs)},
    **{
        f.__name__: f for f in (wide_input, ring_with_one_pointer, envelope, oscillator, neighbours)
    },
    "tacotron's mask": lambda: attention("masked_in_place"),
    "one sequence": lambda: selective_scan(batch=1),
    "kalman by inverse": lambda: kalman(inverts=True, size=4),
    "tacotron": lambda: attention("additive"),
    "scaled attention": lambda: attention("scaled"),
}


@pytest.mark.parametrize("name", CASES)
def test_steps(name):
    check(*CASES[name]())


def by_lengths(step, init, xs, **options):
    with rnnfuse.backend("reference"):
        return rnnfuse.scan(step, init, xs, **options)


@pytest.mark.parametrize("name", ["delta_rule", "greedy", "delay_lines"])
def test_lengths_reversed_and_recomputed_in_float64(name):
    options = {"lengths": [T, 0, 4], "reverse": True, "recompute": True}
    check(*CASES[name](), torch.float64, reference=by_lengths, **options)


@pytest.mark.slow
@pytest.mark.parametrize("isa", instruction_sets())
@pytest.mark.parametrize(("size", "across"), [(1, False), (4, False), (16, True)])
def test_tilings_threads_and_instruction_sets(isa, size, across, nests, monkeypatch):
    def tiling(plan, dtype, sizes):
        return NestTiling(size, across, sizes.vector_bytes // dtype.itemsize, 12)

    monkeypatch.setattr("rnnfuse.backends.selection.get", lambda *_: CpuBackend(isa))
    monkeypatch.setattr(nest_kernel, "best_tiling", tiling)
    monkeypatch.setattr(nest_kernel, "_WORTH_A_THREAD", 1e-12)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    check(*selective_scan(batch=5, steps=23))
    check(*crf(batch=37))
    assert max(prepared._division(T)[0] for prepared in nests) == 3


@pytest.mark.parametrize(("size", "across"), [(1, False), (4, False), (16, True)])
@pytest.mark.parametrize("axes", [1, 2])
def test_batch_first_inputs_are_read_in_place(size, across, axes, monkeypatch):
    def step(scale, h, inputs):
        keep, x = inputs
        h = scale * keep * h + x
        return h, h

    def tiling(plan, dtype, sizes):
        return NestTiling(size, across, sizes.vector_bytes // dtype.itemsize, 12)

    def recorded(tensor, shared=nest_kernel._shared):
        arguments.append(shared(tensor))
        return arguments[-1]

    def plans(*arguments, plans=choice.plans):
        return [(plan, dtype) for plan, dtype in plans(*arguments) if len(plan.axes) == axes]

    arguments = []
    monkeypatch.setattr(nest_kernel, "best_tiling", tiling)
    monkeypatch.setattr(nest_kernel, "_shared", recorded)
    monkeypatch.setattr(choice, "plans", plans)
    xs = rand(5, T, 21, 4).transpose(0, 1), randn(5, T, 21, 4).transpose(0, 1)
    check(step, rand(21, 4), randn(5, 21, 4), xs, reverse=True)
    assert any(is_batch_first for _, _, is_batch_first in arguments)


SAMPLERS = {
    "multinomial": lambda z: torch.multinomial(z.softmax(-1), 1) * z.tanh(),
    "bernoulli": lambda z: torch.bernoulli(z.sigmoid()) + z.sigmoid() - z.sigmoid().detach(),
    "gumbel": lambda z: F.gumbel_softmax(z, 0.7, hard=True),
    "normal": lambda z: Normal(z, z.exp()).rsample().tanh() + Normal(z, z.exp()).sample().tanh(),
    "categorical": lambda z: (
        F.one_hot(Categorical(logits=z.view(-1, 2, 3)).sample(), 3).flatten(1) * z
    ),
}


@pytest.mark.parametrize("name", SAMPLERS)
def test_a_seed_gives_the_loops_samples(name):
    def step(h, x):
        h = SAMPLERS[name](linear(h) + x)
        return h, h

    def sampled(run):
        return run(step, h, xs), torch.rand(3)

    linear, h, xs = nn.Linear(6, 6), randn(B, 6), randn(40, B, 6)
    ours, theirs = (
        outcomes(lambda run=run: sampled(run), list(linear.parameters()))
        for run in (rnnfuse.scan, loop)
    )
    assert_close(ours, theirs, atol=1e-3, rtol=1e-3)


def counted(h, x):
    return (h + x)[:, :1].long()


@pytest.mark.parametrize(
    ("update", "bad", "error"),
    [
        (lambda h, x: F.embedding(counted(h, x), torch.eye(4))[:, 0], 1e6, IndexError),
        (lambda h, x: h.gather(1, counted(h, x)).expand_as(h), -5, RuntimeError),
        (lambda h, x: F.one_hot(counted(h, x)[:, 0], 4).float(), 4, RuntimeError),
        (lambda h, x: h * (7 // (counted(h, x) + 1) > 0), -1.5, RuntimeError),
        (lambda h, x: h * 0 + torch.multinomial(h + x + 1, 1) / 9, -9, RuntimeError),
        (lambda h, x: Normal(h, h + x + 1, True).log_prob(h).sigmoid(), -9, ValueError),
        (lambda h, x: torch.linalg.inv((h * 0 + x + 1)[:, :1, None])[:, 0] * h, -1, RuntimeError),
    ],
)
def test_a_bad_value_raises_the_loops_error(update, bad, error):
    def step(h, x):
        return update(h, x), h

    h, xs = torch.zeros(B, 4), torch.zeros(T, B, 4)
    rnnfuse.scan(step, h, xs)
    xs[4, 1] = bad
    with pytest.raises(error) as expected:
        loop(step, h, xs)
    with pytest.raises(error, match=re.escape(str(expected.value)[:20])):
        rnnfuse.scan(step, h, xs)


def test_a_matrix_state_is_not_kept_for_every_step():
    step, decay, h, xs = selective_scan(batch=2, steps=256, channels=32)
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        rnnfuse.scan(lambda *a: step(decay, *a), h.requires_grad_(), xs)
    assert max(tensor.nbytes for tensor in saved) <= 256 * h.nbytes / 4


def test_a_wide_and_cheap_step_is_recomputed(nests):
    step, weights, level, _ = reservoirs(5000)
    check(step, weights, level, rand(37, 5000))
    assert nests[-1]._interval == 16


def test_lengths_with_a_counter_for_each_sequence():
    def step(_, state, x):
        return (state[0] / 2 + x, state[1] + 1), state[0]

    init = randn(B, 5), torch.zeros(B, dtype=torch.int64)
    check(step, (), init, randn(T, B, 5), reference=by_lengths, lengths=[T, 0, 4])


@pytest.mark.parametrize("scale", [1e24, 1e-21])
def test_the_gradient_of_an_inverse_at_an_extreme_scale(scale):
    def step(_, h, x):
        return torch.linalg.inv((h.tanh() / 3 + torch.eye(2, dtype=h.dtype)) * scale) * scale, h

    check(step, (), randn(B, 2, 2), randn(T, B))


def test_an_input_of_one_number_for_all_sequences():
    def step(scale, h, x):
        h = torch.tanh(scale * h * x)
        return h, h

    check(step, rand(5), randn(B, 5), randn(T))


def test_an_operand_that_only_backward_reads():
    def step(_, h, inputs):
        x, mask = inputs
        return h / 2 + (x * mask).min(-1).values.tanh(), h

    xs = randn(T, B, 4, 4), torch.randint(1, 4, (T, B, 4, 4)).float() > 1
    check(step, (), randn(B, 4), xs)


def test_a_straight_through_input_cancels_exactly():
    def step(h, x):
        soft = x.sigmoid()
        return h + (soft - soft.detach()), h

    final, _ = rnnfuse.scan(step, torch.zeros(B, 50), randn(T, B, 50, requires_grad=True))
    assert not final.any()

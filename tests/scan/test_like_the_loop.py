"""Steps on which a compiler easily differs from the plain loop, each for a whole class of fault."""

import itertools
import warnings

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributions import Categorical, Distribution
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.checkpoint import checkpoint

import rnnfuse

as_loop = pytest.mark.filterwarnings("ignore::rnnfuse.EagerLoopWarning")

WEIGHT = torch.eye(3, requires_grad=True)


def loop(step, state, xs, lengths=None):
    ys = []
    for t in range(len(tree_leaves(xs)[0])):
        new, y = step(state, tree_map(lambda x, t=t: x[t], xs))
        if lengths is not None:
            live = t < torch.tensor(lengths)
            new = torch.where(live.view(-1, *[1] * (new.dim() - 1)), new, state)
            y = y * live.view(-1, *[1] * (y.dim() - 1))
        state = new
        ys.append(y)
    return state, tree_map(lambda *parts: torch.stack(parts), *ys)


def same(program):
    """`program(scan)` returns tensors, which must be those that it returns for the plain loop."""
    results = []
    for run in (rnnfuse.scan, loop):
        torch.manual_seed(0)
        results.append(program(run))
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-5, equal_nan=True)


def leaf(*shape):
    return (torch.randn(shape) / 2).requires_grad_()


def grads(result, *wrt):
    return torch.autograd.grad((result * torch.randn(result.shape)).sum(), wrt, allow_unused=True)


def test_slice_write_into_a_new_tensor_keeps_its_gradient():
    def step(h, x):
        shifted = torch.zeros_like(h)
        shifted[:, 1:] = h[:, :-1]
        return shifted + x, shifted

    h, xs = leaf(2, 8), leaf(6, 2, 8)
    same(lambda scan: grads(scan(step, h, xs)[0], h, xs))


@as_loop
def test_python_state_that_starts_to_change_at_a_later_call():
    class Countdown(nn.Module):
        left = 0

        def forward(self, h, x):
            self.left = max(self.left - 1, 0)
            if self.left == 1:
                h = h * 0
            return h + x, h

    def program(scan):
        step, h, xs = Countdown(), torch.zeros(2, 8), torch.ones(12, 2, 8)
        step.left = 0
        scan(step, h, xs)
        step.left = 6
        return scan(step, h, xs), step.left

    same(program)


@as_loop
def test_branch_on_an_iterator():
    def program(scan):
        beats = itertools.cycle([True, True, False])
        list(itertools.islice(beats, 6))
        return scan(
            lambda h, x: (h + x if next(beats) else h, x), torch.zeros(2, 8), torch.ones(12, 2, 8)
        )

    same(program)


def test_lengths_when_the_batch_equals_the_number_of_heads():
    weight, h, xs = torch.randn(4, 3, 2), torch.zeros(4, 4, 3), torch.randn(6, 4, 4, 3)

    def step(h, x):
        h = torch.tanh(h + x)
        return h, torch.einsum("bhi,hij->bhj", h, weight)

    same(lambda scan: scan(step, h, xs, lengths=[6, 2, 3, 1]))


@as_loop
def test_integers_do_not_pass_through_float32():
    def step(h, x):
        return 0.9 * h + x[0], torch.where(h > 0, x[1], -1)

    xs = torch.ones(6, 1, 1), 1_700_000_001 + torch.arange(6).view(6, 1, 1)
    assert torch.equal(*(scan(step, torch.ones(1, 1), xs)[1] for scan in (rnnfuse.scan, loop)))


def test_a_constant_that_depends_on_the_dtype():
    xs = torch.tensor([1.0, 1, 0, 1, 1, 1]).view(6, 1, 1)
    same(lambda scan: scan(lambda h, x: (torch.nan_to_num(h / x) * 0 + 1, h), torch.ones(1, 1), xs))


@as_loop
def test_a_backward_that_is_linear_only_for_some_weights():
    class LowerBound(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x.clamp(min=0.1)

        @staticmethod
        def backward(ctx, grad):
            return grad * ((ctx.saved_tensors[0] >= 0.1) | (grad < 0))

    def program(scan):
        gain, h, xs = torch.ones(2, requires_grad=True), torch.ones(1, 2), torch.randn(7, 1, 2)

        def step(h, x):
            return torch.tanh(h * LowerBound.apply(gain) + x), h

        scan(step, h, xs)
        gain.data.fill_(0.05)
        return grads(scan(step, h, xs)[1], gain)

    same(program)


@pytest.mark.parametrize(
    ("mix", "bad"),
    [
        (lambda v: v.cumsum(-1), -torch.inf),
        (
            lambda v: torch.einsum("bhi,hij->bhj", v.view(1, 2, 2), torch.ones(2, 2, 2)).flatten(1),
            torch.nan,
        ),
    ],
)
@as_loop
def test_a_value_that_is_not_finite_reaches_only_what_it_feeds(mix, bad):
    xs = torch.ones(6, 1, 4)
    xs[3, 0, 3] = bad
    same(lambda scan: scan(lambda h, x: (torch.tanh(mix(h + x)), h), torch.zeros(1, 4), xs))


def test_a_difference_that_cancels_exactly():
    h = torch.rand(1, 64) + 1
    same(
        lambda scan: scan(
            lambda h, x: (x, (h * h + x * x - 2 * h * x).sqrt()), h, h.expand(6, 1, 64)
        )
    )


def test_a_transposed_input_after_a_contiguous_one():
    def step(h, x):
        return h + F.dropout(x, 0.5), h

    for xs in (torch.ones(6, 3, 4), torch.ones(6, 4, 3).mT):
        same(lambda scan, xs=xs: scan(step, torch.zeros(3, 4), xs))


def test_a_weight_that_no_loss_reaches_has_no_gradient():
    used, unused, zero, xs = leaf(4, 4), leaf(4, 4), torch.zeros(2, 4), torch.randn(6, 2, 4)

    def step(state, x):
        return (torch.tanh(state[0] @ used + x), torch.tanh(state[1] @ unused + x)), state[0]

    assert grads(rnnfuse.scan(step, (zero, zero), xs)[1], used, unused)[1] is None


def test_a_float64_scalar_does_not_widen_the_result():
    xs = torch.randn(6, 2, 4), torch.rand(6).double()
    same(
        lambda scan: scan(
            lambda h, x: (h + x[0], torch.where(x[0] > 0, x[0], x[1])), torch.zeros(2, 4), xs
        )
    )


@pytest.mark.parametrize(
    "body",
    [
        lambda h, x: torch.cond(
            h.sum() > 0, lambda h, x: h.sin() + x, lambda h, x: h.cos() + x, (h, x)
        ),
        lambda h, x: torch.func.jvp(lambda v: torch.tanh(v @ WEIGHT), (h,), (x,))[1],
    ],
)
@as_loop
def test_another_transform_inside_the_step(body):
    h, xs = leaf(2, 3), leaf(7, 2, 3)
    same(lambda scan: scan(lambda h, x: (body(h, x), h), h, xs))


def test_each_step_that_runs_as_the_loop_is_warned_of():
    def in_python(h, x):
        return h + x * float(h.sum() > 0), h

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for step in (lambda h, x: in_python(h, x), lambda h, x: in_python(h, 2 * x)):
            rnnfuse.scan(step, torch.ones(2, 4), torch.ones(9, 2, 4))
    assert sum(w.category is rnnfuse.EagerLoopWarning for w in caught) == 2


@pytest.mark.parametrize(
    ("step", "state", "shape"),
    [
        (lambda h, x: (h + x, h), torch.zeros(()), (7,)),
        (
            lambda h, x: (torch.tanh(torch.ones(2, 5) @ torch.cat([h, x])), h),
            torch.zeros(2),
            (7, 3),
        ),
        (
            lambda s, x: ((s[0] + 1, s[1] + x), s[1]),
            (torch.tensor(0), torch.zeros(3, 4)),
            (7, 3, 4),
        ),
        (lambda h, x: (h + x, h), torch.zeros(2, 3, 4), (7, 3, 4)),
        (lambda h, weight: (h @ weight, h), torch.ones(3, 4), (7, 4, 4)),
    ],
    ids=["scalar", "no batch", "counter", "layers first", "stacked weights"],
)
def test_any_layout_that_the_loop_takes(step, state, shape):
    same(lambda scan: scan(step, state, torch.randn(shape)))


def test_no_inputs_and_no_steps():
    final, ys = rnnfuse.scan(lambda h, _: (h + 1, h), torch.zeros(3, 1), None, length=7)
    assert final.tolist() == [[7.0]] * 3
    assert ys.shape == (7, 3, 1)
    final, ys = rnnfuse.scan(lambda h, x: (h + x, h), torch.ones(3, 4), torch.ones(0, 3, 4))
    assert final.eq(1).all()
    assert ys.shape == (0, 3, 4)


@pytest.mark.parametrize(
    ("function", "points"),
    [
        (torch.sinh, [-89.3, -20.1, 0, 19.9, 89.3, 90]),
        (torch.cosh, [-89.3, 0, 89.3, 90]),
        (torch.exp2, [-200, -125.5, 0.3, 127.9, 129]),
        (torch.exp, [-torch.inf, -200, -87, 88.7]),
        (torch.sinc, [0, 1e-30, 1e-20, 1e-4, 0.07, 0.09, 3.3]),
        (torch.reciprocal, [0, 1e-18, 8e37, torch.inf]),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_functions_near_their_limits(function, points, passes):
    def outcome(h, scan):
        final = scan(lambda h, x: (function(h), None), h.requires_grad_(), torch.ones(1))[0]
        return final.float(), torch.autograd.grad(final.sum(), h)[0].float()

    h = torch.tensor([points] * 2)
    with rnnfuse.backend("cpu"):
        outcome(torch.ones_like(h), rnnfuse.scan)  # PyTorch's own slope may fail the first check
        value, slope = outcome(h.clone(), rnnfuse.scan)
    exact = outcome(h.double(), lambda step, h, _: step(h, None))
    torch.testing.assert_close(value, exact[0], rtol=1e-5, atol=0)
    torch.testing.assert_close(slope, exact[1], rtol=1e-4, atol=1e-12)
    assert ("cpu", "backward") in passes


def test_padding_of_a_narrow_operand_makes_no_nan():
    down, up = torch.rand(20, 3) + 1, torch.rand(3, 20) + 1
    xs = torch.ones(6, 2, 20)
    xs[2, 0, 0] = torch.inf
    same(lambda scan: scan(lambda h, x: ((((h + x) @ down).abs() @ up).tanh(), h), xs[0], xs))
    same(lambda scan: scan(lambda h, x: ((((h + x) @ down).exp() @ up).tanh(), h), xs[0], xs))


@pytest.mark.parametrize("learning", ["init", "xs", "weight"])
@pytest.mark.parametrize("steps", [5, 6])
def test_which_results_require_a_gradient(learning, steps):
    shapes = {"init": (2, 4), "xs": (steps, 2, 4), "weight": (4,)}
    t = {name: torch.randn(shape, requires_grad=name == learning) for name, shape in shapes.items()}

    def step(state, x):
        a, b, c = state
        return (b, a, c * t["weight"]), (a + x, c, 2 * x)

    def flags(scan):
        init = t["init"], torch.zeros(2, 4), torch.ones(2, 4)
        return [y.requires_grad for y in tree_leaves(scan(step, init, t["xs"]))]

    assert flags(rnnfuse.scan) == flags(loop)


def test_an_infinite_slope_in_the_last_step_alone():
    xs = torch.ones(6, 2, 4)
    xs[-1] = 0
    xs.requires_grad_()
    same(lambda scan: grads(scan(lambda h, x: (h + x.sqrt(), h), torch.ones(2, 4), xs)[1], xs))


def test_an_output_may_be_changed_in_place():
    def program(scan):
        ys = scan(lambda h, x: (h + x, (h @ WEIGHT).softmax(1)), torch.ones(2, 3), xs)[1]
        return grads(ys.mul_(2), xs)

    xs = leaf(6, 2, 3)
    same(program)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_dtypes_under_autocast(dtype):
    def step(h, x):
        product = h @ WEIGHT
        return product.tanh(), (product, product + x, h.sum(1), x @ WEIGHT)

    with torch.autocast("cpu", torch.bfloat16):
        ours, theirs = (
            tree_leaves(run(step, torch.ones(2, 3, dtype=dtype), torch.ones(7, 2, 3)))
            for run in (rnnfuse.scan, loop)
        )
    torch.testing.assert_close(ours, theirs, rtol=0.02, atol=0.02)


WINDOW = 0.5


class Windowed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.sign()

    @staticmethod
    def backward(ctx, grad):
        return grad * (ctx.saved_tensors[0].abs() < WINDOW)


def test_a_setting_of_backward_that_changes_after_forward(monkeypatch):
    final, _ = rnnfuse.scan(lambda h, x: (Windowed.apply(h) + x, h), leaf(2, 4), leaf(6, 2, 4))
    monkeypatch.setitem(globals(), "WINDOW", 0.1)
    with pytest.raises(RuntimeError, match=r"`WINDOW`.* has changed since the forward pass"):
        final.sum().backward()


@as_loop
def test_a_backward_that_makes_something_of_zero():
    class Drifting(Windowed):
        @staticmethod
        def backward(ctx, grad):
            return grad + 0.1

    h, xs = leaf(2, 4), leaf(6, 2, 4)
    same(lambda scan: grads(scan(lambda h, x: (Drifting.apply(h + x), h), h, xs)[1], h, xs))


@as_loop
@pytest.mark.parametrize(
    "update",
    [
        lambda h, x: F.gumbel_softmax(h + x, hard=True),
        lambda h, x: h * torch.tensor([h[0, 0]]) + x,
        lambda h, x: h.new_tensor([1.0, 2, 3, 4]) * h + x,
        lambda h, x: (h + x) / h.shape[0],
        lambda h, x: h * 0.5 + x[-1],
    ],
)
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_what_composite_functions_hide(update):
    for batch in (2, 5):
        h, xs = leaf(batch, 4), leaf(6, batch, 4)
        same(lambda scan, h=h, xs=xs: grads(scan(lambda h, x: (update(h, x), h), h, xs)[1], h, xs))


def test_writes_to_a_value_that_is_computed_for_all_steps_at_once():
    def step(h, x):
        x = x.clone()
        x[:, -1] += 1
        x[:, ::2] = h[:, ::2]
        return h.sin(), x

    h, xs = leaf(2, 4), leaf(6, 2, 4)
    same(lambda scan: grads(scan(step, h, xs)[1], h, xs))


def test_a_place_counted_from_the_end_of_the_batch():
    for batch in (37, 5):
        h, xs = leaf(batch, 4), leaf(6, batch, 4)
        same(lambda scan, h=h, xs=xs: scan(lambda h, x: (h + x, h.narrow(0, -1, 1)), h, xs))


def test_an_infinite_slope_in_a_state_that_the_next_step_ignores():
    xs = torch.ones(6, 2, 4)
    xs[2] = 0
    h, xs = leaf(2, 4), xs.requires_grad_()
    same(lambda scan: grads(scan(lambda h, x: (x.sqrt(), x), h, xs)[0], xs))


def test_nan_in_one_sequence_stays_out_of_the_padding_of_others():
    def step(h, x):
        return h + (gains * x).tanh().sum(1, keepdim=True), h

    gains, xs = leaf(2, 4), torch.ones(6, 2, 4)
    xs[0, 0] = torch.nan
    same(lambda scan: grads(scan(step, torch.ones(2, 1), xs, lengths=[6, 2])[0], gains))


def test_a_checkpoint_inside_the_step():
    def inner(h, x):
        return F.dropout(Windowed.apply(h) + x, 0.5) * h.detach(), h

    def step(h, x):
        return checkpoint(inner, h, x, use_reentrant=False)

    h, xs = leaf(2, 4), leaf(6, 2, 4)
    same(lambda scan: grads(scan(step, h, xs)[1], h, xs))


def test_a_method_that_is_replaced_between_calls():
    def program(scan):
        class Base(nn.Module):
            def forward(self, h, x):
                return self.activation(h + x), h

            def activation(self, h):
                return h.tanh()

        class Cell(Base):
            pass

        cell, h, xs = Cell(), leaf(2, 4), leaf(6, 2, 4)
        results = [scan(cell, h, xs)]
        Base.activation.__code__ = (lambda self, h: h.sin()).__code__  # as a notebook reloads it
        results.append(scan(cell, h, xs))
        Cell.activation = lambda self, h: h.cos()
        return results, scan(cell, h, xs)

    same(program)


def test_a_numpy_array_that_changes_between_calls():
    def program(scan):
        def step(h, x):
            return h * torch.from_numpy(gains) + x, h

        gains, h, xs = np.ones(4, np.float32), leaf(2, 4), leaf(6, 2, 4)
        first = scan(step, h, xs)
        gains[1] = 0.5
        return first, scan(step, h, xs)

    same(program)


def test_a_sparse_gradient():
    table, tokens = nn.Embedding(5, 4, sparse=True), torch.randint(5, (6, 2))
    with pytest.warns(rnnfuse.EagerLoopWarning, match="has a sparse gradient"):
        final, _ = rnnfuse.scan(lambda h, x: (h + table(x), h), leaf(2, 4), tokens)
    assert grads(final, table.weight)[0].is_sparse


def test_a_first_call_whose_batch_equals_its_width():
    def step(h, x):
        return h + x, h[..., None].expand(*h.shape, 2)

    for batch in (4, 3):
        h, xs = leaf(batch, 4), leaf(6, batch, 4)
        same(lambda scan, h=h, xs=xs: scan(step, h, xs))


def test_an_infinite_slope_on_the_way_to_a_comparison():
    def step(h, x):
        h = torch.where(x.sqrt() @ WEIGHT > h, h, x)
        return h, h

    h, xs = leaf(2, 3), torch.zeros(6, 2, 3, requires_grad=True)
    same(lambda scan: grads(scan(step, h, xs)[1], xs))


def test_a_weight_for_which_a_backward_returns_none():
    class Shifted(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, shift):
            return x + shift

        @staticmethod
        def backward(ctx, grad):
            return grad, None

    shift = leaf(4)
    final, _ = rnnfuse.scan(
        lambda h, x: (Shifted.apply(h, shift) + x, h), torch.ones(2, 4), torch.ones(6, 2, 4)
    )
    assert grads(final, shift) == (None,)


@pytest.mark.parametrize("peak", [lambda h: h.amax(1, True), lambda h: h.min(1, True).values])
def test_the_gradient_of_an_infinite_maximum(peak):
    h, xs = torch.tensor([[1, torch.inf], [-torch.inf, 2]], requires_grad=True), leaf(6, 2, 2)
    same(lambda scan: grads(scan(lambda h, x: (peak(h) + x, h), h, xs)[0], h, xs))


@as_loop
@pytest.mark.parametrize(
    ("step", "state"),
    [
        (lambda h, x: (h + x + h[:, :0].sum(1, keepdim=True), h), torch.ones(2, 4)),
        (lambda h, x: (h + x, h[:, :0]), torch.ones(2, 4)),
        (lambda h, x: (h + (h == 300), h), torch.full((2, 4), 44, dtype=torch.uint8)),
        (lambda h, x: (x, ()), torch.ones(2, 4)),
    ],
    ids=["an empty sum", "an empty output", "a number that wraps", "no work"],
)
def test_degenerate_steps(step, state):
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*fault in rnnfuse")
        same(lambda scan: scan(step, state, torch.randn(6, 2, 4)))


def test_lengths_at_a_batch_of_one_with_heads():
    h, xs = leaf(1, 3, 4), leaf(6, 1, 3, 4)
    same(lambda scan: scan(lambda h, x: ((h + x).tanh(), h), h, xs, lengths=[4]))


@pytest.mark.parametrize("validates", [True, False])
@pytest.mark.parametrize("training", [True, False])
def test_a_distribution_whose_probabilities_are_lazy(validates, training, monkeypatch):
    def step(h, x):
        return h + x * Categorical(logits=h @ WEIGHT).sample()[:, None], h

    monkeypatch.setattr(Distribution, "_validate_args", validates)
    with torch.set_grad_enabled(training):
        same(lambda scan: scan(step, torch.ones(2, 3), torch.randn(6, 2, 3)))


def test_cosine_similarity_below_its_eps():
    def step(h, x):
        h = h * F.cosine_similarity(h, x, eps=0.5)[:, None] + x
        return h, F.cosine_similarity(x, WEIGHT[0], -1, 0.5)

    h, xs = leaf(2, 3), leaf(6, 2, 3)
    same(lambda scan: grads(torch.cat([y.flatten() for y in scan(step, h, xs)]), h, xs))


def test_a_gradient_that_is_always_zero():
    def step(h, x):
        return h + (h * gain).sign() + x, h

    gain, h, xs = leaf(1), leaf(2, 1), leaf(6, 2, 1)
    same(lambda scan: grads(scan(step, h, xs)[0], gain, xs))


def test_softshrink_stops_an_infinite_gradient():
    def program(scan):
        final, _ = scan(lambda h, x: (F.softshrink(h) + x, h), h, torch.zeros(6, 2, 2))
        return torch.autograd.grad(final, h, torch.full((2, 2), torch.inf))[0].isfinite()

    h = torch.tensor([[0.1, 9], [-9, -0.2]], requires_grad=True)
    same(program)


def test_a_solve_under_autocast():
    def step(h, x):
        return h + x, torch.linalg.solve(h[..., None] * h[:, None] + WEIGHT, x @ WEIGHT)

    with torch.autocast("cpu", torch.bfloat16):
        same(lambda scan: scan(step, torch.zeros(2, 3), torch.ones(6, 2, 3) / 4))


@pytest.mark.filterwarnings("ignore:.*a hook is registered on all modules")
def test_a_hook_on_all_modules_that_comes_and_goes():
    def program(scan):
        def step(h, x):
            return layer(h) + x, h

        layer, h, xs = nn.Linear(4, 4), leaf(2, 4), leaf(6, 2, 4)
        before = scan(step, h, xs)
        with nn.modules.module.register_module_forward_hook(lambda module, given, y: y / 2):
            during = scan(step, h, xs)
        return before, during, scan(step, h, xs)

    same(program)


@pytest.mark.parametrize(
    "asks",
    [
        lambda h, first: h is first,
        lambda h, first: h.requires_grad,
        lambda h, first: getattr(h, "is_first", False),
        lambda h, first: hasattr(h, "is_first"),
        lambda h, first: h.stride(0) == 8,
        lambda h, first: h.is_contiguous(),
    ],
)
def test_a_step_that_asks_about_a_tensor_as_an_object(asks):
    def program(scan):
        first, xs = torch.randn(2, 8)[:, :4], leaf(6, 2, 4)
        first.is_first = True
        return scan(lambda h, x: (h + x if asks(h, first) else h * x, h), first, xs)

    with pytest.warns(rnnfuse.EagerLoopWarning, match="test_like_the_loop.*the step asks for"):
        same(program)


def test_attention_with_a_row_that_is_masked_whole():
    def step(h, x):
        h = F.scaled_dot_product_attention(h, keys, values, mask).tanh() + x
        return h, h

    mask = torch.tensor([[False, False], [True, False], [True, True]]).view(3, 1, 1, 2)
    keys, values, h, xs = leaf(3, 2, 2, 4), leaf(3, 2, 2, 4), leaf(3, 2, 1, 4), leaf(6, 3, 2, 1, 4)
    same(lambda scan: grads(scan(step, h, xs)[1], keys, values, h))


def test_a_scalar_byte_divided_by_a_larger_number():
    h, xs = leaf(3), leaf(6, 3)
    same(lambda scan: scan(lambda h, x: (h + x, x.argmax().byte() / 256), h, xs))


def test_a_state_that_cancels_to_nothing_passes_its_check():
    h = torch.full((2, 2), 0.1)
    same(lambda scan: scan(lambda h, x: (h - h.expm1(), h), h, torch.zeros(6, 2)))


@as_loop
def test_an_infinite_state_in_a_low_rank_product():
    def step(h, x):
        return torch.tanh(h @ down @ up + x), h

    down, up, h, xs = leaf(16, 4), leaf(4, 16), torch.zeros(2, 16), leaf(6, 2, 16)
    h[0, 0] = torch.inf
    same(lambda scan: scan(step, h, xs))


@pytest.mark.parametrize(
    ("unread", "error"),
    [
        (lambda index, h: F.embedding(index, WEIGHT), IndexError),
        (lambda index, h: h.gather(1, index[:, None]), RuntimeError),
        (lambda index, h: WEIGHT[index + (h.sum(1) > 1e9)], IndexError),
        (lambda index, h: 7 // (index - 3), RuntimeError),
        # The loop meets the distribution's own check before the lookup.
        (lambda index, h: Categorical(logits=h, validate_args=True).log_prob(index), ValueError),
    ],
)
def test_an_error_in_a_line_that_nothing_reads(unread, error, passes):
    def step(h, inputs):
        x, index = inputs
        unread(index, h)
        return torch.tanh(h + x), h

    h, xs = leaf(2, 3), (leaf(6, 2, 3), torch.zeros(6, 2, dtype=torch.int64))
    same(lambda scan: scan(step, h, xs))
    assert passes
    xs[1][4, 1] = 3
    with pytest.raises(error):
        rnnfuse.scan(step, h, xs)


@as_loop
@pytest.mark.parametrize("scores_of", [torch.tanh, lambda h: h * 2, lambda h: (h + 1).view(2, 3)])
@pytest.mark.parametrize("is_read_first", [False, True])
def test_a_mask_that_autograd_does_not_see(scores_of, is_read_first):
    def step(h, x):
        scores = scores_of(h)
        earlier = scores.sin() if is_read_first else x
        scores.data.masked_fill_(x > 0, -0.5)
        return scores * earlier, h

    h, xs = leaf(2, 3), leaf(6, 2, 3)
    same(lambda scan: grads(scan(step, h, xs)[0], h))


def test_a_threshold_that_only_16_bit_rounding_reaches():
    h, xs = torch.ones(2, 4).bfloat16(), torch.full((6, 2, 4), 4).bfloat16()
    with pytest.warns(rnnfuse.EagerLoopWarning, match="does not round as the step does"):
        same(lambda scan: scan(lambda h, x: ((x + h).tanh(), (x + h).tanh().floor()), h, xs))


def test_a_write_of_an_empty_slice_requires_a_gradient():
    def step(h, x):
        shifted = torch.zeros_like(x)
        shifted[:, 1:] = x[:, :-1]
        return h + shifted, h

    xs = leaf(6, 2, 1)
    same(lambda scan: grads(scan(step, torch.zeros(2, 1), xs)[0], xs))


def test_an_infinite_slope_on_the_way_to_a_check_of_values():
    def step(h, x):
        torch.linalg.inv((h * h).tanh()[..., None] * torch.ones(2) + 5 * torch.eye(2))
        return h / 2 + x, h

    h, xs = torch.tensor([[1, torch.inf], [1, 1]], requires_grad=True), leaf(6, 2, 2)
    same(lambda scan: grads(scan(step, h, xs)[0], h, xs))


@pytest.mark.parametrize("create_graph", [False, True])
def test_lengths_beside_shared_noise_as_wide_as_the_batch(create_graph):
    def program(scan):
        final, ys = scan(lambda h, x: (h + x * torch.randn(4), h), h, xs, lengths=[6, 0, 1, 3])
        return ys, torch.autograd.grad(final.square().sum(), xs, create_graph=create_graph)

    h, xs = leaf(4, 4), leaf(6, 4, 4)
    same(program)


def test_sinc_stops_a_gradient_of_nan_at_zero():
    def program(scan):
        final, _ = scan(lambda h, x: (h.sinc() * x, h), h, torch.ones(6, 2, 2))
        return torch.autograd.grad(final, h, torch.full((2, 2), torch.nan))

    h = torch.tensor([[0, 0.1], [2, 0]], requires_grad=True)
    same(program)


@as_loop
def test_a_solve_with_an_infinite_right_side():
    def step(h, x):
        return torch.linalg.solve(h[..., None] * h[:, None] + 5 * torch.eye(4), x).tanh(), h

    h, xs = leaf(2, 4), torch.randn(6, 2, 4)
    xs[3, 1, 2] = torch.inf
    same(lambda scan: scan(step, h, xs))


@torch.no_grad()
def test_a_window_of_time_that_is_all_padding(monkeypatch):
    def step(h, index):
        return torch.tanh(h + F.embedding(index, WEIGHT[:1]) @ WEIGHT), h

    monkeypatch.setattr("rnnfuse.backends.windows.inference_steps", lambda *_: 4)
    h, xs = leaf(2, 3), torch.zeros(9, 2, dtype=torch.int64)
    same(lambda scan: scan(step, h, xs, lengths=[3, 1]))

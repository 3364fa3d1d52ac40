import pytest
import torch
from torch import func, nn
from torch.autograd import forward_ad
from torch.nn.utils.rnn import pack_padded_sequence
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import rnnfuse
from tests.drop_in.pairs import (
    DEVICE,
    FUSED,
    HIDDEN,
    WIDTH,
    assert_same_outcome,
    every_kind,
    floats,
    fused_kernels,
    loss_of,
    model_pair,
    outcome,
    pair,
    randn,
    random_state,
)


@pytest.fixture(autouse=True)
def _stock_without_cudnn():
    """cuDNN refuses most of what is asked here, and PyTorch's own loop does not."""
    with torch.backends.cudnn.flags(enabled=False):
        yield


@every_kind
def test_gradients_in_eval_mode(kind):
    stock, fused = pair(kind, num_layers=2, dropout=0.5)
    assert_same_outcome(stock.eval(), fused.eval(), randn(6, 3, WIDTH))


def penalty_gradients(module, x, state, of_parameters=False, lengths=None):
    x, inputs = x.clone().requires_grad_(), [part.requires_grad_() for part in floats(state)]
    parameters = [p for _, p in sorted(module.named_parameters())]
    given = x if lengths is None else pack_padded_sequence(x, lengths, enforce_sorted=False)
    loss = loss_of(module(given, state))
    first = torch.autograd.grad(
        loss, parameters + inputs if of_parameters else x, create_graph=True
    )
    penalty = sum((grad.norm() - 1) ** 2 for grad in first)
    return torch.autograd.grad(loss + penalty, [x, *inputs, *parameters])


@every_kind
@pytest.mark.parametrize("of_parameters", [False, True])
@pytest.mark.parametrize("lengths", [None, [2, 5, 4]])
def test_gradient_penalty(kind, of_parameters, lengths):
    stock, fused = pair(kind, num_layers=2, bidirectional=True)
    call = randn(5, 3, WIDTH), random_state(kind, 3, 1 if kind == "lswm" else 4), of_parameters
    with fused_kernels():
        actual = penalty_gradients(fused, *call, lengths)
    assert_close(actual, penalty_gradients(stock, *call, lengths))


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("lstm", {"bias": False, "batch_first": True}),
        ("lstm", {"layer_norm": True, "proj_size": 3}),
        ("lstm", {"recurrent_dropout": 0.3}),
        ("gru", {"reset_after": False}),
        ("gru", {"recompute": True, "bias": False}),
        ("lswm", {"recurrent_dropout": 0.3}),
    ],
)
@pytest.mark.parametrize("with_resets", [False, True])
def test_second_order_with_options(kind, options, with_resets):
    layer = FUSED[kind](WIDTH, HIDDEN, bidirectional=True, **options).to(DEVICE).double()
    x, resets = randn(4, 4, WIDTH), randn(4, 4) > 0.5 if with_resets else None
    call = {"lengths": [4, 0, 2, 3], "resets": resets, "return_states": True}
    layer.register_forward_pre_hook(lambda _, args, kwargs: (args, call), with_kwargs=True)

    def run():
        torch.manual_seed(1)
        return penalty_gradients(layer, x, None, of_parameters=True)

    with rnnfuse.backend("reference"):
        expected = run()
    with fused_kernels():
        assert_close(run(), expected)


@every_kind
def test_third_order(kind):
    def third(module, x):
        value = loss_of(module(x))
        for _ in range(3):
            (grad,) = torch.autograd.grad(value, x, create_graph=True)
            value = grad.square().sum()
        return grad

    stock, fused = pair(kind)
    x = randn(3, 2, WIDTH).requires_grad_()
    assert_close(third(fused, x), third(stock, x))


@every_kind
def test_per_sample_gradients(kind):
    stock, fused = model_pair(kind)
    samples = randn(4, 6, 1, WIDTH)

    def loss(parameters, x):
        return loss_of(func.functional_call(fused, parameters, (x,)))

    with fused_kernels():
        actual = func.vmap(func.grad(loss), (None, 0))(dict(fused.named_parameters()), samples)
    for k, x in enumerate(samples):
        stock.zero_grad()
        loss_of(stock(x)).backward()
        expected = {name: p.grad for name, p in stock.named_parameters()}
        assert_close({name: grads[k] for name, grads in actual.items()}, expected)


@every_kind
def test_stacked_weights(kind):
    stocks, members = zip(*(pair(kind) for _ in range(3)), strict=True)
    stacked, _ = func.stack_module_state(members)
    x = randn(6, 2, WIDTH)
    with fused_kernels():
        outputs = func.vmap(lambda p: func.functional_call(members[0], p, (x,))[0])(stacked)
    loss_of(outputs).backward()
    for k, stock in enumerate(stocks):
        expected = stock(x)[0]
        loss_of(expected).backward()
        assert_close(outputs[k], expected)
        assert_close(
            {name: p.grad[k] for name, p in stacked.items()},
            {name: p.grad for name, p in stock.named_parameters()},
        )


@every_kind
@pytest.mark.parametrize("training", [False, True])
def test_vmap_over_inputs_and_states(kind, training):
    stock, fused = pair(kind)
    x = randn(6, 4, 2, WIDTH)
    state = random_state(kind, 2)
    with torch.set_grad_enabled(training), fused_kernels():
        actual = func.vmap(lambda x: fused(x, state), 1)(x)
    for k in range(4):
        assert_close([part[k] for part in floats(actual)], floats(stock(x[:, k], state)))


@every_kind
def test_vmap_over_lengths(kind):
    _, fused = pair(kind)
    x, lengths = randn(6, 2, WIDTH), torch.tensor([[6, 1], [0, 3]], device=DEVICE)
    actual = func.vmap(lambda n: fused(x, lengths=n)[0])(lengths)
    assert_close(actual, torch.stack([fused(x, lengths=n)[0] for n in lengths]))


def test_per_sample_gradients_of_the_model():
    model = rnnfuse.LSWM(11, HIDDEN).to(DEVICE).double()
    tokens = torch.randint(11, (3, 1, 6), device=DEVICE)
    gradient = func.grad(lambda p, row: loss_of(func.functional_call(model, p, (row,))))
    actual = func.vmap(gradient, (None, 0))(dict(model.named_parameters()), tokens)
    loss_of(model(tokens[2])).backward()
    assert_close(
        {k: v[2] for k, v in actual.items()}, {k: p.grad for k, p in model.named_parameters()}
    )


@pytest.mark.parametrize("cell", [rnnfuse.LSTMCell, rnnfuse.GRUCell, rnnfuse.LSWMCell])
def test_vmap_of_a_cell(cell):
    cell, x = cell(WIDTH, HIDDEN).to(DEVICE).double(), randn(4, WIDTH)
    assert_close(func.vmap(cell)(x), cell(x))


@every_kind
def test_functional_call_leaves_the_module_as_it_was(kind):
    (stock, fused), (other, _) = pair(kind), pair(kind)
    x = randn(6, 2, WIDTH)
    assert_close(func.functional_call(fused, dict(other.named_parameters()), (x,)), other(x))
    assert_close(fused(x), stock(x))


def warns_of_forward_mode():
    """It does so once in a test."""
    return pytest.warns(rnnfuse.EagerLoopWarning, match="forward-mode")


@every_kind
def test_jacobians_and_hessians(kind):
    stock, fused = pair(kind)
    x, functional = randn(3, 1, WIDTH), torch.autograd.functional

    def output(x):
        return fused(x)[0]

    jacobian = functional.jacobian(lambda x: stock(x)[0], x)
    assert_close(functional.jacobian(output, x, vectorize=True), jacobian)
    assert_close(func.jacrev(output)(x), jacobian)
    with warns_of_forward_mode():
        assert_close(func.jacfwd(output)(x), jacobian)
    hessian = functional.hessian(lambda x: loss_of(stock(x)), x)
    assert_close(functional.hessian(lambda x: loss_of(fused(x)), x, vectorize=True), hessian)
    assert_close(func.hessian(lambda x: loss_of(fused(x)))(x), hessian)
    assert_close(func.jacrev(func.jacrev(lambda x: loss_of(fused(x))))(x), hessian)


@every_kind
def test_batched_gradients_can_be_differentiated(kind):
    def run(module):
        (rows,) = torch.autograd.grad(
            module(x)[0], x, upstream, is_grads_batched=True, create_graph=True
        )
        return rows, torch.autograd.grad(rows.square().sum(), x)

    stock, fused = pair(kind)
    x, upstream = randn(3, 2, WIDTH).requires_grad_(), randn(4, 3, 2, HIDDEN)
    assert_close(run(fused), run(stock))


@every_kind
def test_forward_mode(kind):
    stock, fused = pair(kind)
    x, tangent = randn(4, 2, WIDTH), randn(4, 2, WIDTH)
    _, expected = torch.autograd.functional.jvp(lambda x: stock(x)[0], x, tangent)
    with warns_of_forward_mode():
        assert_close(func.jvp(lambda x: fused(x)[0], (x,), (tangent,))[1], expected)
    with forward_ad.dual_level():
        output = fused(forward_ad.make_dual(x, tangent))[0]
        assert_close(forward_ad.unpack_dual(output).tangent, expected)


@every_kind
def test_forward_mode_twice(kind):
    stock, fused = pair(kind)
    x = randn(2, 1, WIDTH)
    expected = torch.autograd.functional.hessian(lambda x: loss_of(stock(x)), x)
    with warns_of_forward_mode():
        assert_close(func.jacfwd(func.jacfwd(lambda x: loss_of(fused(x))))(x), expected)


@every_kind
@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing(kind, reentrant):
    layer = FUSED[kind](WIDTH, HIDDEN, 2, dropout=0.3, recurrent_dropout=0.3).to(DEVICE).double()
    x = randn(6, 3, WIDTH).requires_grad_()

    def gradients(run):
        torch.manual_seed(1)
        layer.zero_grad()
        loss_of(run(lambda x: layer(x)[0], x)).backward()
        return [p.grad for p in layer.parameters()]

    expected = gradients(lambda function, x: function(x))
    assert_close(gradients(lambda *call: checkpoint(*call, use_reentrant=reentrant)), expected)


@every_kind
def test_the_output_can_be_changed_in_place(kind):
    stock, fused = pair(kind)
    fused.register_forward_hook(lambda _, args, result: nn.functional.relu_(result[0]))
    stock.register_forward_hook(lambda _, args, result: nn.functional.relu(result[0]))
    assert_same_outcome(stock, fused, randn(6, 3, WIDTH))


@every_kind
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast_with_a_float32_state(kind, dtype):
    stock, fused = pair(kind, torch.float32)
    x = randn(6, 3, WIDTH, dtype=torch.float32)
    state = torch.utils._pytree.tree_map(torch.Tensor.float, random_state(kind, 3))
    with torch.autocast(DEVICE, dtype), fused_kernels():
        results, gradients = outcome(fused, x, state)
    assert {part.dtype for part in results} == {dtype}
    assert {grad.dtype for grad in gradients} == {torch.float32}
    for actual, exact in zip(
        floats((results, gradients)), floats(outcome(stock, x, state)), strict=True
    ):
        assert (actual - exact).norm() < 4 * torch.finfo(dtype).eps * exact.norm()


@every_kind
def test_grad_scaler_skips_an_overflow_and_then_steps(kind):
    _, model = model_pair(kind, torch.float32)
    optimiser = torch.optim.SGD(model.rnn.parameters(), 0.1)
    scaler = torch.amp.GradScaler(DEVICE, init_scale=2.0**30, backoff_factor=2.0**-24)
    x, moved = randn(6, 3, WIDTH, dtype=torch.float32), []
    for _ in range(2):
        before = nn.utils.parameters_to_vector(model.rnn.parameters())
        optimiser.zero_grad()
        with torch.autocast(DEVICE, torch.float16), fused_kernels():
            loss = model(x).float().square().mean()
        scaler.scale(loss).backward()
        scaler.step(optimiser)
        scaler.update()
        moved.append(not before.equal(nn.utils.parameters_to_vector(model.rnn.parameters())))
    assert moved == [False, True]
    assert all(p.isfinite().all() for p in model.parameters())

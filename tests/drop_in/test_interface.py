from unittest import mock

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map

import rnnfuse
from tests.drop_in.pairs import (
    DEVICE,
    FUSED,
    HIDDEN,
    STATES,
    WIDTH,
    as_state,
    assert_same_outcome,
    every_kind,
    floats,
    fused_kernels,
    kernel_calls,
    loss_of,
    needs_gpu,
    outcome,
    pair,
    randn,
    random_state,
)

standard_kinds = pytest.mark.parametrize("kind", ["lstm", "gru"])


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("LSTM", {"num_layers": 2, "bidirectional": True, "proj_size": 3}),
        ("GRU", {"bias": False}),
        ("LSTMCell", {}),
        ("GRUCell", {"bias": False}),
    ],
)
def test_the_same_weights_for_a_seed_and_checkpoints_both_ways(name, options):
    def build(package):
        torch.manual_seed(3)
        kind = getattr(package, name)
        return kind(WIDTH, HIDDEN, **options, device=DEVICE, dtype=torch.float64), torch.rand(1)

    (stock, stock_next), (fused, fused_next) = build(nn), build(rnnfuse)
    assert_close((fused.state_dict(), fused_next), (stock.state_dict(), stock_next), rtol=0, atol=0)
    stock.load_state_dict(fused.state_dict())
    fused.load_state_dict(stock.state_dict())
    assert_same_outcome(stock, fused, randn(4, WIDTH))


@every_kind
def test_keywords_and_unbatched_input(kind):
    state = tree_map(lambda part: part[:, 0], random_state(kind, 1))
    assert_same_outcome(*pair(kind), input=randn(6, WIDTH), hx=state)


@every_kind
def test_strides(kind):
    stock, fused = pair(kind)
    x = randn(WIDTH, 3, 6).permute(2, 1, 0)
    sliced = tree_map(lambda part: part[:, 1::2], random_state(kind, 6))
    expanded = tree_map(lambda part: part.expand(1, 3, HIDDEN), random_state(kind, 1))
    for state in (sliced, expanded):
        expected = outcome(stock, x, tree_map(torch.Tensor.contiguous, state))
        assert_close(outcome(fused, x, state), expected)


@every_kind
def test_unsorted_packing_with_distinct_states(kind):
    packed = pack_padded_sequence(randn(6, 4, WIDTH), [2, 6, 1, 4], enforce_sorted=False)
    stock, fused = pair(kind, num_layers=2, bidirectional=True)
    assert_same_outcome(stock, fused, packed, random_state(kind, 4, 1 if kind == "lswm" else 4))


@every_kind
def test_a_packed_sequence_built_by_hand(kind):
    packed = PackedSequence(randn(8, WIDTH), torch.tensor([3, 0, 3, 0, 1, 0, 1])[::2])
    expected_input = packed._replace(batch_sizes=packed.batch_sizes.contiguous())
    stock, fused = pair(kind)
    assert_close(outcome(fused, packed), outcome(stock, expected_input))


class ValuesWritten(TorchDispatchMode):
    total = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        self.total += sum(tensor.numel() for tensor in floats(result))
        return result


@every_kind
def test_packed_work_is_linear_in_steps(kind):
    """PyTorch's backward writes a whole-input gradient at every step. Time is in benchmarks/."""
    _, fused = pair(kind)
    per_step = []
    for steps in (10, 4000):
        packed = pack_padded_sequence(randn(steps, 3, WIDTH), [steps, steps // 2, 1])
        with ValuesWritten() as written, kernel_calls() as calls, rnnfuse.backend(DEVICE):
            outcome(fused, packed)
        assert len(calls) == 2
        per_step.append(written.total / steps)
    assert per_step[1] <= per_step[0]


@every_kind
def test_more_than_65536_steps(kind):
    _, fused = pair(kind)
    x = randn(66_000, 1, WIDTH).requires_grad_()
    with fused_kernels():
        whole = fused(x)
    first, state = fused(x[:33_000])
    second, state = fused(x[33_000:], state)
    halves = torch.cat([first, second]), state
    assert_close(whole, halves)
    assert_close(*(torch.autograd.grad(loss_of(each), x) for each in (whole, halves)))


@pytest.mark.slow
@every_kind
def test_more_than_2_to_the_31_elements(kind):
    """Only the last row has steps, so the pages before it are never touched."""
    batch, steps, width = 2**11 + 1, 2**6, 2**14
    layer = FUSED[kind](width, 2, batch_first=True).to(DEVICE)
    x = torch.empty(batch, steps, width, device=DEVICE)
    assert x[-1].normal_().storage_offset() == 2**31
    with fused_kernels():
        output = layer(x, lengths=[0] * (batch - 1) + [steps])[0][-1]
    both = output, layer(x[-1].clone())[0]
    assert_close(*both, rtol=1e-4, atol=1e-4)
    gradients = [torch.autograd.grad(loss_of(each), [*layer.parameters()]) for each in both]
    assert_close(*gradients, rtol=1e-4, atol=1e-4)


@every_kind
def test_dropout_follows_the_seed(kind):
    layer, x = FUSED[kind](WIDTH, HIDDEN, 3, dropout=0.5).to(DEVICE).double(), randn(6, 3, WIDTH)

    def run(seed):
        torch.manual_seed(seed)
        return outcome(layer, x)

    assert_close(run(1), run(1), rtol=0, atol=0)
    assert not run(1)[0][0].equal(run(2)[0][0])


@needs_gpu
@every_kind
def test_dropout_in_a_cuda_graph(kind):
    layer = FUSED[kind](WIDTH, HIDDEN, 2, dropout=0.5, recurrent_dropout=0.5).cuda()
    x, graph = randn(6, 3, WIDTH, dtype=torch.float32), torch.cuda.CUDAGraph()
    with torch.cuda.stream(torch.cuda.Stream()):
        outcome(layer, x)
    torch.cuda.synchronize()
    with torch.cuda.graph(graph):
        captured = outcome(layer, x)

    def replay(seed):
        torch.manual_seed(seed)
        graph.replay()
        return tree_map(torch.clone, captured)

    assert_close(replay(1), replay(1), rtol=0, atol=0)
    assert not replay(1)[0][0].equal(replay(2)[0][0])


@every_kind
def test_batch_0(kind):
    stock, fused = pair(kind)
    assert_close(outcome(fused, randn(6, 0, WIDTH)), outcome(stock, randn(6, 0, WIDTH)))


def mistakes(kind):
    x = randn(6, 3, WIDTH)

    def state(*shape, **keywords):
        return as_state(kind, [randn(*shape, **keywords)] * STATES[kind])

    return [
        (x[:0],),
        (x[..., 1:],),
        (x[0, 0],),
        (x[None],),
        (x.float(),),
        (x.long(),),
        (x, state(1, 1, 1, 3, HIDDEN)),
        (x, state(3, HIDDEN)),
        (x, state(1, 2, HIDDEN)),
        (x, state(1, 3, HIDDEN, dtype=torch.float32)),
        (x[:, 0], state(1, 1, HIDDEN)),
        (pack_padded_sequence(x.float(), [6, 2, 1]),),
    ]


@every_kind
def test_mistakes_raise_what_torch_raises(kind):
    like = "lstm" if kind == "lswm" else kind
    stock, fused = pair(like)[0], pair(kind)[1]
    for theirs, ours in zip(mistakes(like), mistakes(kind), strict=True):
        with pytest.raises((RuntimeError, ValueError)) as expected:
            stock(*theirs)
        with pytest.raises(expected.type):
            fused(*ours)


@every_kind
@pytest.mark.filterwarnings("error")
def test_flatten_parameters_is_harmless(kind):
    _, fused = pair(kind)
    addresses = [p.data_ptr() for p in fused.parameters()]
    fused.flatten_parameters()
    assert addresses == [p.data_ptr() for p in fused.parameters()]


@standard_kinds
@pytest.mark.filterwarnings("ignore:Complex modules")
def test_without_a_kernel_the_layer_is_pytorchs_own(kind):
    stock, fused = pair(kind, torch.complex128, "cpu", num_layers=2, batch_first=True, bias=False)
    x = torch.randn(3, 6, WIDTH, dtype=torch.complex128) / 4
    packed = pack_padded_sequence(x, [2, 6, 4], True, enforce_sorted=False)
    with mock.patch.object(torch, kind, wraps=getattr(torch, kind)) as native:
        for given in (x, x[0], packed):
            actual, expected = fused(given), stock(given)
            assert_close((actual[0].data, actual[1]), (expected[0].data, expected[1]))
        with pytest.warns(rnnfuse.EagerLoopWarning, match="complex128"):
            assert_close(fused(x, lengths=[2, 6, 4])[1], expected[1])
        with pytest.raises(RuntimeError, match=r"hidden\[0\]"):  # which PyTorch would not notice
            fused(packed._replace(sorted_indices=None), tree_map(lambda h: h[:, :1], expected[1]))
    assert native.call_count == 3
    with rnnfuse.backend("cpu"), pytest.raises(rnnfuse.BackendUnavailable):
        fused(x)


@pytest.mark.parametrize("name", ["LSTMCell", "GRUCell"])
def test_without_a_kernel_the_cell_is_pytorchs_own(name):
    cell = getattr(nn, name)(WIDTH, HIDDEN, dtype=torch.complex64)
    x = torch.randn(3, WIDTH, dtype=torch.complex64)
    expected = cell(x, cell(x))
    rnnfuse.accelerate(cell)
    assert_close(cell(x, cell(x)), expected, rtol=0, atol=0)

"""On a GPU cuDNN runs a module's call unless the kernels win, and nothing is lost."""

import copy
import warnings
from contextlib import nullcontext
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

pytest.importorskip("cuda.bindings")
if not torch.backends.cudnn.is_available():
    pytest.skip("needs a build of PyTorch with cuDNN", allow_module_level=True)

import rnnfuse
from rnnfuse import functional
from rnnfuse.backends import flat_weights, stock, windows
from rnnfuse.backends.gpu.planner import KernelRejectedWarning
from rnnfuse.backends.gpu.worker import WorkerError
from rnnfuse.torch_private import tree_leaves
from tests.planted import Bench, Planted, cudnn_on_the_cpu, is_tuning, line

pytestmark = pytest.mark.filterwarnings("error::rnnfuse.EagerLoopWarning")

FAST, SLOW = line(1, 1), line(3, 3)  # the baseline takes 2


@pytest.fixture
def bench(monkeypatch, tmp_path):
    """With no kernel, until one is offered."""
    monkeypatch.setenv("RNNFUSE_CACHE_DIR", str(tmp_path))
    with cudnn_on_the_cpu(monkeypatch) as buffers:
        bench = Bench(monkeypatch)
        bench.buffers = buffers
        yield bench


def gru(**options):
    return rnnfuse.GRU(3, 4, **options)


def inputs(steps=5, size=2, **options):
    return torch.randn(steps, size, 3, generator=torch.Generator().manual_seed(1), **options)


def infer(module, x):
    with torch.no_grad():
        return module(x)


def floats(results):
    return [t for t in tree_leaves(results) if torch.is_tensor(t) and t.is_floating_point()]


def train(module, *arguments):
    results = floats(module(*arguments))
    leaves = [t for t in (*floats(arguments), *module.parameters()) if t.requires_grad]
    return results, torch.autograd.grad(sum(t.sin().sum() for t in results), leaves)


def assert_as_reference(bench, call, who="stock", **tolerances):
    outcomes = []
    for context in (warnings.catch_warnings(), rnnfuse.backend("reference")):
        torch.manual_seed(2)
        with context:
            outcomes.append(call())
    assert {name for _, name in bench.used} == {who}
    assert_close(*outcomes, **tolerances)


# Who runs.


def test_cudnn_runs_until_enough_work_is_done(bench, monkeypatch):
    monkeypatch.setenv("RNNFUSE_PLAN_AFTER", "2e-4")  # two and a half of these calls
    bench.offer(Planted("ours", FAST))
    layer = gru()
    assert "inference cuDNN (not autotuned yet)" in rnnfuse.explain(layer, inputs())
    assert [bench.who_runs(infer, layer, inputs()) for _ in range(2)] == ["stock"] * 2
    assert not bench.tried
    assert bench.who_runs(infer, layer, inputs()) == "ours"
    bench.tried.clear()
    assert (bench.who_runs(infer, layer, inputs(size=9)), bench.tried) == ("stock", set())
    bench.restart()  # a plan on disk needs no waiting
    assert (bench.who_runs(infer, layer, inputs()), bench.tried) == ("ours", set())


def test_a_short_script_does_not_even_list_the_kernels(bench, monkeypatch):
    monkeypatch.delenv("RNNFUSE_PLAN_AFTER")
    monkeypatch.setattr("rnnfuse.backends.gpu.plan.candidates", None)
    assert bench.who_runs(train, gru(), inputs()) == "stock"


@pytest.mark.parametrize("run", [infer, train])
def test_one_choice_for_the_whole_stack_by_length_with_host_time(bench, run):
    bench.offer(Planted("ours", line(10e-6, 0, slope=0.1e-6)))
    bench.baseline_seconds, layer = line(2e-6, 1e-6, slope=1e-6), gru(num_layers=2)
    assert [bench.who_runs(run, layer, inputs(n)) for n in (1, 9, 10)] == ["stock", "stock", "ours"]
    assert bench.timed == ["ours", "stock", "ours"]
    mode = "inference" if run is infer else "training"
    assert f"{mode} cuDNN (6 us against 10 us for the" in rnnfuse.explain(layer, inputs(5))
    assert f"{mode} the kernels (10 us against 21 us for cuDNN)" in rnnfuse.explain(
        layer, inputs(20)
    )


@pytest.mark.parametrize(("seconds", "winner"), [(FAST, "ours"), (SLOW, "stock")])
def test_a_cell_has_atens_operator_to_beat(bench, seconds, winner):
    bench.offer(Planted("ours", seconds))
    cell, x, h = rnnfuse.GRUCell(3, 4), inputs()[0], torch.randn(2, 4, requires_grad=True)
    assert_as_reference(bench, lambda: (train(cell, x, h), infer(cell, x), cell(x[0])), winner)
    assert "ATen" in rnnfuse.explain(cell, x)


@pytest.mark.parametrize("form", ["packed", "batch_first", "unbatched"])
def test_any_layout_of_input_can_be_timed(bench, form):
    bench.offer(Planted("ours", FAST))
    layer, x = gru(num_layers=2, dropout=0.5, batch_first=form == "batch_first"), inputs()
    x = pack_padded_sequence(x, [2, 5], enforce_sorted=False) if form == "packed" else x
    x = x[:, 0] if form == "unbatched" else x
    train(layer, x)  # the thread that stands in for the child shares the generator
    assert_as_reference(bench, partial(train, layer, x), "ours")
    assert bench.timed == ["ours", "stock", "ours"]
    assert all(parameter.grad is None for parameter in layer.parameters())


def test_kernels_that_only_save_the_hosts_time_do_not_win(bench):
    """In a CUDA graph they would be slower."""
    bench.offer(Planted("ours", line(1, 3)))
    bench.baseline_seconds = line(9, 2)
    assert bench.who_runs(infer, gru(), inputs()) == "stock"


def test_a_second_stack_is_compared_without_timing_the_kernels_again(bench):
    bench.offer(Planted("slow", SLOW), Planted("fast", FAST))
    infer(gru(), inputs())
    bench.timed.clear()
    assert bench.who_runs(infer, gru(num_layers=2), inputs()) == "fast"
    assert bench.timed == ["stock", "fast"]


def test_with_every_kernel_rejected_cudnn_runs(bench):
    bench.offer(Planted("bad", FAST, "output"))
    with pytest.warns(KernelRejectedWarning):
        assert bench.who_runs(train, gru(), inputs()) == "stock"
    assert "training cuDNN (no kernel can run)" in rnnfuse.explain(gru(), inputs())


def test_with_no_child_cudnn_stays_and_no_kernel_is_tried(bench):
    bench.offer(Planted("ours", FAST))
    bench.no_child = WorkerError("the GPU is busy")
    with pytest.warns(RuntimeWarning, match="the GPU is busy") as warned:
        assert [bench.who_runs(infer, gru(), inputs()) for _ in range(3)] == ["stock"] * 3
    assert (len(warned), bench.children, bench.tried) == (1, 1, set())
    assert "cuDNN (autotuning failed: the GPU is busy)" in rnnfuse.explain(gru(), inputs())


def test_deterministic_mode_never_depends_on_a_time(bench, monkeypatch):
    bench.offer(Planted("ours", FAST))
    assert bench.who_runs(infer, gru(), inputs()) == "ours"
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    assert bench.who_runs(infer, gru(), inputs()) == "stock"


def test_a_forced_backend_and_other_options_have_no_baseline(bench):
    bench.offer(Planted("ours", SLOW))
    with rnnfuse.backend("cuda"):
        assert bench.who_runs(infer, gru(), inputs()) == "ours"
    assert bench.who_runs(infer, partial(gru(), lengths=[5, 1]), inputs()) == "ours"


def test_a_capture_tunes_nothing_and_runs_what_its_warm_up_did(bench):
    bench.offer(Planted("ours", FAST))
    for capturing, expected in ((True, "stock"), (False, "ours"), (True, "ours")):
        bench.capturing = capturing
        assert bench.who_runs(infer, gru(), inputs()) == expected


def test_checkpointing_tunes_at_its_first_call(bench, monkeypatch):
    monkeypatch.delenv("RNNFUSE_PLAN_AFTER")
    bench.offer(Planted("fast", FAST))
    layer, x = gru(), inputs(requires_grad=True)
    output = checkpoint(layer, x, use_reentrant=False)[0]
    assert bench.who_runs(output.sum().backward) == "fast"


def test_a_checkpoints_two_passes_make_the_same_choice(bench):
    bench.offer(Planted("fast", FAST))
    layer, x = gru(), inputs(requires_grad=True)
    bench.capturing = True  # so that the first pass cannot tune
    output = checkpoint(layer, x, use_reentrant=False)[0]
    bench.capturing = False
    assert bench.who_runs(gru(num_layers=2), x) == "fast"
    layer(x)
    assert bench.who_runs(output.sum().backward) == "stock"
    assert_close(x.grad, torch.autograd.grad(layer(x)[0].sum(), x)[0])


def test_what_is_too_long_for_cudnn_goes_in_windows_or_to_the_kernels(bench, monkeypatch):
    monkeypatch.setattr(stock, "_MOST_STEPS", 4)
    bench.offer(Planted("ours", SLOW))
    assert [bench.who_runs(train, gru(), inputs(n)) for n in (4, 5)] == ["stock", "ours"]
    bench.used.clear()
    assert_as_reference(bench, partial(infer, gru(num_layers=2, batch_first=True), inputs(2, 9)))
    assert len(bench.used) == 3


def test_inference_keeps_its_bound_on_memory(bench, monkeypatch):
    monkeypatch.setattr(windows, "_CPU_WINDOW_VALUES", 2 * 2 * 8)
    bench.offer(Planted("ours", SLOW))
    layer = gru(bidirectional=True)
    assert [bench.who_runs(infer, layer, inputs(n)) for n in (2, 3)] == ["stock", "ours"]


# What holds while cuDNN runs.


@pytest.mark.parametrize("form", ["dense", "batch_first", "unbatched", "packed"])
@pytest.mark.parametrize(
    "make",
    [
        partial(rnnfuse.LSTM, bidirectional=True),
        partial(rnnfuse.LSTM, proj_size=2, bias=False, dropout=0.4),
        partial(rnnfuse.GRU, bidirectional=True, dropout=0.4),
        partial(rnnfuse.RNN, nonlinearity="relu"),
    ],
    ids=["lstm", "projected", "gru", "rnn"],
)
def test_results_gradients_and_masks_are_the_references(bench, make, form):
    layer, x = make(3, 4, num_layers=2, batch_first=form == "batch_first"), inputs()
    x = pack_padded_sequence(x, [2, 5], enforce_sorted=False) if form == "packed" else x
    x = x[:, 0] if form == "unbatched" else x
    floats(x)[0].requires_grad_()
    state = infer(layer, x)[1]
    for part in floats(state):
        part.requires_grad_()
    assert_as_reference(bench, lambda: (train(layer, x, state), infer(layer, x)))
    assert bench.buffers


def test_backward_in_eval_mode(bench):
    layer = gru(num_layers=2, dropout=0.5).eval()
    assert_as_reference(bench, partial(train, layer, inputs(requires_grad=True)))


@pytest.mark.parametrize("dropout", [0, 0.5])
def test_higher_and_batched_derivatives(bench, dropout):
    layer = rnnfuse.LSTM(3, 4, 2, dropout=dropout, batch_first=True).double()
    x = inputs(requires_grad=True, dtype=torch.float64)

    def derivatives():
        output = layer(x)[0]
        upstream = torch.stack([output.detach(), output.detach().cos()])
        batched = torch.autograd.grad(output, x, upstream, True, is_grads_batched=True)
        (slope,) = torch.autograd.grad(output.square().sum(), x, create_graph=True)
        return batched, torch.autograd.grad(slope.square().sum(), [x, *layer.parameters()])

    assert_as_reference(bench, derivatives)


def test_the_output_may_be_changed_in_place(bench):
    layer, x = gru(batch_first=True), inputs(requires_grad=True)
    assert_as_reference(bench, lambda: torch.autograd.grad(layer(x)[0].relu_().sum(), x))


def test_an_ordinary_backward_pass_is_cudnns_own_every_time(bench):
    output = gru()(inputs())[0].sum()
    output.backward(retain_graph=True)
    output.backward()
    assert len(bench.buffers) == 1


def test_autocast_returns_its_dtype_and_takes_a_float32_state(bench):
    dtype = torch.bfloat16
    layer, x, h = gru(), inputs(), torch.randn(1, 2, 4, requires_grad=True)
    expected = train(layer, x, h)[1]
    with torch.autocast("cpu", dtype):
        results, grads = train(layer, x, h)
    assert {result.dtype for result in results} == {dtype}
    assert_close(grads, expected, atol=10 * torch.finfo(dtype).eps, rtol=5 * torch.finfo(dtype).eps)


def test_bfloat16_autocast_loses_neither_a_large_state_nor_a_small_gradient(bench):
    layer, x = rnnfuse.LSTM(3, 4), inputs(300, requires_grad=True)
    nn.init.constant_(layer.bias_hh_l0, 20)  # c counts the steps
    with torch.autocast("cpu", torch.bfloat16):
        c, output = layer(x)[1][1], gru()(x)[0]
    assert c.unique().tolist() == [300]
    assert torch.autograd.grad(output, x, torch.full_like(output, 1e-12))[0].all()


def test_parameters_keep_their_storage_and_every_write_is_seen(bench, tmp_path):
    safetensors = pytest.importorskip("safetensors.torch")
    layer = rnnfuse.accelerate(nn.LSTM(3, 4, 2))
    held = layer(inputs())
    layer.weight_hh_l1.data.mul_(2)
    assert_as_reference(bench, partial(train, layer, inputs()))
    assert held[0].grad_fn
    safetensors.save_model(layer, tmp_path / "layer.safetensors")


def test_steps_that_await_one_backward_pass_share_one_copy_of_the_weights(bench):
    def decode(*layers):
        h, leaves = None, [p for layer in layers for p in layer.parameters()]
        for x in inputs().split(1):
            for layer in layers:
                h = layer(x, h)[1]
        return torch.autograd.grad(h.sum(), leaves)

    flat_weights._in_use.clear()
    assert_as_reference(bench, partial(decode, gru(), gru()))
    assert (len(bench.buffers), len(set(bench.buffers))) == (10, 2)
    assert not flat_weights._in_use


def test_a_cell_under_autocast_is_timed_on_weights_that_are_cast_already(bench, monkeypatch):
    timed, step = set(), stock.step

    def note(cell, x, state, parameters):
        timed.update(part.dtype for part in parameters if is_tuning())
        return step(cell, x, state, parameters)

    monkeypatch.setattr(stock, "step", note)
    bench.offer(Planted("fast", FAST))
    with torch.autocast("cpu", torch.bfloat16):
        train(rnnfuse.GRUCell(3, 4), inputs()[0])
    assert timed == {torch.bfloat16}  # autocast casts them once for a whole loop


def test_weights_that_are_flat_already_are_not_copied(bench):
    layer = gru(num_layers=2)
    with torch.no_grad():
        torch._cudnn_rnn_flatten_weight(list(layer.parameters()), 4, 3, 3, 4, 0, 2, False, False)
    assert_as_reference(bench, partial(train, layer, inputs()))
    assert not bench.buffers


# Inside the operators.


@pytest.mark.parametrize("runner", ["fast", "stock"])
def test_the_operators_gradients_share_no_memory(bench, runner):
    """PyTorch's compiler warns of an operator whose results do, and means to refuse it."""
    bench.offer(Planted("fast", FAST))
    layer, x = gru(), inputs()
    program = torch.export.export(layer, (x,)).module()
    with rnnfuse.backend("cuda") if runner == "fast" else nullcontext():
        grads = train(program, x)[1]
    assert bench.used[-1][1] == runner
    assert [grad.untyped_storage().nbytes() for grad in grads] == [grad.nbytes for grad in grads]
    assert_close(grads, train(layer, x)[1])


def test_torch_func_and_an_exported_program_use_cudnn(bench):
    layer, x = gru(bidirectional=True), inputs()
    per_sample = torch.func.vmap(torch.func.grad(lambda x: layer(x)[0].sum()), 1)
    assert_as_reference(bench, partial(per_sample, x))
    program = torch.export.export(layer, (x,)).module()
    assert_close(train(program, x), train(copy.deepcopy(layer), x))
    assert bench.who_runs(train, program, x) == "stock"


@pytest.mark.parametrize(("steps", "runner"), [(4, "stock"), (5, "ours")])
def test_both_passes_of_an_operator_follow_a_fixed_rule(bench, monkeypatch, steps, runner):
    monkeypatch.setattr(stock, "_MOST_STEPS", 4)
    bench.offer(Planted("ours", FAST))
    layer, x = gru(), inputs(steps)
    output, pull_back = torch.func.vjp(lambda x: layer(x)[0], x)
    assert bench.who_runs(train, layer, x) == "ours"  # which tunes, between the passes
    assert bench.who_runs(pull_back, output) == runner
    (actual,) = pull_back(output)
    with rnnfuse.backend("reference"):
        assert_close(actual, torch.func.vjp(lambda x: layer(x)[0], x)[1](output)[0])


@pytest.mark.slow
def test_a_compiled_graph_uses_cudnn_and_fuses_a_cell_itself(bench):
    layer, cell, graphs = gru(), rnnfuse.GRUCell(4, 4), []
    weights = [functional.GRUWeights(*layer.parameters())]

    def model(x):
        return cell(functional.gru(x, None, weights)[0][-1])

    def backend(graph, example):
        graphs.append(graph.code)
        return torch._dynamo.lookup_backend("aot_eager")(graph, example)

    x = inputs(requires_grad=True)
    grads = [
        torch.autograd.grad(run(x).sum(), x)
        for run in (torch.compile(model, backend=backend, fullgraph=True), model)
    ]
    assert_close(*grads)
    assert (graphs[0].count("rnnfuse.layer_forward"), "gru_cell" in graphs[0]) == (1, True)
    assert {name for _, name in bench.used} == {"stock"}

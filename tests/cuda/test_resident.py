"""The resident tiers by the accuracy rule: on the GPU if there is one, else in the emulator."""

from dataclasses import replace

import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from rnnfuse.accuracy import Case, check
from rnnfuse.backends.cuda.resident import ResidentKernel, candidates
from rnnfuse.backends.cuda.resident.choice import fitting
from rnnfuse.backends.cuda.resident.memory import plan_memory
from rnnfuse.backends.cuda.resident.tiling import Tiling, Variant
from rnnfuse.backends.gpu.recurrence import problem_of
from rnnfuse.backends.gpu.sequence import KernelBackend
from rnnfuse.cells import CELLS
from rnnfuse.layer import Batch, LayerSpec, Needs
from tests.emulator import EmulatedDevice

ON_GPU = torch.cuda.is_available()
DEVICE = "cuda" if ON_GPU else "cpu"
PRECISIONS = {
    "bf16": {"dtype": torch.bfloat16},
    "fp16": {"dtype": torch.float16},
    "tf32": {"tf32": True},
    "fp32": {},
}
OPTIONS = {"directions": 2, "resets": True, "dropout": True, "return_states": True}
PADDED = {**OPTIONS, "ragged": "lengths", "batch_first": True, "input_size": 5}
PACKED = {**OPTIONS, "ragged": "packed"}
# Width and tiling (tier, blocks, split, rows): every tier with padding and several groups.
TIERS = {
    "block": (38, ("block", 1, 1, 4)),
    "cluster": (54, ("cluster", 4, 2, 4)),
    "grid": (51, ("grid", 4, 4, 8)),
}


def device_for(seed=0, **emulated):
    if not ON_GPU:
        return EmulatedDevice(seed=seed, **emulated)
    from rnnfuse.backends.cuda import driver

    return driver.device_for(torch.device(DEVICE))


def problem_for(case):
    return problem_of(case.build(DEVICE)[0])


def kernel_for(case, tiling, seed=0, **emulated):
    device, tiling = device_for(seed, **emulated), Tiling(problem_for(case), *tiling)
    if tiling.tier == "cluster" and tiling.blocks > device.limits.max_cluster:
        pytest.skip("this GPU has no such clusters")
    assert tiling.regular
    return ResidentKernel(tiling, device)


def check_kernel(case, kernel):
    check(KernelBackend(kernel), case, DEVICE)
    assert ON_GPU or kernel.device.launches >= 3


def all_results(kernel, layer, grads):
    backend = KernelBackend(kernel)
    results, tape = backend.forward(layer, True)
    gradients = backend.backward(layer, tape, grads, Needs(parameters=False))
    return [*results.sequences, *results.final, gradients.x, *gradients.initial]


def every_combination():
    """Each cell meets each tier, and precisions and options take turns."""
    quick = {("lstm", "block"), ("gru", "cluster"), ("lswm", "grid"), ("lstm_norm_proj", "cluster")}
    for i, cell in enumerate(CELLS):
        for j, tier in enumerate(TIERS):
            precision, options = list(PRECISIONS)[(i + j) % 4], [PADDED, PACKED][(i // 4 + j) % 2]
            marks = [] if (cell, tier) in quick else [pytest.mark.slow]
            name = f"{cell}-{tier}-{precision}"
            yield pytest.param(cell, tier, PRECISIONS[precision] | options, marks=marks, id=name)


@pytest.mark.parametrize(("cell", "tier", "options"), list(every_combination()))
@pytest.mark.usefixtures("poisoned")
def test_every_cell_on_every_tier(cell, tier, options):
    hidden, tiling = TIERS[tier]
    case = Case(cell, 6, 9, hidden, **options)
    check_kernel(case, kernel_for(case, tiling))


@pytest.mark.slow
@pytest.mark.parametrize("tier", TIERS)
def test_padding_has_no_infinite_scale_on_a_float16_tape(tier):
    hidden, tiling = TIERS[tier]
    case = Case("lstm_norm", 3, 3, hidden - 1, torch.float16, ragged="lengths")
    check_kernel(case, kernel_for(case, tiling))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("cell", "hidden", "precision", "tiling"),
    [
        ("lstm", 1, "fp32", ("block", 1, 1, 8)),
        ("gru", 16, "fp16", ("block", 1, 1, 32)),
        ("lstm", 128, "bf16", ("block", 1, 1, 4)),
        ("lstm", 512, "fp16", ("cluster", 16, 4, 8)),
        ("gru", 96, "tf32", ("cluster", 3, 1, 16)),
        ("lstm", 190, "fp32", ("cluster", 6, 2, 4)),
        ("lstm_norm", 150, "bf16", ("cluster", 12, 3, 8)),  # two blocks hold only padding
        ("lstm_norm", 160, "fp16", ("grid", 10, 2, 16)),
        ("gru", 256, "bf16", ("grid", 16, 2, 32)),  # polls in several rounds
        ("lswm", 64, "tf32", ("grid", 2, 1, 4)),
    ],
    ids=str,
)
def test_tilings_on_plain_batches(cell, hidden, precision, tiling):
    case = Case(
        cell, 5, tiling[-1] - 1, hidden, input_size=8, reverse=True, **PRECISIONS[precision]
    )
    check_kernel(case, kernel_for(case, tiling))


@pytest.mark.slow
def test_weights_beyond_the_registers_and_a_grid_too_small_for_its_jobs():
    case = Case("lstm", 4, 9, 250, tf32=True, input_size=8, ragged="lengths")
    kernel = kernel_for(case, ("grid", 8, 2, 4), arch=80, multiprocessors=17)
    memory = plan_memory(kernel.tiling, Variant(), kernel.device.limits)
    assert memory.register_fragments < kernel.tiling.fragments
    check_kernel(case, kernel)
    assert ON_GPU or kernel.device.launches == 3 * 2 + 1  # and one for the biases


@pytest.mark.slow
@settings(max_examples=8, derandomize=True, deadline=None, database=None)
@given(
    st.builds(
        Case,
        cell=st.sampled_from(list(CELLS)),
        steps=st.integers(1, 7),
        batch=st.integers(1, 20),
        hidden=st.integers(8, 100),
        dtype=st.sampled_from([torch.float32, torch.bfloat16]),
        tf32=st.booleans(),
        directions=st.integers(1, 2),
        ragged=st.sampled_from([None, "packed", "lengths"]),
        resets=st.booleans(),
        seed=st.integers(0, 99),
    ),
    st.data(),
)
def test_any_tiling_that_fits(case, data):
    assume(case.dtype == torch.float32 or not case.tf32)
    device = device_for(case.seed)
    tiling = data.draw(st.sampled_from(fitting(problem_for(case), device.limits)))
    check_kernel(case, ResidentKernel(tiling, device))


def test_a_strip_that_may_be_read_after_the_next_send_has_two_buffers():
    def buffers(*tiling):
        kernel = kernel_for(Case("lswm", 1, 1, 64, torch.bfloat16), tiling)
        memory = plan_memory(kernel.tiling, Variant(), kernel.device.limits)
        return memory.mailboxes.channels[0].buffers

    assert (buffers("cluster", 2, 1, 4), buffers("cluster", 2, 2, 4)) == (2, 1)
    case = Case("lswm", 5, 3, 64, torch.bfloat16)
    check_kernel(case, kernel_for(case, ("cluster", 2, 1, 4)))


def two_exchange_case(tier):
    hidden, tiling = TIERS[tier]
    return Case("gru_reset_before", 7, 5, hidden, torch.bfloat16), tiling


def one_exchange_case(tier):
    case, tiling = two_exchange_case(tier)
    return replace(case, cell="lstm"), tiling


@pytest.mark.parametrize(
    "make", [one_exchange_case, pytest.param(two_exchange_case, marks=pytest.mark.slow)]
)
@pytest.mark.parametrize("tier", TIERS)
def test_every_schedule_gives_the_same_bits(tier, make):
    case, tiling = make(tier)
    layer, grads = case.build(DEVICE)
    first, *others = (all_results(kernel_for(case, tiling, s), layer, grads) for s in range(10))
    for other in others:
        assert all(map(torch.equal, first, other))


@pytest.mark.parametrize("tier", TIERS)
def test_nan_is_data_and_stays_in_its_sequence(tier):
    case, tiling = one_exchange_case(tier)
    layer, grads = case.build(DEVICE)
    kernel = kernel_for(case, tiling)
    clean = all_results(kernel, layer, grads)
    layer.x[2] = torch.nan
    for before, after in zip(clean, all_results(kernel, layer, grads), strict=True):
        before, after = (t.view(-1, case.batch, t.shape[-1]) for t in (before, after))
        assert after[:, 2].isnan().all()
        assert torch.equal(before[:, [0, 1, 3, 4]], after[:, [0, 1, 3, 4]])


def test_views_that_start_between_two_pairs():
    case, tiling = one_exchange_case("block")
    layer, grads = case.build(DEVICE)
    kernel = kernel_for(case, tiling)

    def shifted(tensor):
        return torch.cat([tensor.new_zeros(1), tensor.flatten()])[1:].view_as(tensor)

    moved = layer._replace(parameters=[list(map(shifted, layer.parameters[0]))])
    moved_grads = grads._replace(sequences=list(map(shifted, grads.sequences)))
    expected = all_results(kernel, layer, grads)
    torch.testing.assert_close(all_results(kernel, moved, moved_grads), expected)


def test_one_kernel_serves_other_lengths_and_smaller_batches(monkeypatch):
    case, _ = one_exchange_case("block")
    device, programs = device_for(), set()
    kernel = candidates(problem_for(replace(case, batch=16)), device)[0]
    launch = device.launch
    monkeypatch.setattr(device, "launch", lambda *args: (programs.add(args[0]), launch(*args)))
    for steps, batch, ragged in [(1, 1, None), (9, 13, "lengths")]:
        check_kernel(replace(case, steps=steps, batch=batch, ragged=ragged), kernel)
    recurrences = {program for program in programs if program.entry != "vector_gradients"}
    assert recurrences == {program for program, _ in kernel.programs().values()}


def test_a_group_that_the_device_cannot_hold_is_refused():
    case, tiling = one_exchange_case("grid")
    layer, _ = case.build()
    kernel = ResidentKernel(Tiling(problem_of(layer), *tiling), EmulatedDevice(multiprocessors=3))
    with pytest.raises(RuntimeError, match=r"cuda/grid .* does not fit"):
        KernelBackend(kernel).forward(layer, False)


def test_more_rows_than_32_bits_count_are_refused():
    case, tiling = one_exchange_case("block")
    layer, _ = case.build(DEVICE)
    kernels = KernelBackend(kernel_for(case, tiling)).prepare(LayerSpec.of(layer))
    huge = torch.empty(2**31, 1, case.hidden, device="meta")
    with pytest.raises(ValueError, match="2147483647 rows"):
        kernels.forward(Batch(2**31, 1), huge, layer.parameters[0], None, (), (), [huge], False)

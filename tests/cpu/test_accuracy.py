import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from rnnfuse.accuracy import Case, check, compare
from rnnfuse.accuracy.outcomes import map_floats, name_all, run_eager
from rnnfuse.backends.cpu import CpuBackend, Division, instruction_sets
from rnnfuse.cells import CELLS
from rnnfuse.layer import KERNEL_DTYPES, Needs

every_cell = pytest.mark.parametrize("cell", CELLS)


@every_cell
@pytest.mark.parametrize("dtype", KERNEL_DTYPES, ids=str)
@pytest.mark.parametrize("isa", instruction_sets())
def test_every_instruction_set_and_dtype(cell, dtype, isa):
    check(CpuBackend(isa), Case(cell, 9, 7, 37, dtype, input_size=11))


@every_cell
@pytest.mark.parametrize("division", [(1, 3, 1), (1, 1, 3), (2, 1, 1), (2, 2, 2)], ids=str)
@pytest.mark.parametrize("ragged", ["packed", "lengths"])
def test_every_division_among_threads(cell, division, ragged):
    options = {"resets": True, "dropout": True, "return_states": True, "ragged": ragged}
    case = Case(cell, 7, 5, 27, directions=2, input_size=27 if ragged == "packed" else 9, **options)
    check(CpuBackend(division=Division(*division)), case)


@every_cell
@pytest.mark.parametrize("division", [(1, 1, 1), (1, 2, 2), (2, 1, 1)], ids=str)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_producers_over_several_chunks_and_both_directions(cell, division, dtype):
    case = Case(cell, 43, 3, 27, dtype, input_size=9, directions=2, ragged="lengths", resets=True)
    check(CpuBackend(division=Division(*division, producers=1)), case)


@pytest.mark.parametrize("isa", instruction_sets())
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("cell", ["lstm_proj", "gru", "lswm"])
def test_few_steps_read_the_weights_in_place(cell, dtype, isa):
    """This many rows are too few to repay packing, and fill their vectors but for one lane.

    As the steps of one sequence, they leave only the input matrix in place.
    """
    backend = CpuBackend(isa, Division(1, 1, 2))
    for steps, batch in ((1, 2 * backend.vector_bytes // dtype.itemsize - 1), (1, 31), (31, 1)):
        check(backend, Case(cell, steps, batch, 301, dtype, input_size=259))


@pytest.mark.parametrize("fused_dot", [False, True])
@pytest.mark.parametrize("division", [(1, 2, 1), (1, 1, 2)], ids=str)
@pytest.mark.parametrize("cell", ["lstm", "lstm_proj", "gru_reset_before", "lswm"])
def test_bfloat16_with_odd_depths(cell, division, fused_dot):
    """Where the processor multiplies pairs, each of these leaves one value without a partner."""
    case = Case(cell, 21, 19, 35, torch.bfloat16, input_size=531, proj_size=17, ragged="lengths")
    check(CpuBackend(division=Division(*division), fused_dot=fused_dot), case)


@pytest.mark.parametrize(
    "case",
    [
        Case("lstm", 63, 3, 500, input_size=301),  # several blocks of depth and of weight rows
        Case("gru", 5, 211, 19, ragged="lengths"),  # several blocks of sequences
        Case("lswm", 700, 1, 24),  # several chunks of steps
        Case("lstm_norm_proj", 40, 11, 33, proj_size=1, ragged="packed", reverse=True),
        Case("lstm", 1, 1, 131, input_size=67),  # unpacked weights
        Case("lstm_proj", 2, 11, 80, input_size=48, proj_size=16, directions=2),  # in backward too
        Case("gru", 3, 14, 1024, input_size=8),  # weights large enough to prefetch
        Case("lswm", 200, 1, 256),  # where eager sums most accurately
        Case("gru_reset_before", 2, 3, 1),
        Case("lswm", 1, 8, 70, input_size=3, bias=False),
        Case("lstm", 6, 4, 32, weight_scale=60),  # saturated gates
    ],
    ids=lambda case: f"{case.cell}-{case.steps}x{case.batch}x{case.hidden}",
)
def test_awkward_shapes(case):
    check(CpuBackend(), case)


cases = st.builds(
    Case,
    cell=st.sampled_from(list(CELLS)),
    steps=st.integers(1, 12),
    batch=st.integers(1, 15),
    hidden=st.integers(5, 70),
    dtype=st.sampled_from(KERNEL_DTYPES),
    input_size=st.none() | st.integers(1, 40),
    directions=st.integers(1, 2),
    reverse=st.booleans(),
    batch_first=st.booleans(),
    ragged=st.sampled_from([None, "packed", "lengths"]),
    resets=st.booleans(),
    dropout=st.booleans(),
    return_states=st.booleans(),
    bias=st.booleans(),
    seed=st.integers(0, 1000),
)
ways = st.integers(1, 3)
divisions = st.none() | st.builds(Division, st.just(1), ways, ways, st.integers(0, 1))


@settings(max_examples=120, derandomize=True, deadline=None, database=None)
@given(cases, st.sampled_from(instruction_sets()), divisions)
def test_random_cases(case, isa, division):
    check(CpuBackend(isa, division), case)


def test_chaotic_lswm_step_by_step():
    """With large weights float32 and float64 part within a hundred steps; one step must not."""
    backend = CpuBackend()
    layer, grads = Case("lswm", 1, 8, 48, weight_scale=4).build()
    for _ in range(100):
        layer = layer._replace(x=torch.randn_like(layer.x))
        results, tape = backend.forward(layer, True)
        outcomes = name_all(layer, results, backend.backward(layer, tape, grads, Needs()))
        compare(layer, grads, outcomes)
        layer = layer._replace(initial=results.final)


def tanh_on(isa, x):
    """An RNN whose input matrix is the identity, and which has no other weight."""
    layer, _ = Case("rnn_tanh", 1, len(x), 1, x.dtype, bias=False).build()
    weights = [x.new_ones(1, 1), x.new_zeros(1, 1), None, None]
    results, _ = CpuBackend(isa).forward(layer._replace(x=x[:, None], parameters=[weights]), False)
    return results.sequences[0][:, 0]


@pytest.mark.parametrize("isa", instruction_sets())
def test_tanh_is_rounded_once_where_it_saturates(isa):
    """Its slope is 1 - tanh^2, so each further ulp would be a large error in a small gradient."""
    x = torch.linspace(2.5, 12, 20_000) * torch.tensor([1, -1]).repeat(10_000)
    ulp_below_one = 2.0**-24
    assert (tanh_on(isa, x) - x.double().tanh()).abs().max() < 0.6 * ulp_below_one


@pytest.mark.parametrize("isa", instruction_sets())
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_tanh_at_every_size(isa, dtype):
    special = torch.tensor([0, torch.inf, torch.nan])
    x = torch.cat([torch.logspace(-30, 30, 2000), torch.linspace(0, 3, 2000), special]).to(dtype)
    x = torch.cat([x, -x])
    tolerance = {"rtol": 3 * torch.finfo(dtype).eps, "atol": 0, "equal_nan": True}
    torch.testing.assert_close(tanh_on(isa, x), x.double().tanh().to(dtype), **tolerance)


@pytest.mark.parametrize("isa", instruction_sets())
@pytest.mark.parametrize(
    "case",
    [
        Case("rnn_tanh", 1, 3, 2, input_size=40, seed=1137),
        Case("rnn_tanh", 60, 7, 1, input_size=40, dropout=True, seed=1168),
    ],
    ids=["one step", "many steps"],
)
def test_gradients_of_a_few_saturated_units(case, isa):
    check(CpuBackend(isa), case)


@pytest.mark.parametrize("isa", instruction_sets())
def test_an_ill_conditioned_layer_is_as_accurate_as_eager_on_average(isa):
    """This layer amplifies one direction of error, so a run's whole error is one random number.

    One run may then miss the accuracy rule by chance. Over nearby inputs the kernel must be within
    the rule's factor of eager PyTorch, and lean to neither side.
    """
    built = Case("lstm_norm", 60, 1, 48, directions=2, return_states=True, seed=817).build()
    backend, name = CpuBackend(isa), "grad weight_hh 0"
    kernel_errors, eager_errors = [], []
    for _ in range(32):
        layer, grads = map_floats(lambda t: t * (1 + 1e-5 * torch.randn_like(t)), built)
        exact = run_eager(layer, grads, torch.float64)[name]
        results, tape = backend.forward(layer, True)
        actual = name_all(layer, results, backend.backward(layer, tape, grads, Needs()))[name]
        kernel_errors.append((actual - exact).flatten())
        eager_errors.append((run_eager(layer, grads, torch.float32)[name] - exact).flatten())
    kernel, eager = torch.stack(kernel_errors), torch.stack(eager_errors)

    assert torch.linalg.matrix_norm(eager, 2) > 0.9 * eager.norm()  # one direction holds it
    assert kernel.norm() < 2 * eager.norm()
    assert kernel.mean(0).norm() < 0.6 * kernel.std(0).norm()

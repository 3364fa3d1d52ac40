"""The step tier by the accuracy rule: on the GPU if there is one, else in the emulator."""

from itertools import pairwise

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

pytest.importorskip("cuda.bindings")

from rnnfuse.accuracy import Case, check
from rnnfuse.backends.cuda import driver
from rnnfuse.backends.cuda.step import StepKernel
from rnnfuse.backends.gpu.gradients import GradientLayout
from rnnfuse.backends.gpu.recurrence import EmittedColumns, problem_of
from rnnfuse.backends.gpu.sequence import KernelBackend
from rnnfuse.backends.gpu.variables import Pass, recurrence_of
from rnnfuse.cells import CELLS
from rnnfuse.layer import LayerSpec, Needs
from tests.emulator import EmulatedDevice

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
EVERY_OPTION = {
    "directions": 2,
    "batch_first": True,
    "ragged": "lengths",
    "resets": True,
    "dropout": True,
    "return_states": True,
    "input_size": 5,
}


def step_backend(case):
    problem = problem_of(case.build(DEVICE)[0])
    device = (
        driver.device_for(problem.device) if DEVICE == "cuda" else EmulatedDevice(seed=case.seed)
    )
    return KernelBackend(StepKernel(problem, device))


def check_step(case):
    check(step_backend(case), case, DEVICE)


@pytest.mark.parametrize("options", [{}, EVERY_OPTION], ids=["plain", "every option"])
@pytest.mark.parametrize("cell", CELLS)
@pytest.mark.usefixtures("poisoned")
def test_every_cell(cell, options):
    check_step(Case(cell, 6, 3, 37, **options))


@pytest.mark.slow
@pytest.mark.parametrize(
    "precision",
    [{"dtype": torch.float64}, {"dtype": torch.bfloat16}, {"dtype": torch.float16}, {"tf32": True}],
    ids=str,
)
@pytest.mark.parametrize("cell", ["lstm_norm_proj", "gru", "lswm"])
def test_every_precision(cell, precision):
    check_step(Case(cell, 5, 3, 35, directions=2, ragged="packed", **precision))


@pytest.mark.parametrize("cell", ["lstm", "lstm_norm"])
def test_rows_wider_than_a_block(cell):
    check_step(Case(cell, 2, 2, 301, input_size=3))


def test_a_long_reversed_ragged_batch():
    check_step(Case("gru_reset_before", 43, 2, 5, reverse=True, ragged="lengths"))


@pytest.mark.slow
@settings(max_examples=40, derandomize=True, deadline=None, database=None)
@given(
    st.builds(
        Case,
        cell=st.sampled_from(list(CELLS)),
        steps=st.integers(1, 10),
        batch=st.integers(1, 5),
        hidden=st.integers(4, 70),
        input_size=st.none() | st.integers(1, 9),
        directions=st.integers(1, 2),
        ragged=st.sampled_from([None, "packed", "lengths"]),
        seed=st.integers(0, 99),
        **dict.fromkeys(
            ("reverse", "batch_first", "resets", "dropout", "return_states", "bias"), st.booleans()
        ),
    )
)
def test_any_case(case):
    check_step(case)


def test_schedules_give_the_same_bits():
    case = Case("lstm_norm", 3, 2, 70)
    layer, grads = case.build(DEVICE)
    backend = step_backend(case)  # the emulator draws another schedule for every launch

    def gradient():
        return backend.backward(layer, backend.forward(layer, True)[1], grads, Needs()).x

    assert torch.equal(gradient(), gradient())


@pytest.mark.parametrize("cell", ["gru", "lstm_proj", "lswm"])
def test_results_are_fresh_and_arguments_untouched(cell):
    case = Case(cell, 2, 2, 6, return_states=True)
    layer, grads = case.build(DEVICE)
    backend = step_backend(case)
    given = [layer.x, *layer.initial, *grads.sequences, *grads.final]
    given += [tensor for tensor in layer.parameters[0] if tensor is not None]
    before = [tensor.clone() for tensor in given]
    results, tape = backend.forward(layer, True)
    gradients = backend.backward(layer, tape, grads, Needs())
    returned = [*results.sequences, *results.final, gradients.x, *gradients.initial]
    learned = [tensor for tensor in gradients.parameters[0] if tensor is not None]
    storages = [tensor.untyped_storage().data_ptr() for tensor in returned + given + learned[:1]]
    assert len(set(storages)) == len(storages)
    assert all(tensor.is_contiguous() and tensor._base is None for tensor in returned + learned)
    assert all(a.data_ptr() + a.nbytes <= b.data_ptr() for a, b in pairwise(learned))
    assert all(map(torch.equal, given, before))


@pytest.mark.parametrize("cell", ["lstm", "lswm"])
def test_empty_batch(cell):
    case = Case(cell, 3, 0, 4, directions=2)
    layer, grads = case.build(DEVICE)
    backend = step_backend(case)
    results, tape = backend.forward(layer, True)
    gradients = backend.backward(layer, tape, grads, Needs())
    assert (results.sequences[0].shape, gradients.x.shape) == ((0, 8), (0, 4))
    assert all(not grad.any() for grad in gradients.parameters[1] if grad is not None)


@pytest.mark.parametrize(("directions", "products"), [(1, 3), (2, 4)])
def test_weights_gradients_share_products(directions, products):
    spec = LayerSpec.of(Case("lswm", 2, 1, 8, input_size=3, directions=directions).build()[0])
    layout = GradientLayout(spec, EmittedColumns.of(spec.cell, sums_vectors=True))
    recurrence = recurrence_of(spec, Pass(True, False, None, None, True, True))
    assert len(layout.of_matrices(recurrence)) == products

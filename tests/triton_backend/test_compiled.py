"""The kernels as real GPUs would get them. No GPU is needed."""

import multiprocessing
import re
import subprocess
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace

import pytest
import torch

pytest.importorskip("triton")

from rnnfuse.accuracy import Case
from rnnfuse.backends import triton as backend
from rnnfuse.backends.triton import target as targets
from tests.simulated_gpu import launcher
from tests.triton_backend.offline import count_compilations, loop_instructions, record

slow = pytest.mark.slow
BF16, FP16 = torch.bfloat16, torch.float16
OPTIONS = {"ragged": "packed", "resets": True, "dropout": True, "return_states": True}


@pytest.fixture(scope="module")
def compiling(tmp_path_factory):
    """Calls a function in a process that has the simulated GPU, no interpreter and no cache."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        with pytest.MonkeyPatch.context() as patch:
            for name, value in launcher.environment().items():
                patch.setenv(name, value)
            patch.delenv("TRITON_INTERPRET")
            patch.setenv("TRITON_CACHE_DIR", str(tmp_path_factory.mktemp("triton")))
            pool.submit(int).result()
        yield lambda function, *arguments: pool.submit(function, *arguments).result()


def test_cpu_tensors_need_the_interpreter(compiling):
    assert "TRITON_INTERPRET=1" in compiling(backend.unavailable, torch.device("cpu"))
    assert "meta" in backend.unavailable(torch.device("meta"))


@pytest.mark.parametrize(("target", "pass_name"), [("sm_90", "forward"), ("sm_80", "backward")])
def test_lstm_weights_stay_in_registers(compiling, target, pass_name):
    (launch,) = compiling(record, target, Case("lstm", 9, 8, 128, BF16), "resident", pass_name)
    loop = loop_instructions(launch.binary)
    assert loop["HMMA"] == 4 * 128 // 16
    assert loop["BAR"] == 2
    assert loop["LDSM"] + loop["LDS"] <= 16  # the operands; the weights would be 32 more
    assert loop["LDL"] == loop["STL"] == 0
    assert loop["MUFU.EX2"] > 0
    assert (loop["MUFU.TANH"] > 0) == (pass_name == "forward")  # too coarse for a slope


def test_strict_float32_takes_no_liberties(compiling):
    (launch,) = compiling(record, "sm_90", Case("gru", 2, 8, 20), "resident", "inference")
    loop = loop_instructions(launch.binary)
    assert loop["FFMA"] >= 3 * 32
    assert loop["HMMA"] == loop["HGMMA"] == loop["MUFU.TANH"] == 0


@pytest.mark.parametrize(("tier", "hidden"), [("resident", 16), ("step", 600)])
def test_new_length_or_batch_compiles_nothing(compiling, tier, hidden):
    case = Case("gru", 3, 5, hidden, FP16, input_size=1, ragged="packed", resets=True)
    compiling(record, "sm_90", case, tier, "inference")
    before = compiling(count_compilations)
    for steps, batch, directions in [(1, 1, 1), (16, 8, 2), (2, 7, 1)]:
        other = replace(case, steps=steps, batch=batch, directions=directions, reverse=steps == 2)
        assert compiling(record, "sm_90", other, tier, "inference")
    assert compiling(count_compilations) == before


def test_a_first_load_may_happen_during_a_capture(compiling):
    case = Case("gru", 3, 5, 16, FP16, input_size=1, ragged="packed", resets=True)
    assert len(compiling(record, "sm_90", case, "resident", "inference", True)) == 1


def test_a_driver_that_cannot_be_set_up_makes_triton_unavailable(monkeypatch):
    def fail(device):
        raise subprocess.CalledProcessError(1, "gcc")

    monkeypatch.setattr(targets, "target_for", fail)
    assert "'gcc' returned non-zero" in backend.unavailable(torch.device("cuda"))


def test_step_tier_launches_once_a_phase(compiling):
    case = Case("gru_reset_before", 3, 9, 600, FP16, input_size=1, directions=2)
    launches = compiling(record, "sm_80", case, "step", "backward")
    assert [launch.turn for launch in launches] == [0, 0, 0, 1, 1, 2, 2]
    assert {launch.grid for launch in launches} == {(1, 2, 38)}


# Each is the widest layer that the tier is offered for, or close to the target's limit.
@slow
@pytest.mark.parametrize(
    ("target", "tier", "case", "pass_name"),
    [
        ("sm_90", "resident", Case("lswm", 2, 8, 128, BF16), "forward"),
        ("sm_90", "resident", Case("lswm", 2, 8, 128, FP16), "backward"),
        ("sm_90", "resident", Case("lstm", 2, 8, 128, tf32=True), "backward"),
        ("sm_90", "resident", Case("gru", 2, 8, 100, BF16, **OPTIONS), "backward"),
        ("sm_90", "resident", Case("lstm_norm_proj", 2, 8, 64, BF16), "backward"),
        ("sm_80", "resident", Case("lstm", 2, 8, 128, tf32=True), "forward"),
        ("sm_80", "resident", Case("lstm_norm", 2, 8, 128, FP16), "forward"),
        ("sm_89", "resident", Case("lstm_proj", 2, 8, 64, tf32=True), "forward"),
        ("sm_100", "resident", Case("gru_reset_before", 2, 8, 128, BF16), "forward"),
        ("sm_90", "streamed", Case("lswm", 2, 8, 128, tf32=True, **OPTIONS), "backward"),
        ("sm_90", "step", Case("lstm", 2, 256, 1024, BF16, input_size=1), "backward"),
        ("sm_89", "step", Case("lstm_norm", 2, 16, 1000, tf32=True, input_size=1), "forward"),
    ],
    ids=lambda value: f"{value.cell}-{value.hidden}" if isinstance(value, Case) else value,
)
def test_fits_and_uses_tensor_cores(compiling, target, tier, case, pass_name):
    launches = compiling(record, target, case, tier, pass_name)
    loops = [loop_instructions(binary) for binary in {launch.binary for launch in launches}]
    assert any(loop["HMMA"] + loop["HGMMA"] for loop in loops)
    for loop in loops:  # a kernel at the register limit may keep a few addresses on the stack
        assert loop["LDL"] + loop["STL"] <= 0.02 * loop.total()


@slow
def test_float64_fits_the_smallest_shared_memory(compiling):
    case = Case("lswm", 2, 8, 100, torch.float64)
    (launch,) = compiling(record, "sm_89", case, "streamed", "forward")
    loop = loop_instructions(launch.binary)
    assert loop["DMMA"] + loop["DFMA"] > 0
    assert loop["HMMA"] == 0


@pytest.mark.parametrize(
    ("tier", "case", "pass_name"),
    [
        ("resident", Case("lstm", 2, 8, 64, BF16), "forward"),
        pytest.param("resident", Case("lswm", 2, 8, 64, FP16, **OPTIONS), "backward", marks=slow),
        pytest.param("step", Case("gru", 2, 64, 512, tf32=True), "backward", marks=slow),
    ],
)
def test_amd_matrix_cores(compiling, tier, case, pass_name):
    assembly = compiling(record, "gfx942", case, tier, pass_name)[-1].binary.amd_assembly
    assert "v_mfma" in assembly
    assert re.search(r"\.vgpr_spill_count: +0\n", assembly)

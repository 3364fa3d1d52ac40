"""Real compilation through NVRTC, its cache, and `python -m rnnfuse compile`."""

import os
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

pytest.importorskip("cuda.bindings")

from rnnfuse.backends import cuda
from rnnfuse.backends.cuda import compiler, driver
from rnnfuse.backends.cuda.device import CudaProgram
from rnnfuse.backends.cuda.offline import OfflineDevice
from rnnfuse.backends.cuda.step import StepKernel
from rnnfuse.backends.gpu.recurrence import Problem
from rnnfuse.cells import CELLS
from rnnfuse.cli import main

ROOT = Path(__file__).parents[2]
STORE = 'struct A { int* p; };\nextern "C" __global__ void f(A a) { *a.p = %d; }'
TINY = CudaProgram(STORE % 1, "f")


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("RNNFUSE_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def compilations(monkeypatch):
    seen, real = [], compiler._compile
    monkeypatch.setattr(compiler, "_compile", lambda *given: seen.append(given) or real(*given))
    return seen


def test_cache_is_keyed_by_source_architecture_headers_and_compiler(
    folder, compilations, monkeypatch
):
    first = compiler.compile_program(TINY, 90)
    assert compiler.compile_program(TINY, 90) == first
    assert first.image.startswith(b"\x7fELF")
    assert len(compilations) == 1
    compiler.compile_program(TINY, 80)
    compiler.compile_program(CudaProgram(STORE % 2, "f"), 90)
    monkeypatch.setattr(compiler, "_headers_digest", lambda: "edited")
    compiler.compile_program(TINY, 90)
    monkeypatch.setattr(compiler, "version", lambda: (99, 0))
    compiler.compile_program(TINY, 90)
    assert len(compilations) == 5
    assert [path.suffix for path in folder.iterdir()] == [".cubin"] * 5


@pytest.mark.parametrize("damage", ["empty", "cut", "flipped", "swapped"])
def test_a_damaged_cubin_is_compiled_again(folder, damage):
    good = compiler.compile_program(TINY, 90)
    stored = good.path.read_bytes()
    good.path.write_bytes(
        {
            "empty": b"",
            "cut": stored[:-9],
            "flipped": stored[:700] + bytes([stored[700] ^ 1]) + stored[701:],
            "swapped": compiler.compile_program(CudaProgram(STORE % 2, "f"), 90).path.read_bytes(),
        }[damage]
    )
    assert compiler.compile_program(TINY, 90) == good
    assert good.path.read_bytes() == stored


def test_an_unwritable_cache_does_no_harm(folder, capsys):
    folder.write_text("a file, which not even root can make a folder of")
    assert compiler.compile_program(TINY, 90).image.startswith(b"\x7fELF")
    assert main(["compile", "--arch", "sm_90", "--cell", "gru", "--hidden", "4096"]) == 1
    assert "cannot write" in capsys.readouterr().err


def test_writers_share_a_cache(folder):
    with ThreadPoolExecutor(6) as pool:
        cubins = set(pool.map(compiler.compile_program, [TINY] * 12, [90] * 12))
    assert [cubin.path for cubin in cubins] == list(folder.iterdir())
    mask = os.umask(0o022)
    os.umask(mask)
    assert cubins.pop().path.stat().st_mode & 0o777 == 0o666 & ~mask


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("int broken(", "expected"),
        ('extern "C" __global__ void g() {}', "no kernel named f"),
        ('extern "C" __global__ void f(int, int) {}', "one struct by value"),
    ],
)
def test_errors_name_their_cause(source, message):
    with pytest.raises(compiler.CompilationError, match=message):
        compiler.compile_program(CudaProgram(source, "f"), 90)


def test_a_compiler_that_never_returns_is_given_up_once(folder, monkeypatch, capsys):
    release, started = threading.Event(), []
    monkeypatch.setattr(
        compiler, "_compile", lambda *given: started.append(given) or release.wait()
    )
    monkeypatch.setattr(compiler, "LIMIT_SECONDS", 0.2)
    monkeypatch.setattr(compiler, "_given_up", set())
    try:
        for _ in range(2):
            with pytest.raises(compiler.CompilationError, match="did not finish f"):
                compiler.compile_programs([TINY], 90)
        assert len(started) == 1
        assert main(["compile", "--arch", "sm_90", "--cell", "gru", "--hidden", "4096"]) == 1
        assert "did not finish" in capsys.readouterr().err
    finally:
        release.set()


def test_local_memory_is_reported():
    source = """struct A { int* p; };
    extern "C" __global__ void f(A a) {
      int table[64];
      for (int k = 0; k < 64; ++k) table[a.p[k] & 63] = k;
      *a.p = table[*a.p & 63];
    }"""
    assert compiler.compile_program(CudaProgram(source, "f"), 90).stack_bytes == 256


@pytest.mark.slow
@pytest.mark.parametrize("cell", CELLS)
@pytest.mark.parametrize(
    ("arch", "dtype"),
    [(75, torch.float16), (80, torch.float64), (90, torch.bfloat16), (100, torch.float32)],
)
def test_step_tier_compiles_without_local_memory(cell, arch, dtype):
    problem = Problem(CELLS[cell], 100, 100, dtype, False, 8, 1, torch.device("cuda"))
    for program, _ in StepKernel(problem, OfflineDevice(arch)).programs().values():
        assert compiler.compile_program(program, arch).stack_bytes == 0


def test_compile_command_fills_the_cache(folder, compilations, capsys):
    command = ["compile", "--arch", "sm_90", "--cell", "gru", "--hidden", "24"]
    assert main(command) == 0
    headings, *rows, _ = (line.split() for line in capsys.readouterr().out.splitlines())
    assert {"tier", "registers", "shared", "spill"} <= set(headings)
    assert {(row[5], row[-4]) for row in rows} >= {
        (tier, mode) for tier in ("block", "step") for mode in ("inference", "forward", "backward")
    }
    assert len(list(folder.glob("*.cubin"))) == len(compilations)
    compilations.clear()
    assert main(command) == 0
    assert not compilations


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--arch sm_52 --hidden 8", "sm_75 or later"),
        ("--arch sm_999 --hidden 8", "cannot compile for sm_999"),
        ("--arch sm_75 --hidden 8", "sm_75 has no bfloat16"),
        ("--arch sm_90 --hidden 8 --cell lstm_proj", "--proj-size"),
    ],
)
def test_compile_command_refuses(arguments, message, capsys):
    assert main(["compile", *arguments.split()]) == 1
    assert message in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.skipif(not (shutil.which("nvcc") and shutil.which("cmake")), reason="needs nvcc")
def test_nvcc_target(tmp_path):
    (tmp_path / "CMakeLists.txt").write_text(
        "cmake_minimum_required(VERSION 3.24)\nproject(kernels NONE)\n"
        f"add_subdirectory({ROOT}/csrc/cuda cuda)\n"
    )
    choices = (
        f"Python_EXECUTABLE={sys.executable}",
        "RNNFUSE_CUDA_CELLS=gru",
        "RNNFUSE_CUDA_WIDTHS=24",
    )
    subprocess.run(["cmake", "-B", "build", *(f"-D{c}" for c in choices)], cwd=tmp_path, check=True)
    subprocess.run(
        ["timeout", "300", "cmake", "--build", "build", "-t", "cuda_kernels"],
        cwd=tmp_path,
        check=True,
    )
    sources = list((tmp_path / "build/cuda/kernels").glob("*.cu"))
    assert len(sources) > 2
    assert all(source.with_suffix(".cubin").stat().st_size for source in sources)


def test_precompile_makes_what_the_first_candidate_launches(folder, compilations, monkeypatch):
    monkeypatch.setattr(driver, "device_for", lambda _: OfflineDevice(75))
    problem = Problem(CELLS["gru"], 24, 24, torch.float32, False, 8, 1, torch.device("cuda"))
    cuda.precompile(problem)
    launched = {program for program, _ in cuda.candidates(problem)[0].programs().values()}
    assert {program for program, _ in compilations} == launched

"""Compiles the emulator and the kernels with g++, once for each distinct source."""

import ctypes
import functools
import hashlib
import os
import subprocess
import tempfile
from pathlib import Path

from rnnfuse import csrc

HERE = Path(__file__).parent
SHIPPED = Path(csrc.__file__).parent
CACHE = HERE.parents[1] / "build" / "emulator"

_COMMON = ("-std=c++17", "-fPIC", "-pipe", "-fno-strict-aliasing", "-ffp-contract=off")
# Fibers jump between stacks, which these two defences take for an attack.
_MACHINE = ("-O2", "-U_FORTIFY_SOURCE", "-fcf-protection=none")
# Every access to memory calls a hook in memory.cpp.
_KERNEL = (
    "-Og",
    "-fno-exceptions",
    "-fsanitize=kernel-address",
    "--param=asan-instrumentation-with-call-threshold=0",
    "--param=asan-stack=0",
    "--param=asan-globals=0",
)

_ENTRY = """
template <class Block>
static void enter(void (*kernel)(Block), const void* block) {{
  kernel(*static_cast<const Block*>(block));
}}
template <class Block>
static constexpr int size_of(void (*)(Block)) {{ return sizeof(Block); }}
extern "C" void emulated_entry(const void* block) {{ enter({entry}, block); }}
extern "C" int emulated_argument_bytes() {{ return size_of({entry}); }}
"""


class CompileError(RuntimeError):
    pass


def _compiler(arguments, source=""):
    done = subprocess.run(["g++", *arguments], input=source, capture_output=True, text=True)
    if done.returncode:
        raise CompileError(done.stderr)
    return done.stdout


def library(source, flags, includes=()):
    """The path of a shared library. Its key is the preprocessed text, so covers every header."""
    text = _compiler([*_COMMON, *flags, *(f"-I{i}" for i in includes), "-E", "-xc++", "-"], source)
    key = hashlib.sha256(repr((text, _COMMON, flags, _compiler(["--version"]))).encode())
    path = CACHE / f"{key.hexdigest()[:32]}.so"
    if not path.exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=CACHE) as folder:
            built = Path(folder) / path.name
            _compiler([*_COMMON, *flags, "-shared", "-o", built, "-xc++-cpp-output", "-"], text)
            os.replace(built, path)
    return str(path)


def including(folder):
    """One translation unit of all the folder's sources."""
    return "".join(f'#include "{path.name}"\n' for path in sorted(folder.glob("*.cpp")))


@functools.cache
def machine():
    loaded = ctypes.CDLL(library(including(HERE), _MACHINE, [HERE]), mode=ctypes.RTLD_GLOBAL)
    loaded.emulate.restype = ctypes.c_char_p
    return loaded


@functools.cache
def kernel(program, overlay=None):
    """Headers in `overlay` take the place of the shipped ones."""
    machine()
    source = '#include "cuda/ptx.h"\n' + program.source + _ENTRY.format(entry=program.entry)
    includes = [*([overlay] if overlay else []), HERE / "include", HERE, SHIPPED]
    return ctypes.CDLL(library(source, _KERNEL, includes))


def overlay(folder, header, right, wrong):
    """Fills `folder` with a copy of a header in which the one `right` has become `wrong`."""
    model = HERE / "include" / header
    text = (model if model.exists() else SHIPPED / header).read_text()
    assert text.count(right) == 1
    (folder / header).parent.mkdir(parents=True)
    (folder / header).write_text(text.replace(right, wrong))
    return folder

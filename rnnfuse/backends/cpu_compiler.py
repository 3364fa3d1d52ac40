"""Compiles the C++ that `scan` generates with the system's compiler, caches it, and loads it.

`load` takes a generated cell, whose stages the extension's time loops call through a `StageTable`
of `csrc/cpu/stages.h`. `load_unit` takes a whole source file, such as that of loop nests.
"""

import os
import platform
import shlex
import subprocess
import tempfile
from functools import cache
from importlib import resources
from pathlib import Path

import torch

from rnnfuse import _cpu, disk_cache, system
from rnnfuse.layer import BackendUnavailable

_OPTIONS = "-std=c++17 -O2 -shared -fPIC -fvisibility=hidden -w"
_ARITHMETIC = "-ffp-contract=fast -fno-math-errno -fno-trapping-math -ftree-vectorize"
_FEATURES = {
    "avx2": "-mavx2 -mfma -mtune=skylake",
    "avx512": "-mavx512f -mavx512dq -mfma -mtune=skylake-avx512 -mprefer-vector-width=512",
}
_TYPES = {torch.float32: "float", torch.float64: "double"}

_UNIT = """\
#include "cpu/functions.h"
#include "cpu/stages.h"
{cell}
static_assert(rnnfuse::kVectorBytes == {vector_bytes});
extern "C" __attribute__((visibility("default"))) const void* const program =
    &rnnfuse::kStageTable<{stored}, rnnfuse::Generated>;
"""


def load(cell: str, dtype: torch.dtype, isa: str) -> int:
    """The address of the `StageTable` for this cell's source. It stays loaded."""
    source = _UNIT.format(cell=cell, vector_bytes=_cpu.vector_bytes[isa], stored=_TYPES[dtype])
    return load_unit(source, isa)


@cache
def load_unit(source: str, isa: str) -> int:
    """The value of the pointer `program` in this translation unit."""
    options = f"{_OPTIONS} {_ARITHMETIC} {_FEATURES.get(isa, '')} -DRNNFUSE_ISA={isa}".split()
    key = disk_cache.digest(
        source, options, _headers_digest(), platform.machine(), platform.libc_ver()
    )
    name = f"step-{isa}-{key}"
    try:
        if disk_cache.read(name):
            return _open(disk_cache.folder() / name)
        with tempfile.TemporaryDirectory() as folder:
            built = Path(folder, name)
            _compile(source, options, built)
            disk_cache.write(name, built.read_bytes())
            return _open(disk_cache.folder() / name if disk_cache.read(name) else built)
    except OSError as error:
        raise BackendUnavailable(f"its kernel could not be loaded: {error}") from None


def _compile(source: str, options: list[str], into: Path) -> None:
    compiler = shlex.split(os.environ.get("CXX") or "c++")
    command = [*compiler, *options, f"-I{_headers()}", "-xc++", "-", "-o", str(into)]
    try:
        done = subprocess.run(command, input=source, capture_output=True, text=True)
    except OSError:
        raise BackendUnavailable(
            f"no C++ compiler was found as `{compiler[0]}`: install one, or set CXX"
        ) from None
    if done.returncode:
        raise BackendUnavailable(f"`{compiler[0]}` failed: {done.stderr[:2000]}")


def _open(path: Path) -> int:
    return system.exported_pointer(path, "program")


def _headers() -> Path:
    return Path(str(resources.files("rnnfuse.csrc")))


@cache
def _headers_digest() -> str:
    paths = sorted(
        path for folder in ("cells", "cpu") for path in (_headers() / folder).glob("*.h")
    )
    return disk_cache.digest([path.read_bytes() for path in paths])

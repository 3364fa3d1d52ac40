"""From a `CudaProgram` to a cubin, through NVRTC and the disk cache, with no GPU or toolkit."""

import json
import re
from collections.abc import Iterable
from concurrent import futures
from functools import cache, partial
from importlib import resources
from pathlib import Path
from typing import Any, NamedTuple

from cuda.bindings import nvrtc

from rnnfuse import disk_cache
from rnnfuse.backends.cuda.device import CudaProgram
from rnnfuse.backends.gpu import threads
from rnnfuse.layer import BackendUnavailable

OLDEST_ARCH = 75  # the first with a hardware tanh
LIMIT_SECONDS = 120.0  # for one kernel, which normally takes a second or two

_given_up: set[str] = set()


class CompilationError(RuntimeError):
    pass


class Cubin(NamedTuple):
    image: bytes
    name: str  # of its file in the cache
    registers: int
    spill_bytes: int  # stored and loaded
    stack_bytes: int  # local memory, spills included
    parameter_bytes: int

    @property
    def path(self) -> Path:
        return disk_cache.folder() / self.name


def version() -> tuple[int, int]:
    _, major, minor = nvrtc.nvrtcVersion()
    return major, minor


def require_arch(arch: int) -> None:
    if arch < OLDEST_ARCH:
        raise BackendUnavailable(f"the CUDA kernels need sm_{OLDEST_ARCH} or later, not sm_{arch}")
    if arch not in _call("nvrtcGetSupportedArchs"):
        major, minor = version()
        raise BackendUnavailable(f"NVRTC {major}.{minor} cannot compile for sm_{arch}")


def compile_program(program: CudaProgram, arch: int) -> Cubin:
    options: tuple[str, ...] = (
        f"--gpu-architecture=sm_{arch}{'a' if arch == 90 else ''}",
        "--std=c++17",
        "--device-as-default-execution-space",  # the cells' constexpr tables carry no annotation
        "--ptxas-options=--verbose",
    )
    if version() >= (12, 9):  # a hit in the driver's own cache would come without that report
        options += ("--no-cache",)
    key = disk_cache.digest(program, options, version(), _headers_digest())
    name = f"{program.entry}-sm_{arch}-{key}.cubin"
    # The report follows the image, where ELF readers do not look.
    if stored := disk_cache.read(name):
        image, _, report = stored.rpartition(b"\n")
        return Cubin(image, name, *json.loads(report))
    image, usage = _compile_in_time(name, program, options)
    disk_cache.write(name, image + b"\n" + json.dumps(usage).encode())
    return Cubin(image, name, *usage)


def compile_programs(programs: Iterable[CudaProgram], arch: int) -> dict[CudaProgram, Cubin]:
    """Side by side: NVRTC runs without the interpreter's lock."""
    distinct = list(dict.fromkeys(programs))
    with futures.ThreadPoolExecutor() as pool:
        cubins = pool.map(compile_program, distinct, [arch] * len(distinct))
        return dict(zip(distinct, cubins, strict=True))


@cache
def _headers() -> dict[bytes, bytes]:
    """Read once, so that what is compiled is what was hashed."""
    root = Path(str(resources.files("rnnfuse.csrc")))
    paths = sorted(path for folder in ("cells", "cuda") for path in (root / folder).rglob("*.h"))
    return {path.relative_to(root).as_posix().encode(): path.read_bytes() for path in paths}


@cache
def _headers_digest() -> str:
    return disk_cache.digest(_headers())


def _compile_in_time(
    name: str, program: CudaProgram, options: tuple[str, ...]
) -> tuple[bytes, list[int]]:
    """An optimiser that spins cannot be stopped, so it is left behind, and not started again."""
    if name not in _given_up:
        outcome = threads.start("rnnfuse-compiler", partial(_compile, program, options))
        if futures.wait([outcome], LIMIT_SECONDS).done:
            return outcome.result()
        _given_up.add(name)
    raise CompilationError(f"NVRTC did not finish {program.entry} in {LIMIT_SECONDS:g} s")


def _compile(program: CudaProgram, options: tuple[str, ...]) -> tuple[bytes, list[int]]:
    headers = _headers()
    unit = _call(
        "nvrtcCreateProgram",
        program.source.encode(),
        f"{program.entry}.cu".encode(),
        len(headers),
        list(headers.values()),
        list(headers),
    )
    try:
        (status,) = nvrtc.nvrtcCompileProgram(unit, len(options), [o.encode() for o in options])
        log = _output(unit, "ProgramLog").decode().rstrip("\0")
        if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            raise CompilationError(f"{program.entry}: {status.name}\n{log}")
        image, ptx = _output(unit, "CUBIN"), _output(unit, "PTX").decode()
    finally:
        nvrtc.nvrtcDestroyProgram(unit)
    return image, [*_resources(program.entry, log), _parameter_bytes(program.entry, ptx)]


def _resources(entry: str, log: str) -> tuple[int, int, int]:
    found = re.search(
        rf"Function properties for {entry}\s.*?(\d+) bytes stack frame, (\d+) bytes spill stores, "
        r"(\d+) bytes spill loads.*?Used (\d+) registers",
        log,
        re.DOTALL,
    )
    if not found:
        raise CompilationError(f"the compiler reported no kernel named {entry}\n{log}")
    stack, stores, loads, registers = map(int, found.groups())
    return registers, stores + loads, stack


def _parameter_bytes(entry: str, ptx: str) -> int:
    found = re.search(rf"\.entry {entry}\(\s*\.param [^,)]*\[(\d+)\]\s*\)", ptx)
    if not found:
        raise CompilationError(f"{entry} must take one struct by value")
    return int(found[1])


def _output(unit: nvrtc.nvrtcProgram, artifact: str) -> bytes:
    buffer = bytearray(_call(f"nvrtcGet{artifact}Size", unit))
    _call(f"nvrtcGet{artifact}", unit, buffer)
    return bytes(buffer)


def _call(function: str, *arguments: object) -> Any:
    status, *results = getattr(nvrtc, function)(*arguments)
    if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
        raise CompilationError(f"{function} failed with {status.name}")
    return results[0] if results else None

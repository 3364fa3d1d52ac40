"""From a Triton kernel and its arguments to a command of a command list.

Kernels are compiled ahead of their tensors, for a signature that holds at every call. On NVIDIA's
GPUs they are then loaded and launched like the CUDA ones, so Triton's own driver is never set up.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, CompiledKernel

from rnnfuse.backends.gpu.commands import Address, Argument, Loaded, Run, Variables
from rnnfuse.backends.gpu.replay import memory_at, word_of
from rnnfuse.backends.triton.target import Target
from rnnfuse.triton_kernels.language import INTERPRETED

_POINTERS = {
    torch.float16: "*fp16",
    torch.bfloat16: "*bf16",
    torch.float32: "*fp32",
    torch.float64: "*fp64",
    torch.int64: "*i64",
    torch.uint8: "*u8",
}
# Triton appends parameters of its own: two pointers to scratch memory, which these kernels lack.
# The driver reads only as many as there are.
_APPENDED = (None,) * 4

Tree = tuple[object, ...]  # nested tuples, as Triton takes a kernel's arguments
Path = tuple[int, ...]  # the place of a leaf in one


class Entry(NamedTuple):
    """A kernel's function, and how it is compiled."""

    function: triton.JITFunction
    device: torch.device
    alignment: Callable[[torch.dtype], int]  # in bytes, of each floating-point tensor
    fuses_multiply_add: bool


def command(
    entry: Entry,
    target: Target,
    grid: tuple[int, int, int],
    warps: int,
    arguments: Tree,
    constants: tuple[object, ...],
) -> Run:
    """`arguments` are a command's, in tuples. `constants` are the kernel's last ones."""
    words = [leaf for _, leaf in _leaves(arguments) if leaf is not None]
    if INTERPRETED:

        def interpret(_: Sequence[Argument], variables: Variables) -> None:
            def resolve(leaf: Argument) -> torch.Tensor | int:
                if isinstance(leaf, Address):
                    return memory_at(leaf, variables)
                return word_of(leaf, variables)

            with np.errstate(all="ignore"):  # NumPy would warn of an exponential that overflows
                entry.function[grid](*_mapped(resolve, arguments), *constants)

        return Run(interpret, words)

    compiled = compile_for(entry, target, warps, arguments, constants)
    if target.nvidia:
        from rnnfuse.backends.gpu import nvidia

        gpu, threads = entry.device.index or 0, warps * target.warp_size
        config = nvidia.launch_config(grid, threads, compiled.metadata.shared)
        return Run(Loaded(gpu, _load(gpu, compiled), config), [*words, *_APPENDED])

    def launch(_: Sequence[Argument], variables: Variables) -> None:
        compiled[grid](*_mapped(lambda leaf: word_of(leaf, variables), arguments), *constants)

    return Run(launch, words)


def compile_for(
    entry: Entry,
    target: Target,
    warps: int,
    arguments: Tree,
    constants: tuple[object, ...],
) -> CompiledKernel:
    types = _mapped(
        lambda leaf: _POINTERS[leaf.dtype] if isinstance(leaf, Address) else "i32",
        arguments,
        absent="constexpr",
    )
    alignments = tuple(
        (path, entry.alignment(leaf.dtype))
        for path, leaf in _leaves(arguments)
        if isinstance(leaf, Address) and leaf.dtype.is_floating_point
    )
    options = entry.fuses_multiply_add, entry.function
    return _compile(entry.device, target, warps, types, alignments, constants, *options)


@cache
def _compile(
    device: torch.device,  # Triton loads a compiled kernel for one GPU only
    target: Target,
    warps: int,
    types: Tree,
    alignments: tuple[tuple[Path, int], ...],
    constants: tuple[object, ...],
    fuses_multiply_add: bool,
    function: triton.JITFunction,
) -> CompiledKernel:
    signature = (*types, *["constexpr"] * len(constants))
    known: dict[Path, object] = {
        path: None for path, type_name in _leaves(types) if type_name == "constexpr"
    }
    known |= {(index,): value for index, value in enumerate(constants, len(types))}
    source = ASTSource(
        function,
        dict(zip(function.arg_names, signature, strict=True)),
        known,
        {path: [["tt.divisibility", size]] for path, size in alignments},
    )
    # A loop asks for its own stages.
    options = {"num_warps": warps, "num_stages": 1, "enable_fp_fusion": fuses_multiply_add}
    gpu = GPUTarget(target.backend, target.arch, target.warp_size)
    compiled = triton.compile(source, gpu, options)
    metadata = compiled.metadata
    if metadata.shared > target.shared_bytes:
        raise triton.OutOfResources(metadata.shared, target.shared_bytes, "shared memory")
    if any(getattr(metadata, f"{use}_scratch_size", 0) for use in ("global", "profile")):
        raise RuntimeError("Triton wants scratch memory for this kernel, and is given none")
    return compiled


@cache
def _load(gpu: int, compiled: CompiledKernel) -> int:
    from rnnfuse.backends.gpu import nvidia

    return int(nvidia.load(gpu, compiled.kernel, compiled.name))


def _leaves(tree: object, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    if isinstance(tree, tuple):
        for index, branch in enumerate(tree):
            yield from _leaves(branch, (*path, index))
    else:
        yield path, tree


def _mapped(convert: Callable[[Argument], object], tree: Any, absent: str | None = None) -> Any:
    if not isinstance(tree, tuple):
        return absent if tree is None else convert(tree)
    return getattr(tree, "_make", tuple)([_mapped(convert, branch, absent) for branch in tree])

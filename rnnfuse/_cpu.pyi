from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

layouts: dict[str, dict[str, Any]]
limits: dict[str, int]
vector_bytes: dict[str, int]  # of each instruction set that this processor has, best first
fused_dots: dict[str, str]  # the int8 dot product that this processor adds to one of them
bfloat_dots: list[str]  # those that multiply bfloat16 faster than float32 here

class PooledBlock:
    def __init__(self, size: int) -> None: ...

class TensorReader:
    def __init__(
        self, plain_types: tuple[type, ...], is_zero: Callable[..., bool], quantised_type: type
    ) -> None: ...
    def describer(self) -> Callable[[Sequence[object], int], bytes | None]: ...

class PreparedLayer:
    def __init__(
        self,
        reader: TensorReader,
        spec: object,
        *,
        cell: int,
        generated: int,
        dtype: int,
        input_matrix: int,
        matrices: int,
        fused_dot: bool,
        tape_width: int,
        instruction_set: int,
        division: tuple[int, int, int, int] | None,
        interceptor: Callable[[bytes, list[object]], None] | None,
    ) -> None: ...
    def forward_pass(self) -> Callable[..., Sequence[Tensor]]: ...
    def backward_pass(self) -> Callable[..., Sequence[Tensor | None]]: ...
    def divide(self, threads: int, steps: int, rows: int) -> tuple[int, int, int, int]: ...

class CommandList:
    def __init__(
        self,
        reader: TensorReader,
        *,
        gpu: int,
        context: int,
        functions: Sequence[int],
        hooks: Sequence[Callable[..., object] | None],
        math_mode: int,
        sections: Sequence[tuple[bool, Sequence[tuple[int, Sequence[tuple[int, int]]]]]],
        alignments: Sequence[tuple[int, int]],
        owner: object,
    ) -> None: ...
    def runner(self) -> Callable[[list[Tensor | int | None]], bool]: ...

def prefer_huge_pages(address: int, size: int) -> None: ...
def exercise(instruction_set: int, dtype: int, matrices: int, fused_dot: bool) -> int: ...
def run_nests(
    passes: int,
    number: int,
    steps: int,
    segments: int,
    reverse: bool,
    tasks: int,
    group: int,
    threads: int,
    torch_threads: int,
    sizes: Sequence[int],
    tensors: Sequence[tuple[int, int, bool]],
    saved: int,
    scratch_bytes: int,
    /,
) -> bool: ...
def release_memory() -> None: ...

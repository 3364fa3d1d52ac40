"""cuBLAS products whose precision is an argument.

PyTorch's products take theirs from a switch that all threads share. These go through the library
that PyTorch loaded and the calling thread's own handle. PyTorch sets that handle's stream and
math mode each time it hands it out, so the mode set here does not outlast the call. The workspace
is PyTorch's for that stream up to torch 2.14, and cuBLAS's own in later ones.
"""

import ctypes
from ctypes import c_int, c_longlong, c_void_p
from functools import cache

import torch

from rnnfuse import system
from rnnfuse.backends.gpu.commands import Argument, Gemm, Matrix

# From library_types.h and cublas_api.h.
DATA_TYPES = {torch.float32: 0, torch.float64: 1, torch.float16: 2, torch.bfloat16: 14}
COMPUTE_32F, COMPUTE_64F, COMPUTE_32F_FAST_TF32 = 68, 70, 77
MATH_DISALLOW_REDUCED_PRECISION_REDUCTION = 16
GEMM_DEFAULT = -1

GEMM, SET_MATH = "cublasGemmStridedBatchedEx", "cublasSetMathMode"
MAX_SIZE = 2**31 - 1
_ALLOC_FAILED = 3

_MATRIX = (c_void_p, c_int, c_int, c_longlong)  # address, type, leading and batch stride
SIGNATURES = {
    SET_MATH: (c_void_p, c_int),
    GEMM: (
        *(c_void_p, c_int, c_int, c_int, c_int, c_int),  # handle, two transposes, m, n, k
        *(c_void_p, *_MATRIX, *_MATRIX, c_void_p, *_MATRIX),  # alpha, A, B, beta, C
        *(c_int, c_int, c_int),  # batch count, compute type, algorithm
    ),
}

# Zero and one, which cuBLAS takes by address.
_FLOATS = (ctypes.c_float(0), ctypes.c_float(1))
_DOUBLES = (ctypes.c_double(0), ctypes.c_double(1))


@cache
def _library() -> ctypes.CDLL:
    return system.library("cublas", str(torch.version.cuda).partition(".")[0])


def address_of(function: str) -> int:
    return ctypes.cast(getattr(_library(), function), c_void_p).value or 0


def check(function: str, status: int) -> None:
    if status == _ALLOC_FAILED:
        raise torch.OutOfMemoryError(f"cuBLAS ran out of memory in {function}")
    if status:
        raise RuntimeError(f"{function} failed with cuBLAS status {status}")


def arguments(product: Gemm, tf32: bool) -> tuple[Argument, ...]:
    """Those of `GEMM` that follow the handle."""
    a, b, out, m, k, n, accumulate, stack = product
    sizes = m, k, n, a.leading, b.leading, out.leading
    if any(isinstance(size, int) and size > MAX_SIZE for size in sizes):
        raise ValueError(f"cuBLAS takes sizes below 2^31, not those of {product}")
    dtype = a.start.dtype
    compute = COMPUTE_32F_FAST_TF32 if tf32 and dtype == torch.float32 else COMPUTE_32F
    scalars = _DOUBLES if dtype == torch.float64 else _FLOATS
    # cuBLAS is column-major, so it is asked for the transpose, b^T a^T.
    return (
        *(b.transposed, a.transposed, n, m, k),
        *(ctypes.addressof(scalars[1]), *_matrix(b), *_matrix(a)),
        *(ctypes.addressof(scalars[accumulate]), *_matrix(out)),
        *(stack, COMPUTE_64F if dtype == torch.float64 else compute, GEMM_DEFAULT),
    )


def _matrix(matrix: Matrix) -> tuple[Argument, ...]:
    return matrix.start, DATA_TYPES[matrix.start.dtype], matrix.leading, matrix.stride

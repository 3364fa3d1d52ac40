"""cuBLAS's batched matmul, on the CPU. Matrices are column-major."""

import ctypes
from typing import NamedTuple

import torch

from tests.simulated_gpu import device
from tests.simulated_gpu.bridge import Refusal, native, serves

# From library_types.h and cublas_api.h.
CUDA_R_32F, CUDA_R_64F, CUDA_R_16F, CUDA_R_16BF = 0, 1, 2, 14
CUBLAS_COMPUTE_32F, CUBLAS_COMPUTE_64F, CUBLAS_COMPUTE_32F_FAST_TF32 = 68, 70, 77
CUBLAS_TF32_TENSOR_OP_MATH = 3
CUBLAS_STATUS_INVALID_VALUE, CUBLAS_STATUS_EXECUTION_FAILED = 7, 13
CUBLAS_STATUS_NOT_SUPPORTED = 15

_DTYPES = {
    CUDA_R_32F: torch.float32,
    CUDA_R_64F: torch.float64,
    CUDA_R_16F: torch.float16,
    CUDA_R_16BF: torch.bfloat16,
}


class Gemm(NamedTuple):
    compute: int
    math: int
    count: int
    m: int
    n: int
    k: int


class Matrices(NamedTuple):
    address: int
    data_type: int
    leading: int
    stride: int
    count: int
    rows: int
    columns: int

    @property
    def dtype(self):
        return _DTYPES[self.data_type]

    @property
    def elements(self):
        if not (self.count and self.rows and self.columns):
            return 0
        return (self.count - 1) * self.stride + (self.columns - 1) * self.leading + self.rows

    def view(self):
        flat = device.tensor_at(self.address, self.dtype, self.elements)
        shape = self.count, self.rows, self.columns
        return flat.as_strided(shape, (self.stride, 1, self.leading))


@serves("cublasGemmStridedBatchedEx")
def _gemm(stream, math, compute, count, m, n, k, alpha, beta, transpose_a, transpose_b, *matrices):
    a = Matrices(*matrices[0:4], count, *((k, m) if transpose_a else (m, k)))
    b = Matrices(*matrices[4:8], count, *((n, k) if transpose_b else (k, n)))
    c = Matrices(*matrices[8:12], count, m, n)
    _check(compute, a, b, c)
    scalar = ctypes.c_double if compute == CUBLAS_COMPUTE_64F else ctypes.c_float
    alpha, beta = scalar.from_address(alpha).value, scalar.from_address(beta).value
    tf32 = a.dtype == torch.float32 and (
        compute == CUBLAS_COMPUTE_32F_FAST_TF32 or math == CUBLAS_TF32_TENSOR_OP_MATH
    )

    def multiply():
        left = a.view().mT if transpose_a else a.view()
        right = b.view().mT if transpose_b else b.view()
        if tf32:
            left, right = device.round_to_tf32(left), device.round_to_tf32(right)
        out = c.view()
        out.copy_(out.double().baddbmm(left.double(), right.double(), beta=beta, alpha=alpha))

    try:
        device.submit("cublas/gemm", stream, multiply, Gemm(compute, math, count, m, n, k))
    except Refusal:
        raise Refusal(CUBLAS_STATUS_EXECUTION_FAILED) from None


def _check(compute, a, b, c):
    """The types are those in the table of cublasGemmStridedBatchedEx that rnnfuse may use."""
    inputs_of = {
        CUBLAS_COMPUTE_32F: (torch.float16, torch.bfloat16, torch.float32),
        CUBLAS_COMPUTE_32F_FAST_TF32: (torch.float32,),
        CUBLAS_COMPUTE_64F: (torch.float64,),
    }
    outputs = a.dtype, torch.promote_types(a.dtype, torch.float32)
    if a.dtype not in inputs_of.get(compute, ()) or b.dtype != a.dtype or c.dtype not in outputs:
        raise Refusal(CUBLAS_STATUS_NOT_SUPPORTED)
    gpu = native.simulated_context_device()
    for matrices in (a, b, c):
        if matrices.leading < max(1, matrices.rows):
            raise Refusal(CUBLAS_STATUS_INVALID_VALUE)
        if matrices.elements * matrices.dtype.itemsize > device.bytes_from(matrices.address, gpu):
            raise Refusal(CUBLAS_STATUS_EXECUTION_FAILED)

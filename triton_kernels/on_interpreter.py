"""The primitives of `language.py`, for Triton's interpreter.

It has no libdevice and no inline assembly. It keeps bfloat16 as integers, which its `tl.dot`
multiplies as such, and it truncates when it converts to bfloat16. `tl.sum` and `tl.max` work
in it only if it was switched on before anything, even torch, imported Triton.
"""

from collections.abc import Callable

import numpy as np
import torch
import triton.language as tl
from triton.runtime.interpreter import TensorHandle

from rnnfuse.triton_kernels.spec import Spec


def convert(x: tl.tensor, dtype: tl.dtype) -> tl.tensor:
    if x.dtype == tl.bfloat16 and dtype == tl.float32:
        return _tensor((x.handle.data.astype(np.uint32) << 16).view(np.float32), dtype)
    if x.dtype == tl.float32 and dtype == tl.bfloat16:
        rounded = torch.tensor(x.handle.data, device="cpu").bfloat16()
        return _tensor(rounded.view(torch.uint16).numpy(), dtype)
    return x.to(dtype)


class _Library:
    """The functions of libdevice that PyTorch has too."""

    def __getattr__(self, name: str) -> Callable[..., tl.tensor]:
        function = getattr(torch, "round" if name == "rint" else name)

        def call(*args: tl.tensor) -> tl.tensor:
            tensors = (torch.tensor(x.handle.data, device="cpu") for x in args)
            return _tensor(function(*tensors).numpy(), args[0].dtype)

        return call


library = _Library()


def divide(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return a / b


def dot(a: tl.tensor, b: tl.tensor, total: tl.tensor, S: Spec) -> tl.tensor:
    a, b = convert(a, S.carried), convert(b, S.carried)
    if S.tf32:  # tensor cores ignore the low bits
        a, b = (_tensor(_ten_bits(x.handle.data), x.dtype) for x in (a, b))
    return tl.dot(a, b, total, input_precision="ieee", out_dtype=S.carried)


def exp(x: tl.tensor) -> tl.tensor:
    return tl.exp(x)


def hardware_reciprocal(x: tl.tensor) -> tl.tensor:
    return 1 / x


def hardware_tanh(x: tl.tensor) -> tl.tensor:
    """Off by up to 2^-17, as hardware is; near zero by 2^-11 of the result, as PTX allows."""
    exact = np.tanh(x.handle.data)
    rounded = np.where(abs(exact) < 2**-6, exact.astype(np.float16), np.rint(exact * 2**16) / 2**16)
    return _tensor(rounded.astype(np.float32), x.dtype)


def once() -> int:
    return 1


def precise_tanh(x: tl.tensor) -> tl.tensor:
    return _tensor(np.tanh(x.handle.data), x.dtype)


def prefetch_to_l2(pointers: tl.tensor) -> None:
    tl.load(pointers)


def trip_count(x: tl.tensor) -> int:
    """For `range`, which Triton 3.6 cannot give a tensor under a recent NumPy."""
    return int(x.handle.data.item())


def largest(x: tl.tensor) -> tl.tensor:
    return tl.tensor(TensorHandle(x.handle.data.max().reshape(1), x.dtype), x.dtype)


def max_over(x: tl.tensor, axis: int) -> tl.tensor:
    return _tensor(np.fmax.reduce(x.handle.data, axis, keepdims=True), x.dtype)


def sum_over(x: tl.tensor, axis: int) -> tl.tensor:
    return _tensor(x.handle.data.sum(axis, keepdims=True), x.dtype)


def _ten_bits(data: np.ndarray) -> np.ndarray:
    return (data.view(np.int32) & ~0x1FFF).view(np.float32)


def _tensor(data: np.ndarray, dtype: tl.dtype) -> tl.tensor:
    return tl.tensor(TensorHandle(data, dtype), tl.block_type(dtype, list(data.shape)))

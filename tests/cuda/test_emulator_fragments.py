"""The emulator's `mma` against the fragment layouts of NVIDIA's CuTe, so that kernels and emulator
cannot share a mistake. Needs `pip install --no-deps nvidia-cutlass`, of which it reads one header.
"""

import ast
import ctypes
import re
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch

from rnnfuse.backends.cuda.device import CudaProgram, LaunchShape
from tests.emulator import EmulatedDevice

pycute = pytest.importorskip("pycute")

_PROGRAM = CudaProgram(
    """
using namespace rnnfuse::ptx;
struct Fragments { float (*d)[4]; unsigned (*a)[4]; unsigned (*b)[2]; long long format; };
extern "C" __global__ void multiply(Fragments f) {
  int lane = thread_index();
  (f.format == 0 ? mma_f16 : f.format == 1 ? mma_bf16 : mma_tf32)(f.d[lane], f.a[lane], f.b[lane]);
}
""",
    "multiply",
)
_ATOMS = {
    torch.float16: "SM80_16x8x16_F32F16F16F32_TN",
    torch.bfloat16: "SM80_16x8x16_F32BF16BF16F32_TN",
    torch.float32: "SM80_16x8x8_F32TF32TF32F32_TN",
}


class Fragments(ctypes.Structure):
    _fields_ = (*((name, ctypes.c_void_p) for name in "dab"), ("format", ctypes.c_int64))


def cute_layout(atom, operand):
    """From (lane, value) to an index into the column-major matrix."""
    package = Path(find_spec("cutlass_library").origin).parent
    header = (package / "source/include/cute/atom/mma_traits_sm80.hpp").read_text()
    traits = header[header.index(f"struct MMA_Traits<{atom}>") :]
    if base := re.match(r"\S+ \S+\s+: MMA_Traits<(\w+)>", traits):
        return cute_layout(base[1], operand)
    text = re.search(rf"using {operand}Layout = (.*?);", traits, re.DOTALL)[1]
    if text.isidentifier():
        text = re.search(rf"using {text}\s+= (.*?);", header, re.DOTALL)[1]
    tuples = re.sub(r"[A-Za-z_\s]", "", text).translate(str.maketrans("<>", "()"))
    return pycute.Layout(*ast.literal_eval(tuples))


def fragments(matrix, layout):
    values = range(matrix.numel() // 32)
    return matrix.t().flatten()[torch.tensor([[layout(t, v) for v in values] for t in range(32)])]


@pytest.mark.parametrize("dtype", _ATOMS, ids=str)
def test_mma_takes_its_operands_where_cute_puts_them(dtype):
    depth = 32 // dtype.itemsize
    a, b, c = (torch.randint(-9, 10, shape).float() for shape in [(16, depth), (8, depth), (16, 8)])
    of_a, of_b, of_c = (cute_layout(_ATOMS[dtype], operand) for operand in "ABC")
    tensors = [fragments(c, of_c), fragments(a.to(dtype), of_a), fragments(b.to(dtype), of_b)]
    arguments = Fragments(*(tensor.data_ptr() for tensor in tensors), list(_ATOMS).index(dtype))
    arguments.tensors = tensors
    EmulatedDevice().launch(_PROGRAM, LaunchShape((1, 1, 1), 32), arguments)
    assert torch.equal(tensors[0], fragments(a @ b.t() + c, of_c))

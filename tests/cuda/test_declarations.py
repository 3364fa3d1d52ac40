"""What Python declares of NVIDIA's libraries, in rnnfuse and in the simulated GPU, against their
headers. The stub library's C++ is compiled against those."""

import ctypes
import re
from importlib import import_module

import pytest
import torch

pytest.importorskip("cuda.bindings")

from rnnfuse.backends.gpu import cublas, native
from tests.simulated_gpu import launcher


def header(package, name):
    return re.sub(r"/\*.*?\*/", "", launcher.header(package, name).read_text(), flags=re.DOTALL)


def enumerators(*texts):
    pairs = re.findall(r"(\w+) *= *(-?\d+)", "".join(texts))
    return {name: int(value) for name, value in pairs}


def test_the_native_loop_names_the_current_version_of_each_driver_function():
    api = header("nvidia-cuda-runtime", "cuda.h")
    for name in set(native._FUNCTIONS) - set(cublas.SIGNATURES):
        plain = name.removesuffix("_v2")
        renamed = re.search(rf"#define {plain} +(?:\w+\()?(\w+)", api)
        assert (renamed[1] if renamed else plain) == name
        assert f"CUDAAPI {plain}(" in api


def test_cublas_declarations_match_nvidias_headers():
    api = header("nvidia-cublas", "cublas_api.h")
    values = enumerators(api, header("nvidia-cuda-runtime", "library_types.h"))
    for name in dir(cublas):
        if name.startswith(("COMPUTE_", "MATH_", "GEMM_")):
            assert getattr(cublas, name) == values[f"CUBLAS_{name}"]
    assert (values["CUBLAS_OP_N"], values["CUBLAS_OP_T"]) == (False, True)
    names = {
        torch.float32: "32F",
        torch.float64: "64F",
        torch.float16: "16F",
        torch.bfloat16: "16BF",
    }
    assert {dtype: values[f"CUDA_R_{name}"] for dtype, name in names.items()} == cublas.DATA_TYPES

    def c_type(parameter):
        if re.search(r"\*|Handle_t", parameter):
            return ctypes.c_void_p
        return ctypes.c_longlong if "long long" in parameter else ctypes.c_int

    for name, signature in cublas.SIGNATURES.items():
        parameters = re.search(rf"CUBLASWINAPI\s+{name}\((.*?)\)", api, re.DOTALL)[1]
        assert tuple(map(c_type, parameters.split(","))) == signature


@pytest.mark.simulated_gpu
@pytest.mark.parametrize("module", ["bridge", "cublas", "cudnn", "device", "kernels"])
def test_the_simulated_gpus_constants_match_nvidias_headers(module):
    values = enumerators(
        header("nvidia-cuda-runtime", "cuda.h"),
        header("nvidia-cuda-runtime", "library_types.h"),
        header("nvidia-cublas", "cublas_api.h"),
        header("nvidia-cudnn-cu13", "cudnn_graph.h"),
        header("nvidia-cudnn-cu13", "cudnn_adv.h"),
    )
    declared = vars(import_module(f"tests.simulated_gpu.{module}"))
    ours = {name: declared[name] for name in declared if re.match("CU(DA|BLAS|DNN)_", name)}
    assert ours
    assert ours == {name: values[name] for name in ours}

"""Builds the stub library, and the environment of a process that runs on it."""

import functools
import os
from importlib import metadata
from pathlib import Path

from tests.emulator import build
from tests.simulated_gpu import is_active

HERE = Path(__file__).parent
# Under the driver's name, the library is also what `dlopen("libcuda.so.1")` finds.
_FLAGS = ("-O1", "-Wl,-soname,libcuda.so.1", "-Wl,-Bsymbolic")


def header(package, name):
    """The path of a header in one of the wheels that PyTorch installs."""
    (path,) = (file for file in metadata.files(package) if file.match(name))
    return Path(path.locate())


@functools.cache
def library():
    includes = [
        HERE / "native",
        header("nvidia-cuda-runtime", "cuda_runtime_api.h").parent,
        header("nvidia-cublas", "cublas_api.h").parent,
        header("nvidia-cudnn-cu13", "cudnn.h").parent,
        # The runtime's wheel leaves out the compiler's headers, and Triton's has them.
        header("triton", "crt/host_defines.h").parents[1],
    ]
    return build.library(build.including(HERE / "native"), _FLAGS, includes)


def environment():
    """This process's variables, with those that put a new process on the simulated GPU."""
    variables = dict(os.environ)
    if is_active():
        return variables
    for name, first in {"LD_PRELOAD": library(), "PYTHONPATH": str(HERE / "startup")}.items():
        variables[name] = os.pathsep.join(filter(None, [first, variables.get(name)]))
    return variables | {"SIMULATED_GPU_LIBRARY": library(), "TRITON_INTERPRET": "1"}

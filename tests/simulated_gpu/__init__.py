"""A simulated pair of NVIDIA GPUs, under PyTorch's real CUDA build.

    python -m tests.simulated_gpu -m pytest -m gpu      # the tests that need a GPU
    python -m tests.simulated_gpu script.py             # any arguments that `python` takes

A preloaded library (`native/`) stands in for the runtime, the driver, cuBLAS and cuDNN. So CUDA
tensors, the dispatcher, autocast, the caching allocator, streams, graph capture, cuda-bindings and
NVRTC are real. Our CUDA kernels run in the emulator and Triton's in its interpreter. cuBLAS, cuDNN
and ATen's kernels are computed on the CPU. Work runs as it is submitted, but captured work runs
only at replay. A child process that inherits the environment has the same GPUs, unless it is
started with `-I`, `-E` or `-S`.

Mark a test `gpu` if any GPU will do, and `simulated_gpu` if it uses what follows.
`device.recording()` lists the work that runs. Work has a name, such as `cuda/lstm_block_forward`,
`cuda/step_backward`, `triton/resident_forward`, `cublas/gemm`, `cudnn/forward` or `aten/add`. These
variables hold a regular expression, which is searched for in the name whenever work runs:

    SIMULATED_GPU_FAULT   it makes an illegal access, and every later call of CUDA fails
    SIMULATED_GPU_HANG    it never ends, so every wait for the device blocks, deaf to Ctrl-C
    SIMULATED_GPU_SLOW    it takes 1,000 ticks of the clock that events read, and not one

That clock only counts work, so no time measured here means anything. The autotuner reads it for the
host's time too. `SIMULATED_GPU_ARCH` is the compute capability, 90 by default.
"""

import os


def is_active():
    """Whether this process runs on the simulated GPU."""
    return "SIMULATED_GPU_LIBRARY" in os.environ

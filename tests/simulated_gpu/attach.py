"""All that the simulation changes in PyTorch and in rnnfuse. `sitecustomize.py` calls these."""

import functools
from importlib import import_module

from tests.simulated_gpu import bridge


def to_torch(torch):
    bridge.connect()
    for name in ("cublas", "cudnn", "kernels"):  # each registers the calls that it serves
        import_module(f"tests.simulated_gpu.{name}")
    start_cuda = torch._C._cuda_init

    # Replacing ATen's kernels takes a while, and some processes never use the GPU.
    def start():
        start_cuda()
        import_module("tests.simulated_gpu.aten").install()

    torch._C._cuda_init = start
    torch._C._cuda_sleep = lambda cycles: None  # a kernel that only takes time
    # NCCL has kernels of its own, so DataParallel is given plain copies.
    import_module("torch.cuda.nccl").is_available = lambda tensors: False
    torch._C._broadcast_coalesced = lambda tensors, devices, buffer_size: [
        [tensor.to(device) for tensor in tensors] for device in devices
    ]


def to_benchmark(benchmark):
    """The autotuner times little, and its host reads the device's clock, so its choices repeat."""
    benchmark._MOST_TIMED_STEPS = benchmark._ENOUGH_TIMED_STEPS = 2
    benchmark._REPEATS = 1
    benchmark.perf_counter = bridge.native.simulated_seconds


def to_cublas(cublas):
    """rnnfuse opens cuBLAS by name, which would pass the preloaded library by."""
    cublas._library = lambda: bridge.native


def to_cuda_compiler(compiler):
    """NVRTC still compiles each kernel. The driver learns which source the cubin came from."""
    from tests.simulated_gpu import kernels

    compile_program = compiler.compile_program

    @functools.wraps(compile_program)
    def compile_and_register(program, arch):
        cubin = compile_program(program, arch)
        kernels.register(cubin.image, kernels.CudaKernel(program, cubin.parameter_bytes))
        return cubin

    compiler.compile_program = compile_and_register


def to_triton_launcher(launch):
    """Interpreted kernels take the path of compiled ones: loaded, and launched by the driver."""
    import torch

    from rnnfuse.backends.triton import target
    from tests.simulated_gpu import triton_kernel

    if launch.INTERPRETED and torch.cuda.device_count():
        launch.INTERPRETED = target.INTERPRETED = False
        launch._compile = functools.cache(triton_kernel.compile_for_interpreter)

"""Python runs this at start-up in every process on the simulated GPU, child processes included.

It imports nothing yet, and attaches each part of the simulation once its subject is imported.
"""

import sys
from importlib import import_module
from importlib.machinery import PathFinder
from pathlib import Path

# A module, and the function of `tests.simulated_gpu.attach` that is given it.
ATTACHMENTS = {
    "torch": "to_torch",
    "rnnfuse.backends.gpu.benchmark": "to_benchmark",
    "rnnfuse.backends.gpu.cublas": "to_cublas",
    "rnnfuse.backends.cuda.compiler": "to_cuda_compiler",
    "rnnfuse.backends.triton.launch": "to_triton_launcher",
}


class AttachingFinder:
    @staticmethod
    def find_spec(name, path, target=None):
        spec = PathFinder.find_spec(name, path) if name in ATTACHMENTS else None
        if spec:
            execute = spec.loader.exec_module

            def execute_and_attach(module):
                execute(module)
                getattr(import_module("tests.simulated_gpu.attach"), ATTACHMENTS[name])(module)

            spec.loader.exec_module = execute_and_attach
        return spec


sys.path.append(str(Path(__file__).parents[3]))
sys.meta_path.insert(0, AttachingFinder)

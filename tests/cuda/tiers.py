from rnnfuse.backends.cuda import driver
from rnnfuse.backends.cuda.resident import ResidentKernel
from rnnfuse.backends.cuda.resident.choice import fitting
from rnnfuse.backends.cuda.step import StepKernel
from rnnfuse.backends.gpu.recurrence import problem_of


def one_of_each_tier(layer):
    """A CUDA kernel of each tier that fits, whether or not the autotuner would consider it."""
    problem, gpu = problem_of(layer), driver.device_for(layer.x.device)
    tilings = {tiling.tier: tiling for tiling in reversed(fitting(problem, gpu.limits))}
    return [*(ResidentKernel(tiling, gpu) for tiling in tilings.values()), StepKernel(problem, gpu)]

from contextlib import ExitStack, contextmanager
from functools import partial
from unittest import mock

from rnnfuse.backends.cpu import CpuKernels
from rnnfuse.backends.gpu.sequence import GpuLayer
from rnnfuse.scan.runtime.nest_kernel import PreparedPlan

# The classes that launch kernels, and the backend that an instance belongs to.
LAUNCHERS = {
    CpuKernels: lambda _: "cpu",
    PreparedPlan: lambda prepared: prepared.backend,
    GpuLayer: lambda layer: layer.kernel.name.split("/")[0],
}


def intercepting(owner, name, around):
    """Turns a method, or a function on each instance, into `around(instance, original, *args)`."""
    earlier = vars(owner).get(name)

    def read(instance):
        original = vars(instance)[name] if earlier is None else earlier.__get__(instance)
        return partial(around, instance, original)

    def write(instance, value):
        vars(instance)[name] = value

    return mock.patch.object(owner, name, property(read, write), create=True)


@contextmanager
def watching_kernels():
    """Yields a list that gains (backend, "forward" or "backward") for each pass of a kernel."""
    seen = []

    def watch(owner, name, instance, original, *args):
        result = original(*args)
        seen.append((LAUNCHERS[owner](instance), name))
        return result

    with ExitStack() as patches:
        for owner in LAUNCHERS:
            for name in ("forward", "backward"):
                patches.enter_context(intercepting(owner, name, partial(watch, owner, name)))
        yield seen

"""Says which kernel a call would run, without running it."""

from collections.abc import Callable

import torch
from torch import nn

from rnnfuse.runtime import reporting, sandbox

_NOTHING = "No rnnfuse kernel would run: this call uses only PyTorch's own operators."


def explain(module: Callable[..., object], *args: object, **kwargs: object) -> str:
    """A line for each fused layer that `module(*args, **kwargs)` would run: the kernel, and why.

    The module is called with zeros in place of those layers' results. It, the arguments and the
    random generators are left as they were. It may also be a function, such as `rnnfuse.scan`.
    """
    given = nn.ModuleList(arg for arg in args if isinstance(arg, nn.Module))
    owner = module if isinstance(module, nn.Module) else given
    disposable = sandbox.disposable(owner, (args, kwargs))
    with disposable as model, reporting.dry_run() as notes, torch.no_grad():
        called = module if owner is given else model
        called(*sandbox.scratch_copy(args), **sandbox.scratch_copy(kwargs))
    return "\n".join(notes.lines) or _NOTHING

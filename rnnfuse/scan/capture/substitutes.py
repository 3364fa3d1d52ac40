"""Functions that are traced in another form, with the same results and the same random numbers.

Sampling becomes noise that depends on nothing, so that it can be drawn beforehand. Where PyTorch
would raise for a tensor's values, `fails` is given the condition: the call then runs as the loop,
which raises PyTorch's own error.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from rnnfuse.scan.capture import markers

Fails = Callable[[Tensor], None]


def _one_hot(fails: Fails, tensor: Tensor, num_classes: int = -1) -> Tensor:
    if num_classes == -1:
        return NotImplemented
    fails((tensor < 0) | (tensor >= num_classes))
    classes = torch.arange(num_classes, device=tensor.device)
    return (classes == tensor[..., None]).long()


def _multinomial(
    fails: Fails, input: Tensor, num_samples: int, replacement: bool = False, **others: object
) -> Tensor:
    """PyTorch draws one sample as the largest of p / q, with q exponential."""
    if num_samples != 1 or any(others.values()):
        return NotImplemented
    p = markers.stop_gradient()(input)
    fails(~((p >= 0) & (p < torch.inf)))
    fails(p.sum(-1) == 0)
    return (p / torch.empty_like(p).exponential_(1)).argmax(-1, keepdim=True)


def _bernoulli(fails: Fails, input: Tensor, *others: object, **named: object) -> Tensor:
    if others or any(named.values()) or not input.is_cpu or input.element_size() < 4:
        return NotImplemented
    p = markers.stop_gradient()(input)
    fails(~((p >= 0) & (p <= 1)))
    sample = (torch.rand(p.shape, dtype=p.dtype, device=p.device) < p).to(p.dtype)
    return _with_zero_gradient(sample, input)


def _normal(
    fails: Fails,
    mean: Tensor | float = 0.0,
    std: Tensor | float = 1.0,
    *others: object,
    **named: object,
) -> Tensor:
    tensors = [part for part in (mean, std) if isinstance(part, Tensor)]
    if others or any(named.values()) or not tensors or len({t.dtype for t in tensors}) > 1:
        return NotImplemented
    like = torch.broadcast_tensors(*tensors)[0]
    noise = torch.empty(like.shape, dtype=like.dtype, device=like.device)
    if isinstance(std, Tensor):
        fails(~(std >= 0))
        sample = noise.normal_() * std + mean
    else:
        sample = noise.normal_(0, std) + mean
    return _with_zero_gradient(markers.stop_gradient()(sample), *tensors)


def _with_zero_gradient(sample: Tensor, *parameters: Tensor) -> Tensor:
    """PyTorch's samples require a gradient if their parameters do, and pass on zeros."""
    for parameter in parameters:
        never = torch.zeros((), dtype=torch.bool, device=sample.device)
        sample = torch.where(never, parameter, sample)
    return sample


def _gumbel_softmax(
    fails: Fails, logits: Tensor, tau: float = 1, hard: bool = False, eps: float = 0, dim: int = -1
) -> Tensor:
    """PyTorch's own detaches within, where the trace would not see it."""
    soft = torch.nn.functional.gumbel_softmax(logits, tau, False, dim=dim)
    if not hard:
        return soft
    constant = markers.stop_gradient()(soft)
    one_hot = torch.zeros_like(logits).scatter(dim, constant.argmax(dim, keepdim=True), 1.0)
    return one_hot - constant + soft


def _cosine_similarity(
    fails: Fails, x1: Tensor, x2: Tensor, dim: int = 1, eps: float = 1e-8
) -> Tensor:
    """PyTorch's own clamps the norms behind autograd's back, where the trace would not see it."""
    dtype = torch.result_type(x1, x2)
    if not x1.is_cpu and torch.is_autocast_enabled(x1.device.type):
        dtype = torch.promote_types(dtype, torch.float32)

    def unit(x: Tensor) -> Tensor:
        norm = torch.linalg.vector_norm(x, 2, dim, keepdim=True)
        return x / torch.where(norm < eps, markers.gradient_only()(norm) + eps, norm)

    x1, x2 = torch.broadcast_tensors(x1.to(dtype), x2.to(dtype))
    return (unit(x1) * unit(x2)).sum(dim)


def _softshrink(fails: Fails, input: Tensor, lambd: float = 0.5) -> Tensor:
    """PyTorch's own traces to `input * 0`, whose gradient is NaN for one that is not finite."""
    if not isinstance(lambd, (int, float)) or lambd < 0:
        return NotImplemented
    zeros = markers.stop_gradient()(input) * 0  # or NaN
    return torch.where(input.abs() > lambd, input - input.sign() * lambd, zeros)


def _as_autocast_would(x: Tensor) -> Tensor:
    """On a CPU it widens the operands of `solve` and `inv`, but not those of all their variants."""
    widens = x.is_cpu and torch.is_autocast_enabled("cpu") and x.element_size() < 4
    return x.float() if widens else x


def _solve(fails: Fails, A: Tensor, B: Tensor, left: bool = True) -> Tensor:
    solution, info = torch.linalg.solve_ex(_as_autocast_would(A), _as_autocast_would(B), left=left)
    fails(info != 0)
    return solution


def _inverse(fails: Fails, input: Tensor) -> Tensor:
    inverse, info = torch.linalg.inv_ex(_as_autocast_would(input))
    fails(info != 0)
    return inverse


def _require(fails: Fails, condition: Tensor, *message: object) -> None:
    fails(~condition.bool())


SUBSTITUTES: dict[str, Callable[..., Tensor | None]] = {
    "one_hot": _one_hot,
    "multinomial": _multinomial,
    "bernoulli": _bernoulli,
    "normal": _normal,
    "gumbel_softmax": _gumbel_softmax,
    "cosine_similarity": _cosine_similarity,
    "softshrink": _softshrink,
    "linalg_solve": _solve,
    "linalg_inv": _inverse,
    "inverse": _inverse,
    "_assert_async": _require,
    "_is_all_true": _require,  # with which distributions validate their arguments
}

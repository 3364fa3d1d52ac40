"""Operators that the compiler does not take as they are, in terms of those that it does."""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor

from rnnfuse import torch_private
from rnnfuse.scan.capture import markers
from rnnfuse.scan.capture.aten import trace_alone
from rnnfuse.scan.graph import Node, substitute
from rnnfuse.scan.unfusable import Origin, Unfusable

aten = torch.ops.aten
Dims = Sequence[int] | None
# A rewrite takes its operator's arguments. It gives `None` for a result that it does not compute.
Rewrite = Callable[..., Tensor | tuple[Tensor | None, ...]]


def rewritten(node: Node, function: Rewrite | None = None) -> Any:
    """A node, or a tuple of them, with the same value and derivative."""
    function = function or _REWRITES.get(node.name) or torch_private.decomposition(node.target)
    with suppress(Unfusable):
        result = function and traced(function, node.args, node.kwargs, node.origin)
        is_same = isinstance(result, Node) and (result.target, result.args) == (
            node.target,
            node.args,
        )
        if result is not None and not is_same:
            return result
    raise node.refusal("has no fused form")


def has_own_rewrite(node: Node) -> bool:
    return node.name in _REWRITES


def traced(
    function: Rewrite, args: Sequence[object], kwargs: Mapping[str, object], origin: Origin | None
) -> Any:
    """What `function` makes of arguments that have nodes for tensors."""
    operands: list[Node] = []
    substitute((*args, *kwargs.values()), operands.append)
    operands, is_tuple = list(dict.fromkeys(operands)), False

    def flat(*tensors: Tensor) -> Sequence[Tensor | None]:
        nonlocal is_tuple
        examples = dict(zip(operands, tensors, strict=True))
        given, values = substitute((args, tuple(kwargs.values())), examples.get)
        result: Any = function(*given, **dict(zip(kwargs, values, strict=True)))
        if result is NotImplemented:
            raise Unfusable("it has no rewrite for these arguments")
        is_tuple = not isinstance(result, Tensor)
        return list(result) if is_tuple else [result]

    results, draws = trace_alone(flat, operands, origin)
    if draws:
        raise Unfusable("it draws random numbers")
    return tuple(results) if is_tuple else results[0]


def detached(x: Tensor) -> Tensor:
    return markers.stop_gradient()(x)


def gradient_only(x: Tensor) -> Tensor:
    return markers.gradient_only()(x)


def _all(x: Tensor, dim: Dims) -> list[int]:
    return list(dim or range(x.dim()))


def _count(x: Tensor, dim: Dims) -> int:
    return math.prod(x.shape[d] for d in _all(x, dim))


def _peak(x: Tensor, dim: Dims, keepdim: bool = True) -> Tensor:
    """The one maximum that kernels take: it has no gradient."""
    return detached(x).amax(_all(x, dim), keepdim)


def _scaled(x: Tensor, factor: float) -> Tensor:
    return x if factor == 1 else x * factor


def _affine(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    x = x if weight is None else x * weight
    return x if bias is None else x + bias


def _accumulated(
    product: Callable[[Tensor, Tensor], Tensor],
    x: Tensor,
    a: Tensor,
    b: Tensor,
    beta: float = 1,
    alpha: float = 1,
) -> Tensor:
    result = _scaled(product(a, b), alpha)
    return result + _scaled(x, beta) if beta else result


def _mean(
    x: Tensor, dim: Dims = None, keepdim: bool = False, dtype: torch.dtype | None = None
) -> Tensor:
    return x.sum(_all(x, dim), keepdim) / _count(x, dim)


def _var(
    x: Tensor, dim: Dims = None, correction: float | None = None, keepdim: bool = False
) -> Tensor:
    centred = x - _mean(x, dim, True)
    count = max(_count(x, dim) - (1 if correction is None else correction), 0)
    return (centred * centred).sum(_all(x, dim), keepdim) / count


def _var_mean(
    x: Tensor, dim: Dims = None, correction: float | None = None, keepdim: bool = False
) -> tuple[Tensor, Tensor]:
    return _var(x, dim, correction, keepdim), _mean(x, dim, keepdim)


def _root(x: Tensor) -> Tensor:
    """With a gradient of zero at zero, as PyTorch's norms have."""
    return torch.where(x == 0, 0, torch.where(x == 0, 1, x).sqrt())


def _norm(
    x: Tensor,
    order: float = 2,
    dim: Dims = None,
    keepdim: bool = False,
    dtype: torch.dtype | None = None,
) -> Tensor:
    if order == 2:
        return _root((x * x).sum(_all(x, dim), keepdim))
    if order == 1:
        return x.abs().sum(_all(x, dim), keepdim)
    if not 1 < order < math.inf:
        return NotImplemented
    total = (x.abs() ** order).sum(_all(x, dim), keepdim)
    return torch.where(total == 0, 0, torch.where(total == 0, 1, total) ** (1 / order))


def _rms_norm(
    x: Tensor,
    shape: Sequence[int],
    weight: Tensor | None,
    eps: float | None,
    bias: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    eps = torch.finfo(torch.promote_types(x.dtype, torch.float32)).eps if eps is None else eps
    scale = (_mean(x * x, range(-len(shape), 0), True) + eps).rsqrt()
    return _affine(x * scale, weight, bias), scale


def _layer_norm(
    x: Tensor, shape: Sequence[int], weight: Tensor | None, bias: Tensor | None, eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    mean = _mean(x, range(-len(shape), 0), True)
    normalised, scale = _rms_norm(x - mean, shape, weight, eps, bias)
    return normalised, mean, scale


def _group_norm(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, *sizes: Any
) -> tuple[Tensor, None, None]:
    count, channels, _, groups, eps = sizes
    grouped = x.reshape(count, groups, -1)
    normalised = _layer_norm(grouped, grouped.shape[-1:], None, None, eps)[0]
    weight, bias = (None if v is None else v[:, None] for v in (weight, bias))
    return (
        _affine(normalised.reshape(count, channels, -1), weight, bias).reshape(x.shape),
        None,
        None,
    )


def _cumsum(x: Tensor, dim: int, dtype: torch.dtype | None = None) -> Tensor:
    if not x.is_floating_point():
        return NotImplemented
    return (x.movedim(dim, -1) @ x.new_ones(x.shape[dim], x.shape[dim]).triu()).movedim(-1, dim)


def _softmax(x: Tensor, dim: int, to_float: bool) -> Tensor:
    powers = (x - _peak(x, [dim])).exp()
    return powers / powers.sum(dim, True)


def _safe_softmax(x: Tensor, dim: int, dtype: torch.dtype | None = None) -> Tensor:
    """Attention's: a row that is masked whole gives zeros."""
    is_masked = detached(x).amax(dim, True) == -torch.inf
    return torch.where(is_masked, 0, torch.where(is_masked, 0, x).softmax(dim))


def _log_softmax(x: Tensor, dim: int, to_float: bool) -> Tensor:
    shifted = x - _peak(x, [dim])
    return shifted - shifted.exp().sum(dim, True).log()


def _logsumexp(x: Tensor, dim: Sequence[int], keepdim: bool = False) -> Tensor:
    peak = _peak(x, dim)
    peak = torch.where(peak.abs() == math.inf, 0, peak)
    result = (x - peak).exp().sum(_all(x, dim), True).log() + peak
    return result if keepdim else result.squeeze(_all(x, dim))


def exact_type(x: Tensor) -> torch.dtype:
    """A type for counts and places, which the kernel computes in anyway."""
    return torch.float64 if x.dtype == torch.float64 else torch.float32


def along(values: Tensor, dim: int, like: Tensor) -> Tensor:
    return values.view(-1, *[1] * (like.dim() - 1 - dim % like.dim()))


def first_maximum(x: Tensor, dim: int) -> Tensor:
    """Its place, in floating point. As in PyTorch, NaN is the largest."""
    size = x.shape[dim]
    ranks = along(torch.arange(size, 0, -1, dtype=exact_type(x), device=x.device), dim, x)
    return size - _peak(torch.where((x == _peak(x, [dim])) | (x != x), ranks, 0), [dim])


def _argmax(sign: int, x: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor:
    if not (x.is_floating_point() and x.dim() and max(x.shape) < 2**24):
        return NotImplemented
    if dim is None:
        return NotImplemented if keepdim else _argmax(sign, x.flatten(), 0)
    place = first_maximum(_scaled(detached(x), sign), dim).long()
    return place if keepdim else place.squeeze(dim)


def _amax(x: Tensor, dim: Dims = None, keepdim: bool = False, first_only: bool = False) -> Tensor:
    """The gradient goes to the places of the maximum: evenly, or to the first of them."""
    dim, peak = _all(x, dim), _peak(x, dim)
    chosen = x == peak
    if first_only:
        places = torch.arange(x.shape[dim[0]], dtype=exact_type(x), device=x.device)
        chosen = along(places, dim[0], x) == first_maximum(x, dim[0])
    zeros = torch.where(chosen, gradient_only(x), 0)
    result = peak + zeros.sum(dim, True) / chosen.to(exact_type(x)).sum(dim, True).to(x.dtype)
    return result if keepdim else result.squeeze(dim)


def _max(
    sign: int, x: Tensor, dim: int | None = None, keepdim: bool = False
) -> Tensor | tuple[Tensor, Tensor]:
    if not (x.is_floating_point() and x.dim()):
        return NotImplemented
    if dim is None:
        return _scaled(_amax(_scaled(x, sign)), sign)
    return _scaled(_amax(_scaled(x, sign), [dim], keepdim, True), sign), _argmax(
        sign, x, dim, keepdim
    )


def lstm_gates(
    from_x: Tensor, from_h: Tensor, c: Tensor, *biases: Tensor | None
) -> tuple[Tensor, Tensor, None]:
    bias_x, bias_h = (*biases, None, None)[:2]
    i, f, g, o = (_affine(from_x, None, bias_x) + _affine(from_h, None, bias_h)).chunk(4, 1)
    c = f.sigmoid() * c + i.sigmoid() * g.tanh()
    return o.sigmoid() * c.tanh(), c, None


def gru_gates(
    from_x: Tensor, from_h: Tensor, h: Tensor, *biases: Tensor | None
) -> tuple[Tensor, None]:
    bias_x, bias_h = (*biases, None, None)[:2]
    x_r, x_z, x_n = _affine(from_x, None, bias_x).chunk(3, 1)
    h_r, h_z, h_n = _affine(from_h, None, bias_h).chunk(3, 1)
    n = (x_n + (x_r + h_r).sigmoid() * h_n).tanh()
    return n + (x_z + h_z).sigmoid() * (h - n), None


def _mkldnn_lstm(x: Tensor, *arguments: Any) -> tuple[Tensor, Tensor, Tensor, None]:
    """One layer of `nn.LSTM` on a CPU, which is fused if it is called for one step."""
    weight_x, weight_h, bias_x, bias_h, h, c, *_, has_biases, _, _, _ = arguments
    if len(x) != 1:
        return NotImplemented
    biases = (bias_x, bias_h) if has_biases else ()
    from_x, from_h = x[0] @ weight_x.t(), h.reshape(x.shape[1], -1) @ weight_h.t()
    new_h, new_c, _ = lstm_gates(from_x, from_h, c.reshape(x.shape[1], -1), *biases)
    return new_h[None], new_h.view_as(h), new_c.view_as(c), None


def _pad(x: Tensor, pad: Sequence[int], value: float = 0) -> Tensor:
    for dim, before, after in zip(range(-1, -x.dim() - 1, -1), pad[::2], pad[1::2], strict=False):
        x = x.narrow(dim, max(-before, 0), x.shape[dim] + min(before, 0) + min(after, 0))
        shapes = ([*x.shape[:dim], max(n, 0), *x.shape[dim:][1:]] for n in (before, after))
        first, last = (x.new_full(shape, value) for shape in shapes)
        x = torch.cat([part for part in (first, x, last) if part.numel()], dim)
    return x


def _sinc(x: Tensor) -> Tensor:
    """Near zero, the derivative of sin(z) / z cancels, and that of its series does not."""
    z = math.pi * x
    is_near = z.abs() < 0.25
    # At zero itself, PyTorch passes on no gradient, not even NaN.
    near, far = torch.where(is_near & (z != 0), z, 0), torch.where(is_near, 1, z)
    series: Tensor | float = 1
    for k in range(12, 0, -2):
        series = 1 - near * near * series * (1 / (k * (k + 1)))
    return torch.where(is_near, series, far.sin() / far)


def _mv(matrix: Tensor, vector: Tensor) -> Tensor:
    return torch.mm(matrix, vector[:, None])[:, 0]


def _outer_sum(a: Tensor, b: Tensor) -> Tensor:
    """A product in which neither side is a weight that all sequences share."""
    return (a[..., None] * b[..., None, :, :]).sum(-2)


_REWRITES: dict[str, Rewrite] = {
    "addmm": partial(_accumulated, torch.mm),
    "baddbmm": partial(_accumulated, torch.bmm),
    "addmv": partial(_accumulated, _mv),
    "mv": _mv,
    "mm": _outer_sum,
    "bmm": _outer_sum,
    "mean": _mean,
    "var": _var,
    "var_mean": _var_mean,
    "std": lambda *args, **kwargs: _root(_var(*args, **kwargs)),
    "linalg_vector_norm": _norm,
    "native_layer_norm": _layer_norm,
    "_fused_rms_norm": _rms_norm,
    "native_group_norm": _group_norm,
    "cumsum": _cumsum,
    "_softmax": _softmax,
    "_safe_softmax": _safe_softmax,
    "_log_softmax": _log_softmax,
    "logsumexp": _logsumexp,
    "amax": _amax,
    "amin": lambda x, *args: -_amax(-x, *args),
    "max": partial(_max, 1),
    "min": partial(_max, -1),
    "argmax": partial(_argmax, 1),
    "argmin": partial(_argmax, -1),
    "log_sigmoid_forward": lambda x: (-aten.softplus(-x, 1, 40), None),
    "constant_pad_nd": _pad,
    "sinc": _sinc,
    "mkldnn_rnn_layer": _mkldnn_lstm,
    "_thnn_fused_lstm_cell": lstm_gates,
    "_thnn_fused_gru_cell": gru_gates,
}

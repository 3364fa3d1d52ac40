"""Runs PyTorch as if it rounded differently, to show how far a correct result can move."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode

_INTEGERS = {2: torch.int16, 4: torch.int32, 8: torch.int64}
_SUMS = ("mm", "addmm", "bmm", "mv", "dot", "sum", "cumsum")
# Their vector loop and their scalar tail have different slopes at NaN.
_TWO_SLOPES = ("hardtanh", "hardswish", "elu", "softshrink", "hardshrink")
_MEANS = ("mean", "var", "native_layer_norm")


class OtherRounding(TorchDispatchMode):
    """Replaces the last bits of every inexact result, as a function of its other bits.

    Equal values stay equal, and short ones such as 0.5 stay exact. So a tie remains a tie, and a
    wrong gradient at a tie is not taken for rounding. Only inexact sums may also move apart, since
    another order of their terms would part them too.
    """

    def __init__(self, seed):
        super().__init__()
        self.seed, self.is_on = seed, False

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        results = operator(*args, **kwargs or {})
        result = results[0] if isinstance(results, tuple) else results
        name = operator.overloadpacket.__name__
        is_new = not (operator.is_view or name.endswith(("_", "view")) or "split" in name)
        if self.is_on and is_new and _is_floating(result):
            is_exact = not any(_is_inexact(arg).any() for arg in filter(_is_floating, args))
            if name in _MEANS or (name in _SUMS and not is_exact):
                self._move_cancelled(result)
            if name in _SUMS and all(arg.isfinite().all() for arg in filter(_is_floating, args)):
                # Products that overflow sum to NaN, and to an infinity in a fused multiply-add.
                result.masked_fill_(result.isnan(), torch.inf if self.seed % 2 else torch.nan)
            if name == "gelu":  # oneDNN, which takes only some layouts, gives NaN for infinity
                result.masked_fill_(args[0] == torch.inf, torch.inf if self.seed % 2 else torch.nan)
            if name.endswith("_backward") and name.removesuffix("_backward") in _TWO_SLOPES:
                grad, x = filter(_is_floating, args)
                other = (grad, grad * torch.nan, torch.zeros_like(grad))[self.seed % 3]
                result.copy_(torch.where(x.isnan(), other, result))
            self._replace_last_bits(result)
            if name in _SUMS and not is_exact and self.seed >= 4:
                self._move_apart(result)
        return results

    def _move_cancelled(self, result):
        """Terms that cancel leave zero or a small error, depending on their order."""
        eps = torch.finfo(result.dtype).eps
        result.masked_fill_(result.abs() < 4 * eps, (self.seed % 3 - 1) * eps)

    def _move_apart(self, result):
        generator = torch.Generator().manual_seed(self.seed)
        flips = torch.randint(2, result.shape, generator=generator) * _is_inexact(result)
        flips *= 1 if result.element_size() == 2 else 16  # above what later operators replace
        _bits(result).bitwise_xor_(flips.to(_bits(result).dtype))

    def _replace_last_bits(self, result):
        bits, last = _bits(result), 1 if result.element_size() == 2 else 7
        noise = ((bits >> 3 & 1023).int() * (2 * self.seed + 37) >> 4) + self.seed
        bits.copy_(torch.where(_is_inexact(result), bits & ~last | noise & last, bits))


def _is_floating(value):
    return torch.is_tensor(value) and value.is_floating_point()


def _bits(tensor):
    return tensor.view(_INTEGERS[tensor.element_size()])


def _is_inexact(tensor):
    return (_bits(tensor) & (15 if tensor.element_size() == 2 else 4095) != 0) & tensor.isfinite()

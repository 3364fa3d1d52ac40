"""The lines that a random step is made of. One that does not assign `{v}` is an expression.

A value's *features* are its axes after the batch. The writer fills in these fields:

    v, u        new names
    a           a floating-point value
    b, c        values or weights that broadcast to `a`
    like        a value with the features of `a`
    mask        booleans that broadcast to `a`
    f           a Python float: a literal, or a variable that changes between calls
    d, n, k     an axis of the features, its size, and a place within it
    last, rows  the sizes of the last axis and of the one before it
    width, few  a new size, and a small one
    batch       the batch size and a comma, or nothing in a step without a batch
    W:sizes     a new weight
    T:sizes     a value with these features
    M:sizes     a new tensor with these features, which each sequence keeps for all steps
    I:size      one integer for each sequence, below `size`
"""

from typing import NamedTuple


class Group(NamedTuple):
    frequency: float
    rank: int  # the fewest features that `a` may have
    templates: list[str]


def _group(frequency, rank, text):
    """A template on each line. A semicolon parts its statements."""
    return Group(frequency, rank, [line.strip() for line in text.strip().splitlines()])


PRELUDE = """\
import torch
import torch.nn.functional as F
from torch.distributions import Bernoulli, Categorical, Normal, OneHotCategoricalStraightThrough
"""

FUNCTIONS = {
    "Spike": """
class Spike(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return (x > 0).to(x.dtype)

    @staticmethod
    def backward(ctx, grad):
        return grad / (1 + 3 * ctx.saved_tensors[0].abs()) ** 2
""",
    "Reverse": """
class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, scale):
        ctx.scale = scale
        return x.view_as(x)

    @staticmethod
    def backward(ctx, grad):
        return -ctx.scale * grad, None
""",
    "Clip": """
class Clip(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return grad.clamp(-0.3, 0.3)
""",
    "Gate": """
class Gate(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, gate):
        ctx.save_for_backward(gate)
        return x * gate

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.saved_tensors[0], None
""",
}

_UNARY = """
    {a}.tanh()
    {a}.sigmoid()
    {a}.relu()
    {a}.sin()
    {a}.cos()
    {a}.atan()
    {a}.erf()
    {a}.abs()
    {a}.sign()
    {a}.asinh()
    {a}.sinc()
    {a}.square()
    -{a}
    1 - {a}
    {a} ** 3
    2 ** {a}.clamp(max=2)
    {a}.clamp(max=2).exp()
    {a}.clamp(max=2).expm1()
    {a}.clamp(-2, 2).sinh()
    {a}.clamp(-2, 2).cosh()
    {a}.abs().log1p()
    {a}.abs().sqrt()
    ({a}.abs() + 0.5).log()
    ({a}.abs() + 0.5).rsqrt()
    ({a}.abs() + 0.5).reciprocal()
    ({a}.abs() + 0.5) ** {f}
    {a}.floor()
    {a}.ceil()
    {a}.round()
    {a}.trunc()
    {a}.frac()
    {a}.clamp(-0.5, 0.5)
    {a}.clamp(min={f})
    {a}.clamp_max(0)
    {a}.nan_to_num(0.5, 2, -2)
    F.silu({a})
    F.gelu({a})
    F.gelu({a}, approximate="tanh")
    F.elu({a}, {f})
    F.selu({a})
    F.celu({a}, 0.5)
    F.mish({a})
    F.softplus({a})
    F.softplus({a}, 2, 1)
    F.softsign({a})
    F.logsigmoid({a})
    F.leaky_relu({a}, {f})
    F.hardtanh({a})
    F.relu6(6 * {a})
    F.hardsigmoid(3 * {a})
    F.hardswish(3 * {a})
    F.hardshrink({a})
    F.softshrink({a})
    F.tanhshrink({a})
    F.threshold({a}, 0.5, -1.0)
    {a} * {f}
    {a} + {f}
    {f} - {a}
    {a} / (1 + {f})
    {a} * 0
"""

_BINARY = """
    {a} + {b}
    {a} - {b}
    {a} * {b}
    {b} * {a} + {c}
    {a} / (1 + {b} * {b})
    {f} * {a} + (1 - {f}) * {b}
    torch.add({a}, {b}, alpha={f})
    torch.addcmul({a}, {b}, {c}, value=0.5)
    torch.addcdiv({a}, {b}, {c}.abs() + 1)
    torch.lerp({a}, {like}, {f})
    torch.lerp({a}, {like}, {b}.sigmoid())
    torch.maximum({a}, {b})
    torch.minimum({b}, {a})
    torch.clamp({a}, {b}, {c})
    torch.logaddexp({a}, {b})
    ({a}.abs() + 0.5) ** {b}.tanh()
    torch.where({mask}, {a}, {b})
    torch.where({mask}, {f}, {a})
    {a}.masked_fill({mask}, -1.5)
    {a} * {mask}
    {a} + {mask}.to({a}.dtype)
"""

_FACTORIES = """
    torch.zeros_like({a}) + {b}
    torch.ones_like({a}) - {a}
    torch.full_like({a}, {f}) * {b}
    {a}.new_ones({a}.shape) * {b}
    {a}.new_full((), 0.25) + {a}
    torch.tensor(0.5) * {a}
    {a} * torch.arange({last}) / {last}
    {a} + torch.linspace(-1, 1, {last}, dtype={a}.dtype)
    {a} @ torch.eye({last}, dtype={a}.dtype).roll(1, 0)
    {a} @ torch.ones({last}, {last}, dtype={a}.dtype).tril() / {last}
    {a} / {a}.shape[-1] ** 0.5
"""

_WRITES = """
    {v} = torch.zeros_like({a}); {v}[..., 1:] = {a}[..., :-1]
    {v} = {a}.new_zeros({a}.shape); {v}[..., ::2] = {like}[..., ::2]
    {v} = torch.empty_like({a}); {v}[..., :1] = {f}; {v}[..., 1:] = {a}[..., 1:]
    {v} = {a}.clone(); {v}[..., 0] = {like}[..., -1]
    {v} = {a}.clone(); {v}[..., -1] += 1
    {v} = {a}.clone(); {v}[..., 1:] *= {f}
    {v} = {a}.clone(); {v}[{a} > 0.5] = 0
    {v} = {a}.clone(); {v}.narrow({d}, 0, {k}).zero_()
    {v} = {a}.clone(); {v}.select({d}, 0).copy_({like}.select({d}, -1))
    {v} = {a}.clone(); {u} = {v}.narrow({d}, 0, {k}); {v} += {b}; {v} = {u} * 2
    {v} = {a} + 1; {u} = {v}.transpose({d}, -1); {u} -= 0.5
    {v} = {a} * 2; {v}.add_({b}).tanh_()
    {v} = {a}.clone().mul_({b})
    {v} = {a}.clone().clamp_(-0.5, 1)
    {v} = {a}.clone().masked_fill_({mask}, 0.5)
    {v} = F.relu({a} - 0.5, inplace=True)
    {v} = torch.empty_like({a}).copy_({b})
    {v} = torch.empty_like({a}).fill_({f}).addcmul_({a}, {b})
"""

_VIEWS = """
    {a}.narrow({d}, 0, {k})
    {a}.narrow({d}, -{k}, {k})
    {a}[..., ::2]
    {a}[..., -1]
    {a}[..., None]
    {a}.select({d}, {k} - 1)
    {a}.unsqueeze({d})
    {a}.squeeze({d})
    {a}.chunk(2, {d})[-1]
    {a}.split({k}, {d})[0]
    {a}.unbind({d})[0]
    {a}.flip({d})
    {a}.roll({k}, {d})
    {a}.transpose({d}, -1)
    {a}.transpose({d}, -1).contiguous()
    {a}.transpose(0, -1).contiguous().transpose(0, -1)
    {a}.transpose(0, -1).tanh().transpose(0, -1)
    {a}.unflatten({d}, (2, -1))
    {a}.unflatten({d}, (-1, 3))
    {a}.reshape({batch}-1)
    {a}.reshape(-1).sin().view({a}.shape)
    {a}.reshape(-1, {last}).softmax(1).view_as({a})
    {a}[..., None].expand(*{a}.shape, 2)
    {a}.repeat_interleave(2, {d})
    {a}.tile(2)
    torch.cat([{a}, {like}], {d})
    torch.cat([{a}[..., 1:], {like}[..., :1]], -1)
    torch.stack([{a}, {like}], {d})
    F.pad({a}, (1, 0))
    F.pad({a}, (-1, 2), value=0.5)
    F.glu({a}, {d})
"""

_REDUCTIONS = """
    {a}.sum({d}) / {n}
    {a}.sum({d}, keepdim=True) / {n}
    {a} - {a}.mean({d}, keepdim=True)
    {a}.amax({d}, keepdim=True)
    {a}.amin({d})
    {a}.max({d}, keepdim=True).values
    {a}.min({d})[0]
    {a}.softmax({d})
    {a}.log_softmax({d})
    {a}.logsumexp({d}, keepdim=True)
    {a}.var({d}, correction=0, keepdim=True)
    ({a}.var({d}, correction=0) + 0.1).sqrt()
    {a}.norm(dim={d}, keepdim=True)
    {a}.norm(1, {d}) / {n}
    {a}.cumsum({d}) / {n}
    ({a} > 0).sum({d}, keepdim=True) * {a} / {n}
    F.normalize({a}, dim={d}, eps=0.1)
    F.layer_norm({a}, [{last}], eps=0.1)
    F.layer_norm({a}, [{last}], {W:last}, {W:last}, {f})
    F.rms_norm({a}, [{last}], {W:last}, 0.1)
    F.cosine_similarity({a}, {like}, {d}, 0.1)
"""

_PRODUCTS = """
    {a} @ {W:last,width}
    {a} @ {W:last,last} + {b}
    {a} @ {W:width,last}.T
    {a} @ {W:last}
    {a} @ {W:last,few} @ {W:few,last} + {a} @ {W:last,last}
    {a} @ ({W:last,width} * {W:width}).tanh()
    F.linear({a}, {W:width,last})
    F.linear({a}, {W:width,last}, {W:width})
    F.linear(torch.cat([{a}, {like}], -1), {W:width,last}.repeat(1, 2))
    torch.einsum("...i,ji->...j", {a}, {W:width,last})
    torch.gru_cell({T:width}, {T:3}, {W:9,width}, {W:9,3}, {W:9}, {W:9})
"""

_HEADS = """
    torch.einsum("...hi,hij->...hj", {a}, {W:rows,last,few})
    ({a}[..., None, :] @ {W:rows,last,last}).squeeze(-2)
    {W:few,rows} @ {a}
    {a}.flatten(-2)
    {a}.mT
    {a}.diagonal(0, -2, -1)
    {a}.mean((-2, -1))
    F.layer_norm({a}, [{rows}, {last}], eps=0.1)
"""

_AUTOGRAD = """
    {a}.detach()
    {a}.data * {b}
    {a} + ({a}.round() - {a}).detach()
    with torch.no_grad(): {u} = {a} * {b}; {v} = {u} + {a}
    with torch.no_grad(): {v} = {a}.sigmoid()
    Spike.apply({a})
    Spike.apply({a} - {b})
    Reverse.apply({a}, {f})
    Clip.apply({a})
    Gate.apply({a}, {like})
"""

_NOISE = """
    F.dropout({a}, 0.3)
    F.dropout({a}, {f})
    F.dropout({a}, 0.5, training=False)
    F.dropout({a}.clone(), 0.5, inplace=True)
    F.alpha_dropout({a}, 0.2, training=True)
    {a} * F.dropout(torch.ones_like({b}), 0.5)
    {a} + {f} * torch.randn_like({a})
    {a} * torch.rand({a}.shape, dtype={a}.dtype)
    {a} + torch.randn((), dtype={a}.dtype)
    {a} * torch.empty_like({a}).bernoulli_(0.7)
    {a} + torch.empty_like({a}).uniform_(-1, 1)
    {a} + {a}.new_empty({a}.shape).normal_(0, 0.5)
    torch.where(torch.rand_like({a}) < {f}, {a}, {b})
"""

_CASTS = """
    {a}.float()
    {a}.double()
    {a}.double().tanh().to({a}.dtype)
    {a}.bfloat16().to({a}.dtype)
    {a}.type_as({b})
    {a}.bool() * {b}
    {a}.clamp(-9, 9).nan_to_num().long() * {b}
    {mask}.float() * {a}
    {mask}.int() * 3 + {a}
    {a} * torch.tensor(0.3, dtype=torch.float64)
"""

# The values that these give are not all finite, or have slopes that are not.
_POLES = """
    {a}.log()
    {a}.sqrt()
    {a} / {b}
    {a}.masked_fill({mask}, -torch.inf).exp()
    torch.where({a} > 0, {a}.sqrt(), 0)
    torch.where({a}.isfinite(), {a}, 0)
"""

ACROSS_THE_BATCH = _group(
    0.3,
    0,
    """
    {a} - {a}.mean(0)
    {a} + {a}.sum() / 50
    {a}.flip(0)
    {a}.roll(1, 0)
    {a} * {a}[:1]
    {a}.softmax(0)
    {a} / len({a})
    """,
)

CELLS = [
    _group(8, 0, _UNARY),
    _group(9, 0, _BINARY),
    _group(2, 1, _FACTORIES),
    _group(3, 1, _WRITES),
    _group(5, 1, _VIEWS),
    _group(4, 1, _REDUCTIONS),
    _group(5, 1, _PRODUCTS),
    _group(2, 2, _HEADS),
    _group(2, 0, _AUTOGRAD),
    _group(2, 0, _NOISE),
    _group(0.7, 0, _CASTS),
    _group(0.4, 0, _POLES),
]

_MATRICES = """
    {a} @ {T:last,few}
    {a} @ {a}.mT / {last}
    ({a} @ {T:last}[..., None]).squeeze(-1)
    ({a} * {T:rows}[..., None]).sum(-2)
    {a} * {f} + {T:rows}[..., None] * {T:last}[..., None, :]
    torch.einsum("...ij,...i->...j", {a}, {T:rows})
    torch.einsum("...i,...j->...ij", {T:rows}, {T:last}) + {a}
    ({T:rows}[..., None] + {W:rows,last} + {a}).logsumexp(-2)
    {a}.amax((-2, -1))
    {a}.tril()
    {a}.tanh().prod({d})
    torch.diag_embed({T:few})
"""

_SOLVES = """
    {u} = {T:few,few}.tanh(); {v} = torch.linalg.inv({u} @ {u}.mT + torch.eye({few}))
    {u} = {T:few,few}.tanh() + 5 * torch.eye({few}); {v} = torch.linalg.solve({u}, {T:few,2})
    {u} = {T:few,few}.tanh() + 5 * torch.eye({few}).flip(0); {v} = torch.linalg.solve({u}, {T:few})
    {u} = {T:8,8}.tanh() + 9 * torch.eye(8).roll(1, 0); {v} = {u}.inverse()
"""

_ATTENTION = """
    {u} = ({M:width,few} @ {T:few}[..., None]).softmax(-2); {v} = ({u} * {M:width,3}).sum(-2)
    {u} = ({M:width,few} + {T:1,few}).tanh() @ {W:few}; {v} = {u}.softmax(-1)
    {u} = {T:width}.masked_fill({M:width} > 0.5, -1e4); {v} = {u}.softmax(-1)
    {u} = {T:1,width}.masked_fill({M:1,width} > 1, -torch.inf); {v} = {u}.softmax(-1) @ {M:width,2}
    {u} = {T:width} * 2; {u}.data.masked_fill_({M:width} > 0.5, -1e4); {v} = {u}.softmax(-1)
    F.scaled_dot_product_attention({T:1,few}, {M:width,few}, {M:width,3})
    F.scaled_dot_product_attention({T:2,1,4}, {M:2,few,4}, {M:2,few,4}, {M:1,1,few} < 0.5)
    F.scaled_dot_product_attention({T:2,2,4}, {T:2,few,4}, {T:2,few,4}, scale={f})
    F.conv1d({T:2,width}, {W:few,2,3}, padding=1)
    F.conv1d({T:1,width}, {W:few,1,5}, {W:few}, padding="same")
    F.conv1d({T:2,7}, {W:4,1,2}, stride=2, dilation=2, groups=2)
"""

_INDICES = """
    F.one_hot({I:width}, {width}).to({a}.dtype)
    F.embedding({I:width}, {W:width,few})
    F.embedding({I:width}, {W:width,few}, padding_idx=0)
    {W:width,few}[{I:width}]
    {W:width}[{I:width} - 1]
    {T:width}.gather(-1, {I:width}[..., None])
    {T:width}.scatter(-1, {I:width}[..., None], 0.5)
    {T:width}.scatter_add(-1, {I:width}[..., None], {T:1})
    {a}.gather({d}, {like}.argmax({d}, keepdim=True))
    {a}.take_along_dim({like}.argmin({d}, keepdim=True), {d})
    {u} = {a}.max({d}); {v} = {u}.values + {u}.indices / {n}
    {a}.index_select({d}, torch.arange({n}).flip(0))
    {a}[..., [0, -1, 0]]
    {a} * ({a} > 0).any({d}, keepdim=True)
    {a} + ({a} > -1).all({d}, keepdim=True)
    {T:} + ({I:width} * 7 - 9) // 2 % 5
    {T:} * ({I:width} == {I:width})
    {T:} + ({I:width}.to(torch.int8) * 77 - 100 > 44) + ({I:width}.byte() - 2) / 256
    {T:} + (({I:width} + 2**40) * 3 % 7).clamp(1, 5)
    {a} + {a}[..., 1:].sum(-1, keepdim=True) / {last}
    {a} % 0.75
    {a} % ({b}.abs() + 0.5)
    torch.div({a}, -0.5, rounding_mode="floor")
    {a} * ({a} > 0).cumsum({d}) / {n}
    {a}.norm(3, {d})
    torch.atan2({a}, {b}.abs() + 0.5)
"""

_SAMPLES = """
    torch.bernoulli({a}.sigmoid())
    {u} = {a}.sigmoid(); {v} = torch.bernoulli({u}).detach() + {u} - {u}.detach()
    Bernoulli(logits={a}).sample()
    F.gumbel_softmax({a}, dim={d})
    F.gumbel_softmax({a}, tau={f}, hard=True)
    Normal({a}, F.softplus({b}) + 0.1).rsample()
    Normal({a}, {b}.abs()).sample()
    Normal({a}, 1.5).log_prob({b})
    torch.normal({a}, {like}.abs())
    Categorical(logits={T:width}).log_prob({I:width})
    Categorical(logits={a}).entropy()
    OneHotCategoricalStraightThrough(logits={a}).rsample()
"""

GENERAL = [
    _group(8, 2, _MATRICES),
    _group(1.5, 0, _SOLVES),
    _group(4, 0, _ATTENTION),
    _group(7, 1, _INDICES),
    _group(4, 1, _SAMPLES),
]

MASKS = [
    *("({a} > 0)", "({a} <= 0.5)", "({a} >= {b})", "({a} == {b})", "({a} != 0)", "({b} < {f})"),
    *("(({a} > 0) & ({b} < 0.5))", "(~({a} < 0) | ({b} > 1))", "(({a} > 0) ^ ({b} > 0))"),
]

# Of `{a}`, which has one axis of features.
CHOICES = [
    *("{a}.argmax(-1)", "{a}.argmin(-1)", "{a}.max(-1).indices", "({a}[..., 1:] > 0).sum(-1)"),
    "torch.multinomial({a}.softmax(-1), 1)[..., 0]",
    "torch.multinomial({a}.relu() + 0.5 * ({a} > -2), 1).squeeze(-1)",
    "Categorical(logits={a}).sample()",
    "Categorical({a}.sigmoid()).sample()",
]

# From the state `{a}` to the next one. Most keep it bounded.
UPDATES = [
    *("{like}.tanh()", "({a} + {like}).tanh()", "({a} * {b} + {like}).sin()", "{like}"),
    *("{f} * {a} + {like}.tanh()", "torch.lerp({a}, {like}.tanh(), {b}.sigmoid())"),
    *("({a} - {like}).clamp(-1, 1)", "torch.where({mask}, {a}, {like})", "{a} * 0.5 + {like}"),
]

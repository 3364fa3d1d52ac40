"""The kernels behind `nn.LSTMCell` and `nn.GRUCell` on a GPU, which ATen has for CUDA only.

Each takes the results of the matmuls, and gives a workspace for its backward.
"""

import torch


def _widened(gates, bias):
    wide = gates.to(torch.promote_types(gates.dtype, torch.float32))
    return wide if bias is None else wide + bias


def lstm_cell(input_gates, hidden_gates, cx, input_bias=None, hidden_bias=None):
    total = _widened(input_gates, input_bias) + _widened(hidden_gates, hidden_bias)
    i, f, g, o = total.chunk(4, 1)
    i, f, g, o = i.sigmoid(), f.sigmoid(), g.tanh(), o.sigmoid()
    cy = f * cx + i * g
    results = o * cy.tanh(), cy, torch.cat([i, f, g, o], 1)
    return tuple(result.to(cx.dtype) for result in results)


def lstm_cell_backward(grad_hy, grad_cy, cx, cy, workspace, has_bias):
    i, f, g, o = _widened(workspace, None).chunk(4, 1)
    dh, dc = (torch.zeros_like(i) if grad is None else grad for grad in (grad_hy, grad_cy))
    squashed = _widened(cy, None).tanh()
    dc = dc + dh * o * (1 - squashed**2)
    di, df, do = dc * g * i * (1 - i), dc * cx * f * (1 - f), dh * squashed * o * (1 - o)
    gates = torch.cat([di, df, dc * i * (1 - g**2), do], 1).to(cx.dtype)
    return gates, (dc * f).to(cx.dtype), gates.sum(0) if has_bias else None


def gru_cell(input_gates, hidden_gates, hx, input_bias=None, hidden_bias=None):
    xr, xz, xn = _widened(input_gates, input_bias).chunk(3, 1)
    hr, hz, hn = _widened(hidden_gates, hidden_bias).chunk(3, 1)
    r, z = (xr + hr).sigmoid(), (xz + hz).sigmoid()
    n = (xn + r * hn).tanh()
    return (n + z * (hx - n)).to(hx.dtype), torch.cat([r, z, n, hx, hn], 1).to(hx.dtype)


def gru_cell_backward(grad_hy, workspace, has_bias):
    r, z, n, hx, hn = _widened(workspace, None).chunk(5, 1)
    dn = grad_hy * (1 - z) * (1 - n**2)
    dr, dz = dn * hn * r * (1 - r), grad_hy * (hx - n) * z * (1 - z)
    of_input = torch.cat([dr, dz, dn], 1).to(grad_hy.dtype)
    of_hidden = torch.cat([dr, dz, dn * r], 1).to(grad_hy.dtype)
    biases = (of_input.sum(0), of_hidden.sum(0)) if has_bias else (None, None)
    return of_input, of_hidden, (grad_hy * z).to(grad_hy.dtype), *biases


KERNELS = {
    "aten::_thnn_fused_lstm_cell": lstm_cell,
    "aten::_thnn_fused_lstm_cell_backward_impl": lstm_cell_backward,
    "aten::_thnn_fused_gru_cell": gru_cell,
    "aten::_thnn_fused_gru_cell_backward": gru_cell_backward,
}

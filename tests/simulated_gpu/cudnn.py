"""cuDNN's RNN calls, on the CPU in float64, from the equations in cuDNN's manual.

Backward runs forward again under autograd. So the reserve space holds the dropout seed and the
input, and then the weights' gradients from one backward call to the next.
"""

import ctypes
from ctypes import byref, c_int, c_int64, c_size_t, c_void_p
from functools import cache
from typing import NamedTuple

import torch
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence, pad_packed_sequence

from tests.simulated_gpu import device
from tests.simulated_gpu.bridge import Refusal, native, serves

# From cudnn_graph.h and cudnn_adv.h.
CUDNN_DATA_FLOAT, CUDNN_DATA_DOUBLE, CUDNN_DATA_HALF, CUDNN_DATA_BFLOAT16 = 0, 1, 2, 9
CUDNN_RNN_RELU, CUDNN_RNN_TANH, CUDNN_LSTM, CUDNN_GRU = range(4)
CUDNN_BIDIRECTIONAL = 1
CUDNN_FMA_MATH = 3
CUDNN_RNN_DATA_LAYOUT_SEQ_MAJOR_PACKED, CUDNN_RNN_DATA_LAYOUT_BATCH_MAJOR_UNPACKED = 1, 2
CUDNN_STATUS_EXECUTION_FAILED = 5000

_DTYPES = {
    CUDNN_DATA_FLOAT: torch.float32,
    CUDNN_DATA_DOUBLE: torch.float64,
    CUDNN_DATA_HALF: torch.float16,
    CUDNN_DATA_BFLOAT16: torch.bfloat16,
}
_GATES = {CUDNN_RNN_RELU: 1, CUDNN_RNN_TANH: 1, CUDNN_LSTM: 4, CUDNN_GRU: 3}
_PROJECTION = 8  # its linLayerID
_SEED_BYTES = 8
_LARGEST_BATCH = 1 << 16


class Network(NamedTuple):
    """What a call's descriptors say."""

    cell: int
    dtype: torch.dtype
    tf32: bool
    input_size: int
    hidden: int
    output_size: int  # of one direction
    layers: int
    directions: int
    dropout: float
    layout: int
    lengths: tuple
    weight_count: int
    offsets: tuple  # [layer and direction][linLayerID]: (of the matrix, of the bias or None)

    def sequences(self, address, width):
        """The memory of x, y or their gradients, in its own layout."""
        steps, batch = max(self.lengths), len(self.lengths)
        shape = {
            CUDNN_RNN_DATA_LAYOUT_SEQ_MAJOR_PACKED: (sum(self.lengths),),
            CUDNN_RNN_DATA_LAYOUT_BATCH_MAJOR_UNPACKED: (batch, steps),
        }.get(self.layout, (steps, batch))
        return device.tensor_at(address, self.dtype, *shape, width)

    def inputs(self, address):
        return self.sequences(address, self.input_size)

    def outputs(self, address):
        return self.sequences(address, self.directions * self.output_size)

    def states(self, h, c):
        """A null address stands for zeros that are read, or a result that is not wanted."""
        leading = self.layers * self.directions, len(self.lengths)
        return [
            device.tensor_at(address, self.dtype, *leading, width)
            if address
            else torch.zeros(*leading, width, dtype=self.dtype)
            for address, width in ((h, self.output_size), (c, self.hidden))
        ]

    def weights(self, address):
        return device.tensor_at(address, self.dtype, self.weight_count)

    @property
    def reserve_bytes(self):
        inputs = max(self.lengths) * len(self.lengths) * self.input_size
        return _SEED_BYTES + (self.weight_count + inputs) * self.dtype.itemsize

    def reserve(self, address):
        """The seed, the weights' gradients and the input."""
        gradients = self.weights(address + _SEED_BYTES)
        x = self.inputs(address + _SEED_BYTES + gradients.nbytes)
        return c_int64.from_address(address), gradients, x


@cache
def _real():
    return ctypes.CDLL("libcudnn.so.9")


def _ask(function, *arguments):
    status = getattr(_real(), function)(*arguments)
    assert status == 0, f"{function} failed with status {status}"


def _describe(handle, rnn, x_layout):
    """Also gives the address of the dropout's state."""
    handle, rnn, x_layout = map(c_void_p, (handle, rnn, x_layout))
    fields = [c_int() for _ in range(12)]
    dropout, states, weight_bytes = c_void_p(), c_void_p(), c_size_t()
    _ask("cudnnGetRNNDescriptor_v8", rnn, *map(byref, fields), byref(dropout), byref(c_int()))
    _, cell, _, direction, _, data_type, _, math, inputs, hidden, outputs, layers = (
        field.value for field in fields
    )
    _ask("cudnnGetRNNWeightSpaceSize", handle, rnn, byref(weight_bytes))

    layout, batch = c_int(), c_int()
    sizes = byref(c_int()), byref(layout), byref(c_int()), byref(batch), byref(c_int())
    lengths, padding = (c_int * _LARGEST_BATCH)(), ctypes.c_double()
    _ask("cudnnGetRNNDataDescriptor", x_layout, *sizes, len(lengths), lengths, byref(padding))

    dtype, directions = _DTYPES[data_type], 2 if direction == CUDNN_BIDIRECTIONAL else 1
    ids = [*range(2 * _GATES[cell]), *([_PROJECTION] if outputs != hidden else [])]
    offsets = tuple(
        tuple(_offsets(handle, rnn, index, weight_bytes, id, dtype) for id in ids)
        for index in range(layers * directions)
    )
    network = Network(
        cell=cell,
        dtype=dtype,
        tf32=dtype == torch.float32 and math != CUDNN_FMA_MATH,
        input_size=inputs,
        hidden=hidden,
        output_size=outputs,
        layers=layers,
        directions=directions,
        dropout=native.simulated_dropout(dropout, byref(states)),
        layout=layout.value,
        lengths=tuple(lengths[: batch.value]),
        weight_count=weight_bytes.value // dtype.itemsize,
        offsets=offsets,
    )
    return network, states.value


def _offsets(handle, rnn, index, weight_bytes, linear_id, dtype):
    """Where the real library puts a matrix and its bias, in elements. It reads no memory."""
    base, matrix, bias = c_void_p(1 << 20), c_void_p(), c_void_p()
    places = _tensor_descriptor(), byref(matrix), _tensor_descriptor(), byref(bias)
    _ask("cudnnGetRNNWeightParams", handle, rnn, index, weight_bytes, base, linear_id, *places)
    return tuple(at.value and (at.value - base.value) // dtype.itemsize for at in (matrix, bias))


@cache
def _tensor_descriptor():
    descriptor = c_void_p()
    _ask("cudnnCreateTensorDescriptor", byref(descriptor))
    return descriptor


def _run(network, x, h, c, weights, seed):
    """Returns y, h and c. `seed` is None in inference, which has no dropout."""
    lengths = torch.tensor(network.lengths)
    active = (torch.arange(lengths.max())[:, None] < lengths)[..., None]
    packed = network.layout == CUDNN_RNN_DATA_LAYOUT_SEQ_MAJOR_PACKED
    batch_first = network.layout == CUDNN_RNN_DATA_LAYOUT_BATCH_MAJOR_UNPACKED
    if packed:
        x, _ = pad_packed_sequence(PackedSequence(x, active.sum((1, 2))))
    x = x.transpose(0, 1) if batch_first else x
    generator, finals = torch.Generator().manual_seed(seed or 0), []
    for layer in range(network.layers):
        if layer and network.dropout and seed is not None:
            keep = torch.rand(x.shape, generator=generator) >= network.dropout
            x = x * keep / (1 - network.dropout or 1)
        halves = []
        for direction in range(network.directions):
            index = layer * network.directions + direction
            step = _step_function(network, weights, index, x.shape[2])
            state, outputs = (h[index], c[index]), [None] * len(x)
            for t in range(len(x))[:: -1 if direction else 1]:
                pairs = zip(step(x[t], *state), state, strict=True)
                state = [torch.where(active[t], new, old) for new, old in pairs]
                outputs[t] = state[0]
            halves.append(torch.stack(outputs))
            finals.append(state)
        x = torch.cat(halves, 2)
    y = pack_padded_sequence(x, lengths).data if packed else x
    return y.transpose(0, 1) if batch_first else y, *map(torch.stack, zip(*finals, strict=True))


def _step_function(network, weights, index, input_size):
    gates, hidden, offsets = _GATES[network.cell], network.hidden, network.offsets[index]
    rounded = device.round_to_tf32 if network.tf32 else lambda values: values

    def linear(offsets, rows, columns):
        matrices = [weights[at : at + rows * columns].view(rows, columns) for at, _ in offsets]
        biases = [weights[at : at + rows] for _, at in offsets if at is not None]
        matrix, bias = rounded(torch.cat(matrices)), torch.cat(biases) if biases else None
        return lambda x: torch.nn.functional.linear(rounded(x), matrix, bias)

    from_input = linear(offsets[:gates], hidden, input_size)
    from_state = linear(offsets[gates : 2 * gates], hidden, network.output_size)
    projection = offsets[2 * gates :]
    project = linear(projection, network.output_size, hidden) if projection else lambda h: h

    def step(x, h, c):
        if network.cell == CUDNN_GRU:
            (xr, xz, xn), (hr, hz, hn) = from_input(x).chunk(3, 1), from_state(h).chunk(3, 1)
            r, z = torch.sigmoid(xr + hr), torch.sigmoid(xz + hz)
            return (1 - z) * torch.tanh(xn + r * hn) + z * h, c
        total = from_input(x) + from_state(h)
        if network.cell != CUDNN_LSTM:
            return total.relu() if network.cell == CUDNN_RNN_RELU else total.tanh(), c
        i, f, g, o = total.chunk(4, 1)
        c = torch.sigmoid(f) * c + torch.sigmoid(i) * torch.tanh(g)
        return project(torch.sigmoid(o) * torch.tanh(c)), c

    return step


def _submit(name, stream, compute, network):
    try:
        device.submit(f"cudnn/{name}", stream, compute, network)
    except Refusal:
        raise Refusal(CUDNN_STATUS_EXECUTION_FAILED) from None


@serves("cudnnGetRNNTempSpaceSizes")
def _reserve_size(handle, rnn, x_layout, size):
    network, _ = _describe(handle, rnn, x_layout)
    c_size_t.from_address(size).value = network.reserve_bytes


@serves("cudnnRNNForward")
def _forward(handle, stream, rnn, x_layout, training, x, y, hx, hy, cx, cy, weights, reserve):
    network, dropout_state = _describe(handle, rnn, x_layout)

    def compute():
        given = network.inputs(x), *network.states(hx, cx), network.weights(weights)
        seed = None
        if training:
            saved_seed, _, saved_x = network.reserve(reserve)
            saved_x.copy_(network.inputs(x))
            seed = saved_seed.value = _next_seed(dropout_state) if network.dropout else 0
        results = _run(network, *(tensor.double() for tensor in given), seed)
        destinations = network.outputs(y), *network.states(hy, cy)
        for destination, result in zip(destinations, results, strict=True):
            destination.copy_(result)

    _submit("forward", stream, compute, network)


def _next_seed(dropout_state):
    state = c_int64.from_address(dropout_state)
    state.value += 1
    return state.value


@serves("cudnnRNNBackwardData_v8")
def _backward_data(
    handle, stream, rnn, x_layout, dy, dx, hx, dhy, dhx, cx, dcy, dcx, weights, reserve
):
    network, _ = _describe(handle, rnn, x_layout)

    def compute():
        seed, weight_gradients, x = network.reserve(reserve)
        given = x, *network.states(hx, cx), network.weights(weights)
        leaves = [tensor.double().requires_grad_() for tensor in given]
        upstream = [tensor.double() for tensor in (network.outputs(dy), *network.states(dhy, dcy))]
        gradients = torch.autograd.grad(_run(network, *leaves, seed.value), leaves, upstream)
        destinations = network.inputs(dx), *network.states(dhx, dcx), weight_gradients
        for destination, gradient in zip(destinations, gradients, strict=True):
            destination.copy_(gradient)

    _submit("backward_data", stream, compute, network)


@serves("cudnnRNNBackwardWeights_v8")
def _backward_weights(handle, stream, rnn, x_layout, gradients, reserve):
    network, _ = _describe(handle, rnn, x_layout)

    def compute():
        _, weight_gradients, _ = network.reserve(reserve)
        network.weights(gradients).add_(weight_gradients)

    _submit("backward_weights", stream, compute, network)

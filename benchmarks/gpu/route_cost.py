"""What rnnfuse adds on the host to a call that PyTorch's own operator serves. Needs no GPU.

Both modules run the same operator, on tiny CPU tensors, with the GPU's default in place of the
CPU's. The difference is the route: the lookup, the verdict, and in a layer's training one autograd
node. It leaves out the launch that gathers a layer's weights for cuDNN.
"""

import os
from functools import partial
from unittest import mock

import torch
from host_cost import call_of, count_frames
from torch import nn

import rnnfuse
from rnnfuse.backends import selection
from rnnfuse.bench.timing import interleaved


def main() -> None:
    torch.set_num_threads(1)
    os.environ["RNNFUSE_PLAN_AFTER"] = "inf"
    print(f"{'':10}{'mode':10} frames  stock, us  added, us")
    for layer_type in (nn.LSTMCell, nn.GRUCell, nn.LSTM):
        for mode in ("inference", "training"):
            make = partial(call_of, is_cell=layer_type is not nn.LSTM, training=mode == "training")
            with mock.patch.object(selection, "choose", return_value=selection.GPU):
                calls = {
                    "stock": make(layer_type(4, 4)),
                    "ours": make(rnnfuse.accelerate(layer_type(4, 4))),
                }
                stock, ours = (1e6 * t.median for t in interleaved(calls, "cpu", 2).values())
                frames = count_frames(calls["ours"])
            print(
                f"{layer_type.__name__:10}{mode:10} {frames:6} {stock:10.1f} {ours - stock:10.1f}"
            )


if __name__ == "__main__":
    main()

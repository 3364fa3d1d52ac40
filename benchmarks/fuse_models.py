"""The models of fuse_packages.py. Each is built from its package as the package documents it."""

import sys
from collections.abc import Callable
from importlib import import_module
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from types import ModuleType, SimpleNamespace
from typing import Any, NamedTuple
from unittest.mock import MagicMock

import torch
from torch import Tensor, nn
from torch.nn import functional

# The packages import these to read data, to plot or to score. No model here uses them.
UNUSED = (
    *("h5py", "torchaudio", "numba", "sklearn", "sklearn.metrics"),
    *("xarray", "xarray.core", "xarray.core.dataarray", "xarray.core.dataset"),
)
# These packages' own start-up code imports every model that they have.
WITHOUT_START_UP = ("pypots", "neuralhydrology.modelzoo")

Call = Callable[[Any], Any]  # of a model


class Case(NamedTuple):
    model: nn.Module
    loop: Call  # calls the module or the method that has the loop
    whole: Call


def prepare_imports() -> None:
    for name in UNUSED:
        sys.modules[name] = MagicMock(__version__="2.9.0", __spec__=ModuleSpec(name, None))
    for name in WITHOUT_START_UP:
        spec = find_spec(name)
        assert spec is not None, f"{name} is not installed"
        sys.modules[name] = ModuleType(name)
        sys.modules[name].__path__ = list(spec.submodule_search_locations or ())


class SpikingNetwork(nn.Module):
    """snntorch leaves the loop over time to its user. This is the usual one."""

    def __init__(self) -> None:
        super().__init__()
        leaky = import_module("snntorch").Leaky
        self.hidden, self.hidden_neurons = nn.Linear(64, 128), leaky(beta=0.9)
        self.output, self.output_neurons = nn.Linear(128, 16), leaky(beta=0.9)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        first, second = self.hidden_neurons.reset_mem(), self.output_neurons.reset_mem()
        spikes, potentials = [], []
        for step in range(len(x)):
            fired, first = self.hidden_neurons(self.hidden(x[step]), first)
            fired, second = self.output_neurons(self.output(fired), second)
            spikes.append(fired)
            potentials.append(second)
        return torch.stack(spikes), torch.stack(potentials)


def snntorch() -> Case:
    x = torch.rand(100, 16, 64)
    return Case(SpikingNetwork(), lambda m: m(x), lambda m: m(x)[0].sum(0))


def norse() -> Case:
    library, x = import_module("norse.torch"), torch.rand(100, 16, 64)
    model = library.SequentialState(library.LIFRecurrent(64, 128), nn.Linear(128, 16), library.LI())
    return Case(model, lambda m: m[0](x)[0], lambda m: m(x)[0])


def pytorch_crf() -> Case:
    """A BiLSTM-CRF tagger's loss."""
    crf = import_module("torchcrf").CRF(17)
    parts = nn.Embedding(5000, 64), nn.LSTM(64, 64, bidirectional=True), nn.Linear(128, 17), crf
    words, tags = torch.randint(5000, (100, 16)), torch.randint(17, (100, 16))
    mask = torch.arange(100)[:, None] < torch.randint(50, 101, (16,))
    emissions = torch.randn(100, 16, 17, requires_grad=True)
    return Case(
        nn.ModuleList(parts),
        lambda m: m[3](emissions, tags, mask),
        lambda m: m[3](m[2](m[1](m[0](words))[0]), tags, mask),
    )


def ncps() -> Case:
    cfc, x = import_module("ncps.torch").CfC(16, 64), torch.randn(16, 100, 16)
    model = nn.ModuleList([cfc, nn.Linear(64, 2)])
    return Case(model, lambda m: m[0](x), lambda m: m[1](m[0](x)[0]))


def neuralhydrology() -> Case:
    dynamic, static = [f"forcing{k}" for k in range(5)], [f"basin{k}" for k in range(27)]
    settings = {"model": "ealstm", "head": "regression", "output_activation": "linear"}
    config = import_module("neuralhydrology.utils.config").Config(
        settings
        | {"hidden_size": 64, "output_dropout": 0.4, "initial_forget_bias": 3, "seq_length": 365}
        | {"dynamic_inputs": dynamic, "static_attributes": static, "target_variables": ["flow"]}
    )
    data = {"x_d": {name: torch.randn(16, 365, 1) for name in dynamic}, "x_s": torch.randn(16, 27)}
    model = import_module("neuralhydrology.modelzoo.ealstm").EALSTM(config)
    return Case(model, lambda m: m(data)["h_n"], lambda m: m(data)["y_hat"])


def speechbrain_ligru() -> Case:
    x, gates, h = torch.randn(8, 200, 40), torch.randn(8, 200, 256), torch.zeros(8, 128)
    model = import_module("speechbrain.nnet.RNN").LiGRU(128, x.shape, num_layers=2)
    return Case(model, lambda m: m.rnn[0]._ligru_cell(gates, h), lambda m: m(x))


def speechbrain_decoder() -> Case:
    decoder = import_module("speechbrain.nnet.RNN").AttentionalRNNDecoder(
        "gru", "content", hidden_size=128, attn_dim=64, num_layers=1, enc_dim=128, input_size=32
    )
    encoder = nn.GRU(40, 64, batch_first=True, bidirectional=True)
    model = nn.ModuleList([encoder, nn.Embedding(500, 32), decoder, nn.Linear(128, 500)])
    audio, tokens, lengths = torch.randn(8, 100, 40), torch.randint(500, (8, 50)), torch.rand(8)
    embedded, encoded, lengths = torch.randn(8, 50, 32), torch.randn(8, 100, 128), lengths / 2 + 0.5
    return Case(
        model,
        lambda m: m[2](embedded, encoded, lengths),
        lambda m: m[3](m[2](m[1](tokens), m[0](audio)[0], lengths)[0]),
    )


def pypots() -> Case:
    def direction() -> dict[str, Tensor]:
        mask = (torch.rand(16, 48, 36) > 0.3).float()
        return {
            "X": torch.randn(16, 48, 36),
            "missing_mask": mask,
            "deltas": torch.rand(16, 48, 36),
        }

    inputs = {"forward": direction(), "backward": direction()}
    model = import_module("pypots.nn.modules.brits").BackboneBRITS(48, 36, 64)
    return Case(model, lambda m: m.rits_f(inputs, "forward"), lambda m: m(inputs))


def sb3_contrib() -> Case:
    box = import_module("gymnasium.spaces").Box
    policies = import_module("sb3_contrib.common.recurrent.policies")
    policy = policies.RecurrentActorCriticPolicy(
        box(-1, 1, (16,)), box(-1, 1, (4,)), lambda _: 1e-3, lstm_hidden_size=64
    )
    observed, actions = torch.randn(8 * 128, 16), torch.randn(8 * 128, 4)
    starts, state = (torch.rand(8 * 128) < 0.02).float(), (torch.zeros(1, 8, 64),) * 2
    states = SimpleNamespace(pi=state, vf=state)
    return Case(
        policy,
        lambda m: m._process_sequence(observed, state, starts, m.lstm_actor),
        lambda m: m.evaluate_actions(observed, actions, states, starts),
    )


def transformers() -> Case:
    library = import_module("transformers")
    library.logging.set_verbosity_error()
    config = library.MambaConfig(
        vocab_size=1000, hidden_size=64, num_hidden_layers=2, use_associative_scan=False
    )
    tokens, x = torch.randint(1000, (4, 128)), torch.randn(4, 128, 64)
    return Case(
        library.MambaModel(config),
        lambda m: m.layers[0].mixer(x),
        lambda m: m(tokens, use_cache=False).last_hidden_state,
    )


def mambapy() -> Case:
    library = import_module("mambapy.mamba")
    model = library.Mamba(library.MambaConfig(d_model=64, n_layers=2, pscan=False))
    x, inner = torch.randn(4, 128, 64), torch.randn(4, 128, 128)
    return Case(model, lambda m: m.layers[0].mixer.ssm(inner, None), lambda m: m(x))


THE_TEN: dict[str, Callable[[], Case]] = {
    "snntorch, Leaky": snntorch,
    "norse, LIFRecurrent": norse,
    "pytorch-crf": pytorch_crf,
    "ncps, CfC": ncps,
    "neuralhydrology, EA-LSTM": neuralhydrology,
    "speechbrain, LiGRU": speechbrain_ligru,
    "speechbrain, attention decoder": speechbrain_decoder,
    "pypots, BRITS": pypots,
    "sb3-contrib, masked LSTM": sb3_contrib,
    "transformers, Mamba": transformers,
}
OTHERS: dict[str, Callable[[], Case]] = {"mambapy": mambapy}


class PlainLswm(nn.Module):
    """LSWM as a loop over its equations. It has the parameters of `rnnfuse.LSWM`."""

    def __init__(self, words: int, width: int) -> None:
        super().__init__()
        self.embedding, self.norm = nn.Embedding(words, width), nn.LayerNorm(width)
        self.W_f, self.W_i, self.W_o, self.W_q, self.W_k, self.W_v = (
            nn.Linear(width, width) for _ in range(6)
        )

    def forward(self, tokens: Tensor) -> Tensor:
        x, s = self.embedding(tokens), functional.softsign
        h = c = torch.zeros_like(x[:, 0])
        q = k = v = torch.ones_like(h)
        for t in range(tokens.size(1)):
            u = x[:, t] + h + s(c)
            f, i = (s(self.W_f(u)) + 1) / 2, (s(self.W_i(u)) + 1) / 2
            q, k, v = self.W_q(u * s(q)), self.W_k(u * s(k)), self.W_v(u * s(v))
            c = f * c + i * k * v
            h = (s(self.W_o(c)) + 1) / 2 * s(c * q)
        return self.norm(h)

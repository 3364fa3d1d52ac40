"""Each option against what a user would write without it."""

import pytest
import torch
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
from torch.utils._pytree import tree_map

import rnnfuse
from rnnfuse.backends import windows
from rnnfuse.backends.cpu import CpuBackend
from rnnfuse.runtime import dispatch
from tests.layers import assert_same, every_kind, floats, make, randn, three_cells, with_gradients

LENGTHS = [2, 0, 5, 1]


def zero_padded(rows, steps):
    return torch.nn.functional.pad(rows, (0, 0, 0, 0, 0, steps - len(rows)))


@every_kind
def test_lengths_are_each_sequence_alone_whatever_the_padding(kind, device):
    layer, x = make(kind, device, bidirectional=True), randn(5, 4, 3, device=device)
    padding = (torch.arange(5)[:, None] >= torch.tensor(LENGTHS)).to(device)
    fused = layer(x.masked_fill(padding[..., None], torch.nan), lengths=LENGTHS)
    with rnnfuse.backend("reference"):
        alone = [layer(x[: max(n, 1), b : b + 1]) for b, n in enumerate(LENGTHS)]
    output = torch.cat([zero_padded(o[:n], 5) for (o, _), n in zip(alone, LENGTHS, strict=True)], 1)
    state = [torch.cat(parts, 1) for parts in zip(*(floats(s) for _, s in alone), strict=True)]
    empty = torch.tensor([1], device=device)
    state = [part.index_fill(1, empty, k >= 2) for k, part in enumerate(state)]
    wrt = (x, list(layer.parameters()))
    assert_same(with_gradients(fused, *wrt), with_gradients((output, state), *wrt))


@every_kind
def test_resets_split_a_sequence_in_both_directions(kind, device):
    layer = make(kind, device, bidirectional=True, batch_first=True)
    x, resets = randn(2, 6, 3, device=device), torch.zeros(2, 6, dtype=torch.bool)
    resets[0, [2, 3]] = True
    resets[1, 4] = True  # in the padding, where it must count for nothing
    fused = layer(x, resets=resets, lengths=[6, 4])[0]
    with rnnfuse.backend("reference"):
        first = torch.cat([layer(piece)[0] for piece in x[0].split([2, 1, 3])])
        second = zero_padded(layer(x[1, :4])[0][:, None], 6)[:, 0]
    wrt = (x, list(layer.parameters()))
    assert_same(with_gradients(fused, *wrt), with_gradients(torch.stack([first, second]), *wrt))


@three_cells
def test_a_reset_at_the_first_step_discards_the_given_state(kind):
    layer, x = make(kind), randn(3, 2, 3)
    state = tree_map(lambda part: randn(*part.shape), layer(x)[1])
    resets = torch.tensor([[True, False], [False, False], [False, False]])
    output = layer(x, state, resets=resets)[0]
    assert_same(output, torch.stack([layer(x)[0][:, 0], layer(x, state)[0][:, 1]], 1))
    for grad in torch.autograd.grad(output.sum(), floats(state)):
        assert not grad[:, 0].any()
        assert grad[:, 1].any()


def test_resets_with_packed_input_are_in_the_order_of_the_padded_batch():
    layer, x, lengths = make("lstm", bidirectional=True), randn(5, 3, 3), [2, 5, 4]
    resets = torch.rand(5, 3) < 0.4
    packed, state = layer(pack_padded_sequence(x, lengths, enforce_sorted=False), resets=resets)
    assert_same((pad_packed_sequence(packed)[0], state), layer(x, lengths=lengths, resets=resets))


@pytest.mark.parametrize("kind", ["lstm", "lstm_norm"])
def test_recurrent_dropout_is_one_mask_a_sequence_on_the_recurrent_weights(kind, device):
    layer, x = make(kind, device, recurrent_dropout=0.5), randn(4, 1, 3, device=device)
    for _ in range(8):  # until a mask keeps some units and drops others
        output = layer(x)[0]
        kept = torch.autograd.grad(output.sum(), layer.weight_hh_l0)[0].ne(0).any(0)
        if 0 < kept.sum() < 5:
            break
    assert 0 < kept.sum() < 5
    layer.weight_hh_l0.data *= 2 * kept
    assert_same(layer.eval()(x)[0], output)


@three_cells
def test_recurrent_dropout_follows_the_seed_and_differs_by_row_and_direction(kind):
    layer = make(kind, bidirectional=True, recurrent_dropout=0.5)
    for name, parameter in list(layer.named_parameters())[len(list(layer.parameters())) // 2 :]:
        parameter.data = layer.get_parameter(
            name.removesuffix("_reverse").replace(".1.", ".0.")
        ).data
    x = randn(1, 1, 3).expand(4, 64, 3)

    def final(seed):
        torch.manual_seed(seed)
        return floats(layer(x)[1])[0]

    assert torch.equal(final(0), final(0))
    assert not torch.equal(final(0), final(1))
    assert len(final(0)[0].unique(dim=0)) > 8
    assert not torch.allclose(*final(0))
    layer.eval()
    assert_same(*final(0))


@every_kind
def test_return_states_are_the_final_states_of_every_prefix(kind, device):
    layer, x = make(kind, device, num_layers=2), randn(3, 2, 3, device=device)
    output, _, states = layer(x, return_states=True)
    with rnnfuse.backend("reference"):
        prefixes = [floats(layer(x[: t + 1])[1]) for t in range(3)]
    expected = [torch.stack([part[-1] for part in parts]) for parts in zip(*prefixes, strict=True)]
    assert_same(floats(states)[0], output)
    wrt = (x, list(layer.parameters()))
    assert_same(with_gradients(states, *wrt), with_gradients(expected, *wrt))


@three_cells
@pytest.mark.parametrize("packed", [False, True])
def test_recompute_changes_no_gradient_with_every_other_option_on(
    kind, packed, device, monkeypatch
):
    monkeypatch.setattr(windows, "_SHORTEST_RECOMPUTED", 2)
    settings = {"bidirectional": True, "batch_first": True, "recurrent_dropout": 0.3}
    layer, x = make(kind, device, 2, dropout=0.2, **settings), randn(3, 5, 3, device=device)
    resets, lengths = torch.rand(3, 5) < 0.3, [3, 5, 1]

    def run():
        torch.manual_seed(1)
        if packed:
            given = pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False)
            results = layer(given, resets=resets.T, return_states=True)
        else:
            results = layer(x, lengths=lengths, resets=resets, return_states=True)
        return with_gradients(results, x, list(layer.parameters()))

    with rnnfuse.backend("reference"):
        expected = run()
    layer.recompute = True
    assert_same(run(), expected)


@every_kind
def test_recompute_saves_a_small_part_of_the_tape(kind):
    def saved_bytes(layer):
        sizes = []
        with torch.autograd.graph.saved_tensors_hooks(lambda t: sizes.append(t.nbytes), id):
            layer(x)
        return sum(sizes) - x.nbytes

    x = randn(4000, 2, 3)
    assert saved_bytes(make(kind, recompute=True)) < saved_bytes(make(kind)) / 50


@three_cells
@pytest.mark.parametrize("bidirectional", [False, True])
def test_long_inference_runs_in_windows_and_gives_the_same(
    kind, bidirectional, monkeypatch, passes
):
    layer, x = make(kind, num_layers=2, bidirectional=bidirectional), randn(23, 3, 3)
    options = {"resets": torch.rand(23, 3) < 0.2, "return_states": True}
    packed = pack_padded_sequence(x, [9, 23, 1], enforce_sorted=False)
    expected = layer(x, lengths=[9, 23, 0], **options), layer(packed, **options)
    whole_passes = len(passes)
    monkeypatch.setattr(windows, "_CPU_WINDOW_VALUES", 100)
    monkeypatch.setattr(CpuBackend, "bounded", False)
    dispatch._prepared.clear()
    with torch.no_grad():
        assert_same((layer(x, lengths=[9, 23, 0], **options), layer(packed, **options)), expected)
    assert len(passes) >= 5 * whole_passes


def test_lswm_reads_each_row_to_its_own_end_a_window_at_a_time(monkeypatch):
    model, tokens = rnnfuse.LSWM(9, 6).double(), torch.randint(9, (3, 20))
    lengths = torch.tensor([20, 7, 13])
    expected = torch.cat([model(row[None, :n]) for row, n in zip(tokens, lengths, strict=True)])
    tokens[1, 7:] = -100
    assert_same(model(tokens, lengths=lengths), expected)
    monkeypatch.setattr(windows, "_CPU_WINDOW_VALUES", 3 * 6 * 4)
    embedded = []
    model.embedding.register_forward_hook(lambda _, given, __: embedded.append(given[0].shape[1]))
    with torch.no_grad():
        assert_same(model(tokens, lengths=lengths), expected)
    assert embedded == [4] * 5


def test_layer_norm_gains_start_at_one_also_after_a_reset():
    layer = rnnfuse.LSTM(3, 5, 2, layer_norm=True, bidirectional=True)
    for _ in range(2):
        norms = {n: p for n, p in layer.named_parameters() if n.startswith(("gain", "bias_c"))}
        assert len(norms) == 16
        assert all(p.eq(n.startswith("gain")).all() for n, p in norms.items())
        layer.reset_parameters()

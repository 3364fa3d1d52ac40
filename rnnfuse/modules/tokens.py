"""From token ids to the input of the recurrence: checks and the embedding."""

import torch
from torch import Tensor, nn

from rnnfuse.runtime import checks
from rnnfuse.runtime.inputs import Lengths, read_batch, within
from rnnfuse.torch_private import is_tracing, untraced


def check(tokens: Tensor) -> None:
    if not isinstance(tokens, Tensor) or tokens.dtype not in checks.INTEGER_DTYPES:
        raise TypeError(
            f"LSWM takes integer token ids, got {checks.describe(tokens)}; "
            "for sequences of vectors use rnnfuse.LSWMLayer"
        )
    if tokens.dim() != 2:
        raise ValueError(f"tokens must be 2D, [batch, time], got shape {list(tokens.shape)}")


def checked_lengths(tokens: Tensor, lengths: Lengths) -> Tensor:
    if not is_tracing():
        return read_batch(tokens[..., None], True, lengths=lengths).lengths  # type: ignore
    with untraced():
        read_batch(tokens[..., None], True, lengths=lengths)
    return lengths if isinstance(lengths, Tensor) else torch.as_tensor(lengths)


def embed(embedding: nn.Module, ids: Tensor, width: int) -> Tensor:
    if ids.is_cuda and isinstance(embedding, nn.Embedding):
        ids = within(ids, embedding.num_embeddings - 1, _outside("a token id", embedding))
    try:
        x: Tensor = embedding(ids)
    except IndexError:
        for table in (m for m in embedding.modules() if isinstance(m, nn.Embedding)):
            for wrong in ids[(ids < 0) | (ids >= table.num_embeddings)][:1].tolist():
                raise IndexError(_outside(f"token id {wrong}", table)) from None
        raise
    # In a trace a size is a tensor, and comparing it would warn.
    size = x.shape[-1] if isinstance(x, Tensor) and x.dim() == 3 else 0
    if not isinstance(size, Tensor) and size != width:
        raise ValueError(
            f"the embedding must give [batch, time, {width}], got {checks.describe(x)}"
        )
    return x


def _outside(what: str, table: nn.Embedding) -> str:
    return f"{what} is outside the vocabulary, [0, {table.num_embeddings - 1}]"

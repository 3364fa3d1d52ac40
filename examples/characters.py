"""A character language model on stacked LSWM, beside an LSTM of equal size.

Both read the same streams of text. The state goes on from piece to piece, and gradients stop at
each boundary (truncated backpropagation). Each then writes some text, a character at a time,
in one fused loop.
"""

import itertools
import math
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from common import command, reviews
from common.command import InputError, count, positive
from common.training import MAX_GRADIENT_NORM, say
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from tqdm import tqdm

import rnnfuse

CELLS = {"LSWM": rnnfuse.LSWMLayer, "LSTM": rnnfuse.LSTM}
STREAMS, PIECE, RATE = 32, 64, 3e-3
HELD_OUT_PIECES = 16


class CharacterModel(nn.Module):
    def __init__(self, cell: str, characters: int, width: int, layers: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(characters, width)
        self.rnn = CELLS[cell](width, width, layers)
        self.norm = nn.LayerNorm(width)
        self.head = nn.Linear(width, characters)

    def forward(self, ids: Tensor, state: Any = None) -> tuple[Tensor, Any]:
        """From ids `[time, batch]` to the logits of each next character, and the state."""
        output, state = self.rnn(self.embedding(ids), state)
        return self.head(self.norm(output)), state


def parameter_count(cell: str, characters: int, width: int, layers: int) -> int:
    with torch.device("meta"):
        return sum(p.numel() for p in CharacterModel(cell, characters, width, layers).parameters())


def matching_width(cell: str, characters: int, width: int, layers: int) -> int:
    """The width that brings this cell's model closest to the size of LSWM's at `width`."""
    target = parameter_count("LSWM", characters, width, layers)
    widths = range(width, width * 3 // 4, -1)
    return min(widths, key=lambda w: abs(parameter_count(cell, characters, w, layers) - target))


def losses(model: CharacterModel, ids: Tensor) -> Iterator[Tensor]:
    """The loss on each piece of `STREAMS` stretches of the text, read side by side."""
    streams = ids[: len(ids) // STREAMS * STREAMS].view(STREAMS, -1).t()
    state = None
    for start in range(0, len(streams) - 1, PIECE):
        piece = streams[start : start + PIECE + 1]
        logits, state = model(piece[:-1], state)
        state = [part.detach() for part in state]
        yield cross_entropy(logits.flatten(0, 1), piece[1:].flatten())


def train(model: CharacterModel, ids: Tensor, steps: int, title: str) -> None:
    optimiser = torch.optim.Adam(model.parameters(), RATE, fused=True)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, steps)
    epochs = itertools.chain.from_iterable(losses(model, ids) for _ in itertools.count())
    for loss in tqdm(itertools.islice(epochs, steps), title, steps, leave=False):
        optimiser.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), MAX_GRADIENT_NORM)
        optimiser.step()
        schedule.step()


@torch.no_grad()
def sample(model: CharacterModel, prompt: Tensor, length: int, temperature: float) -> list[int]:
    def choose(logits: Tensor) -> Tensor:
        return torch.multinomial((logits[-1] / temperature).softmax(-1), 1)

    def step(carried: tuple[Tensor, Any], _: None) -> tuple[Any, Tensor]:
        ids, state = carried
        logits, state = model(ids, state)
        return (choose(logits), tuple(state)), ids

    logits, state = model(prompt[:, None])
    _, written = rnnfuse.scan(step, (choose(logits), tuple(state)), length=length)
    return written.flatten().tolist()


def read_text(path: Path | None, encoding: str, size: int) -> str:
    if path is None:
        return "\n".join(review.text for review in reviews.imdb()).replace("<br />", "\n")[:size]
    try:
        return path.read_text(encoding)
    except (UnicodeError, LookupError) as error:
        raise InputError(f"cannot read {path} as {encoding} ({error}): set --encoding") from None


def main(argv: Sequence[str] | None = None) -> None:
    parser = command.new_parser(__doc__)
    command.add_run_options(parser)
    parser.add_argument("--text", type=Path, help="a file to learn from, in place of IMDB reviews")
    parser.add_argument("--encoding", default="utf-8-sig", help="of that file")
    parser.add_argument("--layers", type=count, default=2, help="in each stack")
    parser.add_argument("--width", type=count, default=128, help="LSWM's; the LSTM's follows")
    parser.add_argument("--steps", type=count, default=1000, help="of training")
    parser.add_argument("--prompt", help="what the samples go on from; by default, held-out text")
    parser.add_argument("--length", type=count, default=200, help="of each sample")
    parser.add_argument("--temperature", type=positive, default=0.7, help="of the sampling")
    args = parser.parse_args(argv)
    steps, width = (30, 32) if args.quick else (args.steps, args.width)

    device, piece = command.best_device(), STREAMS * PIECE
    text = read_text(args.text, args.encoding, (steps + 1 + HELD_OUT_PIECES) * piece)
    held_out = min(HELD_OUT_PIECES * piece, len(text) // 10)
    if held_out < 2 * STREAMS:
        raise InputError(f"the text has {len(text)} characters, and {20 * STREAMS} are needed")
    alphabet, prompt = sorted(set(text)), args.prompt or text[-held_out:][:20]
    if unknown := sorted(set(prompt) - set(alphabet)):
        raise InputError(f"the prompt has characters that the text lacks: {unknown}")
    number = {character: k for k, character in enumerate(alphabet)}
    ids, start = (torch.tensor([number[c] for c in part], device=device) for part in (text, prompt))

    for cell in CELLS:
        sizes = len(alphabet), matching_width(cell, len(alphabet), width, args.layers), args.layers
        torch.manual_seed(args.seed)
        model, began = CharacterModel(cell, *sizes).to(device), time.perf_counter()
        train(model, ids[:-held_out], steps, cell)
        with torch.no_grad():
            loss = torch.stack([*losses(model.eval(), ids[-held_out:])]).mean().item()
        say(
            f"{cell}, {args.layers} x {sizes[1]}, {parameter_count(cell, *sizes):,} parameters: "
            f"held-out loss {loss:.3f} ({loss / math.log(2):.2f} bits a character) "
            f"after {time.perf_counter() - began:.1f} s"
        )
        written = sample(model, start, args.length, args.temperature)
        say(f"  {prompt + ''.join(alphabet[k] for k in written)!r}")


if __name__ == "__main__":
    command.run(main)

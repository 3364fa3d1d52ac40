"""Train a cell that is written as a plain loop on IMDB reviews, with and without `rnnfuse.fuse`."""

import time
from collections.abc import Sequence

import torch
from common import command, reviews
from common.models import WORD_VECTOR_STD, Classifier
from common.text import Dataset, Vocabulary
from common.training import Trainer, evaluate
from torch import Tensor, nn

import rnnfuse

WORDS, MAX_TOKENS, WIDTH, BATCH, RATE = 20_000, 200, 64, 64, 3e-3
LABELS = ("negative", "positive")


class MinimalGatedUnit(nn.Module):
    """A recurrent cell with one gate (Zhou et al., 2016). It knows nothing of rnnfuse."""

    def __init__(self, words: int, width: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(words, width)
        self.gate, self.candidate = nn.Linear(2 * width, width), nn.Linear(2 * width, width)
        self.norm = nn.LayerNorm(width)
        nn.init.normal_(self.embedding.weight, std=WORD_VECTOR_STD)
        nn.init.constant_(self.gate.bias, -3.0)  # so that it starts with a long memory

    def forward(self, tokens: Tensor, lengths: Tensor) -> Tensor:
        x, lengths = self.embedding(tokens), lengths.to(tokens.device)[:, None]
        h = torch.zeros_like(x[:, 0])
        for t in range(tokens.size(1)):
            gate = torch.sigmoid(self.gate(torch.cat([x[:, t], h], 1)))
            candidate = torch.tanh(self.candidate(torch.cat([x[:, t], gate * h], 1)))
            h = torch.where(t < lengths, (1 - gate) * h + gate * candidate, h)
        return self.norm(h)


def main(arguments: Sequence[str] | None = None) -> None:
    parser = command.new_parser(__doc__)
    parser.add_argument("--epochs", type=command.count, default=2, help="passes over the reviews")
    command.add_run_options(parser)
    options = parser.parse_args(arguments)
    device = command.best_device()

    print("Reading the IMDB reviews", flush=True)
    training, held_out = reviews.split(reviews.imdb(), 22_500, options.seed)
    if options.quick:
        training, held_out = training[:1000], held_out[:200]
    vocabulary = Vocabulary.most_common(training, WORDS, 30 if options.quick else MAX_TOKENS)
    train, test = Dataset(training, vocabulary, LABELS), Dataset(held_out, vocabulary, LABELS)

    print(f"Training on {len(train):,} reviews, on {command.describe(device)}", flush=True)
    for name in ("fused", "as written"):
        torch.manual_seed(options.seed)
        model = Classifier(MinimalGatedUnit(len(vocabulary), WIDTH), WIDTH, len(LABELS)).to(device)
        if name == "fused":
            model = rnnfuse.fuse(model)  # the only difference between the two runs
        trainer, shuffle = Trainer(model, RATE), torch.Generator().manual_seed(options.seed)
        for epoch in range(1, options.epochs + 1):
            title, start = f"{name}, epoch {epoch}", time.perf_counter()
            loss = trainer.train(train.batches(BATCH, shuffle), train.batch_count(BATCH), title)
            seconds = time.perf_counter() - start
            print(f"{title}: training loss {loss:.3f}, {seconds:.1f} s", flush=True)
        score = evaluate(model, test.batches(BATCH), device)
        print(f"{name}: held-out accuracy {score.accuracy:.1%} of {len(test):,}", flush=True)


if __name__ == "__main__":
    command.run(main)

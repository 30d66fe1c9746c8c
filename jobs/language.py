"""Trains a small language model on windows of 17 tokens, and prints a sample of its writing.

The last tenth of the text is held out. Without --data it makes up some sentences.
"""

import argparse
import re
from collections.abc import Iterator
from typing import Any

import fsspec
import numpy as np
import ray.train.torch
import torch
from ray.train.v2.torch.torch_trainer import TorchTrainer
from torch import nn

import common
import feeds
import training

PASSAGE_CHARACTERS = 4096
MIN_PASSAGES = 50
UNIGRAM_WINDOWS = 1_000_000
COLUMNS = ("input", "target", "target_mask")
CLAUSE = [
    ["the cat", "a dog", "my friend", "that bird"],
    ["sees", "follows", "likes", "finds"],
    ["the moon.", "a river.", "some bread.", "our garden."],
]


class NextToken(nn.Module):
    """`unigram` holds the log frequency of each token: the baseline, and the model's start."""

    def __init__(self, unigram: list[float], width: int = 128) -> None:
        super().__init__()
        self.unigram = nn.Buffer(torch.tensor(unigram))
        self.embedding = nn.Embedding(len(unigram), width // 4)
        self.memory = nn.GRU(width // 4, width, batch_first=True)
        self.head = nn.Linear(width, len(unigram))

    def forward(self, ids: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """The model's logits, (B, length, tokens), and the baseline's, (tokens,)."""
        states, _ = self.memory(self.embedding(ids))
        return self.head(states) + self.unigram, self.unigram


def score(model: nn.Module, batch: tuple[torch.Tensor, ...]) -> dict[str, torch.Tensor]:
    inputs, targets, is_valid = batch  # (B, 16) each
    (logits, unigram), targets = model(inputs), targets[is_valid]
    return {
        "loss": nn.functional.cross_entropy(logits[is_valid], targets, reduction="none"),
        "unigram_loss": -unigram[targets],
    }


def train_loop(config: dict[str, Any]) -> None:
    """Runs on every worker, and again from the latest checkpoint after a failure."""
    args, ranks = config["args"], ray.train.get_context().get_world_size()
    device = training.start_worker(args.seed)
    loader = config["train"].loader(device=device, as_tuple=COLUMNS)
    valid_loader = config["valid"].loader(device=device, as_tuple=COLUMNS)
    model = ray.train.torch.prepare_model(NextToken(config["unigram"]), device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=args.learning_rate)
    monitor = training.Monitor(loader, args.epochs, config["progress"])
    things = {
        "model": model,
        "optimizer": optimizer,
        "loader": loader,
        "means": monitor,
    }
    monitor.resume(feeds.train.restore(**things))

    for epoch in range(loader.epoch, args.epochs):
        model.train()
        monitor.start_epoch()
        for batch in loader:
            scores = score(model, batch)
            optimizer.zero_grad()
            tokens = training.global_count(scores["loss"])
            training.share_of_mean(scores["loss"], tokens, ranks).backward()
            optimizer.step()
            monitor.step(scores)
            # An epoch's last step waits for its validation.
            if loader.epoch == epoch and monitor.is_checkpoint_due(args.checkpoint_every):
                with monitor.paused() as metrics:
                    feeds.train.checkpoint(metrics, **things)
        model.eval()
        with torch.no_grad():
            monitor.end_epoch(score(model, batch) for batch in valid_loader)
        with monitor.paused() as metrics:
            feeds.train.checkpoint(metrics, **things)


def write_sentences(place: str, rows: int = 400) -> None:
    rng = np.random.default_rng(0)
    texts = [" ".join(rng.choice(part) for part in CLAUSE * 4) for _ in range(rows)]
    feeds.from_columns({"text": texts}).write_parquet(place, local=True)


def read_plain_text(places: list[str]) -> str | None:
    """The files as one text, or None if they are Parquet. Plain text must fit in memory."""
    texts = []
    for place in places:
        filesystem, path = fsspec.core.url_to_fs(place)
        paths = filesystem.find(path) or sorted(filesystem.glob(path))
        if not paths:
            raise feeds.DataError(f"There is no file at {place!r}.")
        for path in (p for p in paths if not p.rpartition("/")[2].startswith((".", "_"))):
            with filesystem.open(path) as file:
                if (start := file.read(4)) == b"PAR1":
                    return None
            encoding = "utf-16" if start[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig"
            try:
                text = filesystem.read_text(path, encoding=encoding)
            except UnicodeError:
                raise feeds.DataError(f"{path!r} is not Parquet or UTF-8. Convert it.") from None
            texts.append(text if text.endswith("\n") else text + "\n")
    return "".join(texts)


def passages(text: str) -> Iterator[str]:
    """The text in pieces that end between words, where it has any."""
    size = max(min(PASSAGE_CHARACTERS, len(text) // MIN_PASSAGES), 1)
    return (found[0] for found in re.finditer(rf"(?s).{{1,{size}}}\S{{0,100}}", text))


def log_frequencies(windows: feeds.Feed, tokens: int) -> list[float]:
    counts = torch.ones(tokens, dtype=torch.float64)  # so that no token is impossible
    with windows.take(UNIGRAM_WINDOWS).batch(4096).loader(local=True) as loader:
        for batch in loader:
            counts += torch.bincount(batch["text"][batch["text_mask"]], minlength=tokens)
    return (counts / counts.sum()).log().tolist()


@torch.no_grad()
def sample(model: NextToken, vocab: feeds.Vocab, prompt: list[int], args: Any) -> str:
    ids, random = list(prompt), torch.Generator().manual_seed(args.seed)
    for _ in range(args.sample):
        logits = model(torch.tensor([ids[-(args.window - 1) :]]))[0][0, -1]
        ids.append(int(torch.multinomial((logits / 0.8).softmax(0), 1, generator=random)))
    # The data's own control characters must not reach the terminal.
    return "".join(c if c.isprintable() or c == "\n" else " " for c in vocab.decode(ids))


def parse_args() -> argparse.Namespace:
    parser = common.parser(__doc__, epochs=2, batch_size=128, learning_rate=5e-3)
    add = parser.add_argument
    add("--data", type=common.location, nargs="+", help="text or Parquet: files, folders or globs")
    add("--text", default="text", help="the Parquet column of documents (%(default)s)")
    add("--tokens", choices=["characters", "words"], default="characters", help="(%(default)s)")
    add("--vocab-size", type=common.positive, default=10_000, help="at most (%(default)s)")
    add("--window", type=common.positive, default=17, help="tokens in a row (%(default)s)")
    add("--sample", type=common.positive, default=300, help="tokens to write (%(default)s)")
    return parser.parse_args()


def main() -> None:
    args = parse_args()
    plain = read_plain_text(args.data) if args.data else None
    if plain is not None and not plain.strip():
        raise feeds.DataError(f"There is no text in {args.data}.")
    common.connect()
    if plain is None:
        data = args.data or common.generated(args, "documents", write_sentences)
        texts = feeds.read_parquet(data, columns=[args.text]).rename({args.text: "text"})
    else:
        texts = feeds.from_columns({"text": list(passages(plain))})
    train, test = texts.train_test_split(0.1, shuffle=False)
    vocab = train.fit_vocab("text", tokens=args.tokens, max_size=args.vocab_size)
    vocab.save(f"{common.storage(args)}/{common.run_name(args)}/vocab.json")
    train, test = (
        side.tokenize("text", vocab, eos=plain is None).pack("text", args.window)
        for side in (train, test)
    )
    train = train.shuffle(seed=args.seed)
    unigram = log_frequencies(train, len(vocab))
    config = {
        "args": args,
        "train": train.shift("text").batch(global_size=args.batch_size),
        "valid": test.shift("text").batch(global_size=args.batch_size),
        "unigram": unigram,
    }
    with common.progress_shown() as progress:
        result: Any = TorchTrainer(
            train_loop,
            train_loop_config=config | {"progress": progress},
            torch_config=common.torch_config(),
            scaling_config=common.scaling_config(args),
            run_config=common.run_config(args, progress),
        ).fit()
    print(training.summary(result.metrics), flush=True)
    feeds.train.load(result.checkpoint, model=(trained := NextToken(unigram)))
    print(f"A sample:\n{sample(trained, vocab, test.peek()['text'][0].tolist(), args)}")


if __name__ == "__main__":
    common.run(main)

"""Fine-tunes a Hugging Face language model on packed conversations, and prints one of its answers.

Without --data it makes up conversations. Without --model it makes a tiny Llama, and downloads
nothing. The learning rate is 3e-3 for that, and 2e-5 for a --model. It needs transformers.
"""

import argparse
from functools import partial
from typing import Any

import numpy as np
import tokenizers
import torch
import transformers
from torch import nn

import common
import feeds

COLUMNS = ("input_ids", "input_ids_position", "labels")
IGNORED = -100
TEMPLATE = (
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)
COLOURS = {"grass": "green", "snow": "white", "coal": "black", "sky": "blue", "sun": "yellow"}
QUESTIONS = ["What colour is the {}?", "Tell me about the {}.", "And the {}?"]


def conversations(count: int) -> list[list[dict[str, str]]]:
    rng = np.random.default_rng(0)

    def turns(thing: str) -> list[dict[str, str]]:
        return [
            {"role": "user", "content": rng.choice(QUESTIONS).format(thing)},
            {"role": "assistant", "content": f"The {thing} is {COLOURS[thing]}."},
        ]

    things = (rng.choice(list(COLOURS), rng.integers(1, 4)) for _ in range(count))
    return [[message for thing in some for message in turns(thing)] for some in things]


def write_conversations(place: str) -> None:
    feeds.from_columns({"messages": conversations(1500)}).write_parquet(place, local=True)


def tiny_tokenizer() -> Any:
    """It knows the made-up conversations' words, and spells out any others in bytes."""
    bpe = tokenizers.ByteLevelBPETokenizer()
    texts = (f"{m['role']}\n{m['content']}" for chat in conversations(100) for m in chat)
    bpe.train_from_iterator(texts, special_tokens=["<|start|>", "<|end|>"], show_progress=False)
    return transformers.PreTrainedTokenizerFast(  # type: ignore[no-untyped-call]
        tokenizer_object=tokenizers.Tokenizer.from_str(bpe.to_str()),
        eos_token="<|end|>",
        chat_template=TEMPLATE,
    )


def make_model(name: str | None, tokens: int) -> Any:
    models: Any = transformers.AutoModelForCausalLM
    if name:
        return models.from_pretrained(name, dtype=torch.float32)
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4}
    config = transformers.AutoConfig.for_model(
        "llama", vocab_size=tokens, num_hidden_layers=2, **sizes
    )
    return models.from_config(config)


def score(model: nn.Module, batch: tuple[torch.Tensor, ...]) -> dict[str, torch.Tensor]:
    ids, positions, labels = batch  # (B, length) each
    # With positions, and neither a mask nor a cache, attention stays within each conversation.
    logits = model(input_ids=ids, position_ids=positions, use_cache=False).logits
    is_learnt = labels[:, 1:] != IGNORED
    logits, targets = logits[:, :-1][is_learnt], labels[:, 1:][is_learnt]
    return {
        "loss": nn.functional.cross_entropy(logits, targets, reduction="none"),
        "accuracy": logits.argmax(-1) == targets,
    }


def answer(model: Any, tokenizer: Any, question: str) -> str:
    asked = tokenizer.apply_chat_template(
        [{"role": "user", "content": question}], add_generation_prompt=True, return_tensors="pt"
    )
    ends = dict.fromkeys(["eos_token_id", "pad_token_id"], tokenizer.eos_token_id)
    ids = model.eval().generate(**asked, **ends, max_new_tokens=40, do_sample=False)
    text = tokenizer.decode(ids[0, asked["input_ids"].shape[1] :], skip_special_tokens=True)
    return "".join(c if c.isprintable() else " " for c in text)


def parse_args() -> argparse.Namespace:
    parser = common.parser(__doc__, epochs=2, batch_size=8)
    parser.set_defaults(learning_rate=None)
    add = parser.add_argument
    add("--data", type=common.location, nargs="+", help="Parquet: files, folders or globs")
    add("--messages", default="messages", help="the column of conversations (%(default)s)")
    add("--model", help="a folder or a name on the hub, e.g. HuggingFaceTB/SmolLM2-135M-Instruct")
    add("--length", type=common.positive, default=128, help="tokens in a row (%(default)s)")
    add("--ask", default="What colour is the snow?", help="after training (%(default)s)")
    args = parser.parse_args()
    args.learning_rate = args.learning_rate or (2e-5 if args.model else 3e-3)
    return args


def main() -> None:
    args = parse_args()
    try:
        auto: Any = transformers.AutoTokenizer
        tokenizer = auto.from_pretrained(args.model) if args.model else tiny_tokenizer()
    except (OSError, ValueError) as error:
        raise feeds.RecipeError(f"--model {args.model!r} cannot be loaded: {error}") from None
    common.connect()
    data = args.data or common.generated(args, "conversations", write_conversations)
    train, valid = feeds.read_parquet(data, columns=[args.messages]).train_test_split(0.1)
    train, valid = (
        side.tokenize_chat(args.messages, tokenizer)
        .pack(
            ["input_ids", "labels"],
            args.length,
            split=False,
            value={"labels": IGNORED},
            too_long="truncate",
        )
        .batch(global_size=args.batch_size)
        for side in (train.shuffle(seed=args.seed), valid)
    )
    model = partial(make_model, args.model, len(tokenizer))
    result = common.fit(
        args, train, valid, model=model, score=score, loss_per_row=False, as_tuple=COLUMNS
    )
    feeds.train.load(result.checkpoint, model=(trained := model()))
    print(f"Asked {args.ask!r}, it says: {answer(trained, tokenizer, args.ask)}")


if __name__ == "__main__":
    common.run(main)

"""Classifies images that lie in a folder for each class, with random crops and flips.

Without --data it draws triangles, squares and discs.
"""

import argparse
from functools import partial

import torch
from torch import nn

import common
import feeds
from shapes import write_shapes

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)  # ImageNet's


def network(classes: int) -> nn.Module:
    layers: list[nn.Module] = []
    for before, after in ((3, 16), (16, 32), (32, 64), (64, 64)):
        layers += [nn.Conv2d(before, after, 3, 2, 1), nn.GroupNorm(4, after), nn.ReLU()]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, classes))


def score(model: nn.Module, batch: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    logits = model(batch["image"])
    return {
        "loss": nn.functional.cross_entropy(logits, batch["label"], reduction="none"),
        "accuracy": logits.argmax(1) == batch["label"],
    }


def parse_args() -> argparse.Namespace:
    parser = common.parser(__doc__, epochs=4, batch_size=32, learning_rate=2e-3)
    add = parser.add_argument
    add("--data", type=common.location, help="a folder, a glob or a gs:// URI")
    add("--side", type=common.positive, default=32, help="of the crops, in pixels (%(default)s)")
    add("--skip-bad", action="store_true", help="leave out the files that cannot be decoded")
    return parser.parse_args()


def main() -> None:
    args = parse_args()
    common.connect()
    data = args.data or common.generated(args, "shapes-1500", partial(write_shapes, count=1500))
    files = feeds.read_files(data).select(["bytes", "folder"])
    files = files.rename({"bytes": "image", "folder": "label"})
    classes = files.fit_categories("label", local=True)  # from the names alone
    classes.save(f"{common.storage(args)}/{common.run_name(args)}/classes.json")
    train, valid = files.map(classes).train_test_split(0.1, seed=args.seed)
    print(f"{train.count():,} images to train on, and {valid.count():,} to validate", flush=True)

    def batches(side: feeds.Feed, *, is_random: bool) -> feeds.Feed:
        images = side.decode_image(
            "image",
            args.side,
            crop="random" if is_random else "center",
            flip=is_random,
            on_error="skip" if args.skip_bad else "raise",
            seed=args.seed,
        )
        return images.normalize("image", MEAN, STD).batch(global_size=args.batch_size)

    common.fit(
        args,
        batches(train.shuffle(seed=args.seed), is_random=True),
        batches(valid, is_random=False),
        model=partial(network, classes.sizes["label"]),
        score=score,
    )


if __name__ == "__main__":
    common.run(main)

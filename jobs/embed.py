"""Embeds a folder of images into Parquet, with a model from the Hugging Face hub.

After Ctrl-C or a crash, the same command goes on where it stopped. Without --data it draws shapes.
"""

import argparse
import sys
import time
from functools import partial
from typing import Any

import numpy as np
import ray

import common
import feeds
from shapes import write_shapes

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)  # ImageNet's


class Embed:
    """Built once in each worker."""

    def __init__(self, model: str, device: str) -> None:
        import transformers

        transformers.logging.disable_progress_bar()  # type: ignore[no-untyped-call]
        self._model = transformers.AutoModel.from_pretrained(model).to(device).eval()

    def __call__(self, columns: dict[str, Any]) -> dict[str, Any]:
        import torch

        with torch.inference_mode():
            images = torch.from_numpy(columns["image"]).to(self._model.device)
            pooled = self._model(pixel_values=images).pooler_output.flatten(1)
        return {"embedding": torch.nn.functional.normalize(pooled.float()).cpu().numpy()}


def width_of(model: str) -> int:
    import transformers

    try:
        config = transformers.AutoConfig.from_pretrained(model)
    except (OSError, ValueError) as error:
        raise feeds.RecipeError(f"Cannot load the model {model!r}: {error}") from None
    return int(getattr(config, "hidden_size", 0) or config.hidden_sizes[-1])


def show_neighbours(embedded: feeds.Feed, among: int = 2000) -> None:
    """A check by eye: similar images should be close."""
    rows = embedded.shuffle().batch(among).peek()
    similarity = (rows["embedding"] @ rows["embedding"].T).fill_diagonal_(-1)
    nearest, folders = similarity.argmax(1).numpy(), np.array(rows["folder"])
    for path, other in list(zip(rows["path"], nearest, strict=True))[:3]:
        print(f"  {path!r} is nearest to {rows['path'][other]!r}")
    print(f"{(folders == folders[nearest]).mean():.0%} have their nearest in their own folder")


def parse_args() -> argparse.Namespace:
    flags = argparse.ArgumentParser(description=__doc__)
    add = flags.add_argument
    add("--data", type=common.location, help="a folder, a glob or a gs:// URI")
    add("--target", type=common.location, help="the Parquet folder to make (STORAGE/embeddings)")
    add("--storage", type=common.location, help="a folder or gs:// URI for all nodes (runs)")
    add("--model", default="facebook/dinov2-small", help="its name or folder (%(default)s)")
    add("--side", type=common.positive, help="in pixels (224, and 56 for the shapes)")
    add("--batch-size", type=common.positive, default=32, help="in a call (%(default)s)")
    add("--skip-bad", action="store_true", help="leave out the files that cannot be decoded")
    add("--no-gpu", action="store_true", help="run the model on CPUs, though there are GPUs")
    return flags.parse_args()


def main() -> None:
    args = parse_args()
    common.connect()
    data = args.data or common.generated(args, "shapes-1500", partial(write_shapes, count=1500))
    target = args.target or f"{common.storage(args)}/embeddings"
    side = args.side or (224 if args.data else 56)
    gpus = 0 if args.no_gpu else int(ray.cluster_resources().get("GPU", 0))
    files = feeds.read_files(data).rename({"bytes": "image"})
    embedded = (
        files.decode_image(
            "image", side, crop="center", on_error="skip" if args.skip_bad else "raise"
        )
        .normalize("image", MEAN, STD)
        .map(
            Embed,
            args={"model": args.model, "device": "cuda" if gpus else "cpu"},
            columns="image",
            schema={"embedding": feeds.Field("float32", (width_of(args.model),))},
            batch_size=args.batch_size,
            num_gpus=1 if gpus else None,
            concurrency=gpus or None,
        )
        .select(["path", "folder", "embedding"])
    )
    print(f"Embedding {files.count():,} images into {target}", flush=True)
    began = time.perf_counter()
    try:
        embedded.write_parquet(target, resume=True)
    except KeyboardInterrupt:
        print("\nStopped. Run the same command to go on.", file=sys.stderr)
        sys.exit(130)
    written = feeds.read_parquet(target)
    print(f"{written.count():,} embeddings are there, after {time.perf_counter() - began:.1f} s")
    show_neighbours(written)


if __name__ == "__main__":
    common.run(main)

"""Forecasts time series that are spread over many files and many sensors.

Rows must be in time order within each sensor. The last fifth of every sensor is held out, and the
model is compared with repeating the last value. Without --data it makes up hourly readings.
"""

import argparse
from typing import Any

import numpy as np
import ray.train.torch
import torch
from ray.train.v2.torch.torch_trainer import TorchTrainer
from torch import nn

import common
import feeds
import training


class Linear(nn.Module):
    """Each channel's change from its last value, as a linear function of its past."""

    def __init__(self, window: int, horizon: int) -> None:
        super().__init__()
        self.steps = nn.Linear(window, horizon)

    def forward(self, past: torch.Tensor) -> Any:
        last = past[:, -1:]  # (B, 1, channels)
        return last + self.steps((past - last).mT).mT


def score(model: nn.Module, batch: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Squared errors, in standard deviations. A missing value is the mean, and is not scored."""
    past, future = batch["values"].nan_to_num(), batch["values_future"]
    is_known = ~future.isnan()
    return {
        "loss": (model(past) - future)[is_known] ** 2,
        "last_value_loss": (past[:, -1:] - future)[is_known] ** 2,
    }


def train_loop(config: dict[str, Any]) -> None:
    """Runs on every worker, and again from the latest checkpoint after a failure."""
    args, ranks = config["args"], ray.train.get_context().get_world_size()
    device = training.start_worker(args.seed)
    loader = config["train"].loader(device=device)
    valid_loader = config["valid"].loader(device=device)
    model = ray.train.torch.prepare_model(Linear(args.window, args.horizon), device)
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
            known = training.global_count(scores["loss"])
            training.share_of_mean(scores["loss"], known, ranks).backward()
            optimizer.step()
            monitor.step(scores)
            # An epoch's last step waits for its validation.
            if monitor.steps % args.checkpoint_every == 0 and loader.epoch == epoch:
                with monitor.paused() as metrics:
                    feeds.train.checkpoint(metrics, **things)
        model.eval()
        with torch.no_grad():
            monitor.end_epoch(score(model, batch) for batch in valid_loader)
        with monitor.paused() as metrics:
            feeds.train.checkpoint(metrics, **things)


def write_readings(place: str, sensors: int = 6, hours: int = 1000) -> None:
    rng = np.random.default_rng(0)
    sensor, hour = np.divmod(np.arange(sensors * hours), hours)
    day = 2 * np.pi * hour / 24 + rng.uniform(0, 2 * np.pi, sensors)[sensor]
    readings = {
        "sensor": sensor,
        "hour": hour,
        "temperature": 15 + sensor + 6 * np.sin(day) + rng.normal(0, 0.5, len(day)),
        "load": 300 + 80 * np.cos(2 * day) + rng.normal(0, 8, len(day)),
    }
    feeds.from_columns(readings).write_parquet(place, local=True)


def parse_args() -> argparse.Namespace:
    parser = common.parser(__doc__, epochs=3, batch_size=64, learning_rate=5e-3)
    add = parser.add_argument
    add("--data", type=common.location, help="Parquet files: a path, a glob or a gs:// URI")
    add("--columns", nargs="+", metavar="NAME", help="what to forecast (every float column)")
    add("--by", help="the column that names the sensor (none: the data is one series)")
    add("--window", type=common.positive, default=48, help="rows to look at (%(default)s)")
    add("--horizon", type=common.positive, default=12, help="rows to predict (%(default)s)")
    return parser.parse_args()


def main() -> None:
    args = parse_args()
    common.connect()
    readings = feeds.read_parquet(args.data or common.generated(args, "readings", write_readings))
    by = args.by if args.data else "sensor"
    floats = [n for n, f in readings.schema.items() if f.dtype.startswith("float") and not f.shape]
    if not (columns := args.columns or [name for name in floats if name != by]):
        raise feeds.RecipeError(f"Name some --columns: none of {list(readings.schema)} is a float.")
    readings = readings.select([*columns, by] if by else columns)
    train, test = readings.train_test_split(0.2, shuffle=False, within=by)
    scaler = train.fit_scaler(columns)
    scaler.save(f"{common.storage(args)}/{common.run_name(args)}/scaler.json")
    train, test = (
        side.map(scaler)
        .stack("values", columns, dtype="float32")
        .rolling("values", args.window, horizon=args.horizon, by=by)
        .select(["values", "values_future"])
        for side in (train, test)
    )
    print(f"Forecasting {columns}", flush=True)
    config = {
        "args": args,
        "train": train.shuffle(seed=args.seed).batch(global_size=args.batch_size),
        "valid": test.batch(global_size=args.batch_size),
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


if __name__ == "__main__":
    common.run(main)

"""Forecasts time series that are spread over many files and many sensors.

The end of every sensor's series is held out, and the model is compared with repeating the last
value. Then it writes its forecasts for that end, and draws some. Without --data it makes up hourly
readings, stored a file a day.
"""

import argparse
from typing import Any

import fsspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import ray.train.torch
import torch
from matplotlib.figure import Figure
from ray.train.v2.torch.torch_trainer import TorchTrainer
from torch import nn

import common
import feeds
import stopping
import training

PREDICTION_ROWS = 4096
MOST_DRAWN = 4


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
            if loader.epoch == epoch and monitor.is_checkpoint_due(args.checkpoint_every):
                with monitor.paused() as metrics:
                    feeds.train.checkpoint(metrics, **things)
        model.eval()
        with torch.no_grad():
            monitor.end_epoch(score(model, batch) for batch in valid_loader)
        with monitor.paused() as metrics:
            feeds.train.checkpoint(metrics, **things)


def forecast(model: nn.Module, scaler: feeds.Scaler, batch: dict[str, Any]) -> Any:
    """In the columns' own units: (B, horizon, channels)."""
    with torch.inference_mode():
        return scaler.invert("values", model(batch["values"].nan_to_num()), by=batch).numpy()


def predict(
    args: argparse.Namespace, model: nn.Module, scaler: feeds.Scaler, test: feeds.Feed, path: str
) -> None:
    """Writes a row for each test window: its series, its first time, and a list for each column."""
    labels = {name: field.time for name, field in test.schema.items() if not field.shape}
    files, place = fsspec.url_to_fs(path)
    writer = None
    with (
        common.progress_shown() as shown,
        test.batch(PREDICTION_ROWS).loader(device="cpu") as loader,
        files.open(f"{place}.part", "wb") as file,
    ):
        steps = len(loader)
        shown.show("Predicting", 0, steps, now=True)
        try:
            for step, batch in enumerate(loader, 1):
                columns = {n: pa.array(np.asarray(batch[n]).tolist(), t) for n, t in labels.items()}
                for name, values in zip(
                    args.columns, forecast(model, scaler, batch).T, strict=True
                ):
                    lists = pa.FixedSizeListArray.from_arrays(values.T.ravel(), args.horizon)
                    columns[f"{name}_forecast"] = lists
                table = pa.table(columns)
                writer = writer or pq.ParquetWriter(file, table.schema)
                writer.write_table(table)
                shown.show("Predicting", step, steps, now=step == steps)
        finally:
            if writer:
                writer.close()
    files.mv(f"{place}.part", place)


def draw(
    args: argparse.Namespace, model: nn.Module, scaler: feeds.Scaler, test: feeds.Feed, path: str
) -> None:
    batch, names = test.batch(1).peek(), args.columns[:MOST_DRAWN]
    steps = torch.cat([batch["values"], batch["values_future"]], 1)
    measured, predicted = scaler.invert("values", steps, by=batch), forecast(model, scaler, batch)
    ahead = np.arange(-args.window, args.horizon) + 1
    figure = Figure(figsize=(10, 1 + 2 * len(names)), layout="constrained")
    plots = figure.subplots(len(names), sharex=True, squeeze=False)[:, 0]
    for channel, (name, plot) in enumerate(zip(names, plots, strict=True)):
        plot.plot(ahead, measured[0, :, channel].numpy(), color="0.3", label="Measured")
        plot.plot(ahead[args.window :], predicted[0, :, channel], "C1.-", label="Forecast")
        plot.set_ylabel(name, parse_math=False)
    plots[-1].set_xlabel("Steps after the last one that the model saw")
    figure.suptitle("The first test window")
    figure.legend(handles=plots[0].lines, loc="outside upper right", ncols=2)
    with fsspec.open(path, "wb") as file:
        figure.savefig(file, format="png", dpi=110)


def write_readings(place: str, sensors: int = 6, days: int = 42) -> None:
    """Each file holds all sensors. One of them is silent for some hours."""
    rng = np.random.default_rng(0)
    hour, sensor = np.divmod(np.arange(sensors * days * 24), sensors)
    phase = 2 * np.pi * hour / 24 + rng.uniform(0, 2 * np.pi, sensors)[sensor]
    readings = {
        "sensor": sensor,
        "time": np.datetime64("2024-01-01", "ms") + hour * np.timedelta64(1, "h"),
        "temperature": 15 + sensor + 6 * np.sin(phase) + rng.normal(0, 0.5, len(hour)),
        "load": (1 + sensor) * (300 + 80 * np.cos(2 * phase) + rng.normal(0, 8, len(hour))),
    }
    table, is_silent = pa.table(readings), (sensor == 2) & (hour // 10 == 30)
    for day in range(days):
        with fsspec.open(f"{place}/day-{day:03}.parquet", "wb") as file:
            pq.write_table(table.filter((hour // 24 == day) & ~is_silent), file)


def number_or_text(text: str) -> float | str:
    try:
        return int(text) if text.removeprefix("-").isdecimal() else float(text)
    except ValueError:
        return text


def parse_args() -> argparse.Namespace:
    parser = common.parser(__doc__, epochs=3, batch_size=64, learning_rate=5e-3)
    add = parser.add_argument
    add("--data", type=common.location, help="Parquet files: a path, a glob or a gs:// URI")
    add("--columns", nargs="+", metavar="NAME", help="what to forecast (every float column)")
    add("--by", nargs="+", metavar="NAME", help="what names the sensor (none: one series)")
    add("--time", help="the column whose order is checked (none: rows are taken as stored)")
    add("--every", type=number_or_text, help="the step, such as 1h; any other ends a window")
    add("--window", type=common.positive, default=48, help="rows to look at (%(default)s)")
    add("--horizon", type=common.positive, default=12, help="rows to predict (%(default)s)")
    held_out = parser.add_mutually_exclusive_group().add_argument
    held_out("--test-size", type=float, default=0.2, help="of each sensor's windows (%(default)s)")
    held_out("--test-from", type=number_or_text, metavar="TIME", help="such as 2024-02-01")
    args = parser.parse_args()
    if args.data and not args.time and (args.every, args.test_from) != (None, None):
        parser.error("--every and --test-from need --time")
    return args


def sides_of(args: argparse.Namespace, steps: feeds.Feed) -> tuple[feeds.Feed, feeds.Feed]:
    """Test inputs may reach back into the training side. No test target is in it."""
    windows = steps.rolling(
        "values", args.window, horizon=args.horizon, by=args.by, time=args.time, every=args.every
    )
    if args.test_from is not None:
        return windows.train_test_split(at={args.time: args.test_from}, share_context=True)
    return windows.train_test_split(
        args.test_size, shuffle=False, within=args.by, share_context=True
    )


def main() -> None:
    args = parse_args()
    common.connect()
    args.name = common.run_name(args)  # before the flags are filled in
    if not args.data:
        args.data = common.generated(args, "daily-readings", write_readings)
        args.by, args.time, args.every = ["sensor"], "time", "1h"
    readings = feeds.read_parquet(args.data)
    labels = list(filter(None, [*(args.by or ()), args.time]))
    floats = [n for n, f in readings.schema.items() if f.dtype.startswith("float") and not f.shape]
    args.columns = args.columns or [name for name in floats if name not in labels]
    if not args.columns:
        raise feeds.RecipeError(f"Name some --columns: none of {list(readings.schema)} is a float.")
    steps = readings.select(args.columns + labels).stack("values", args.columns, dtype="float64")
    unscaled, test = sides_of(args, steps)
    if not test.count():
        raise feeds.DataError(
            f"There is nothing to test on: no series has {args.window + args.horizon} steps in a "
            "row. Lower --window or --horizon, or check --by and --every."
        )
    print(f"{unscaled.count():,} windows to train on, and {test.count():,} to test on", flush=True)
    folder = f"{common.storage(args)}/{args.name}"
    scaler = unscaled.fit_scaler("values", by=args.by, axis=-1)
    scaler.save(f"{folder}/scaler.json")
    train, test = sides_of(args, steps.map(scaler).cast({"values": "float32"}))
    print(f"Forecasting {args.columns}", flush=True)
    pair = ["values", "values_future"]
    config = {
        "args": args,
        "train": train.select(pair).shuffle(seed=args.seed).batch(global_size=args.batch_size),
        "valid": test.select(pair).batch(global_size=args.batch_size),
    }
    with stopping.resumable("from the latest checkpoint"), common.progress_shown() as progress:
        result: Any = TorchTrainer(
            train_loop,
            train_loop_config=config | {"progress": progress},
            torch_config=common.torch_config(),
            scaling_config=common.scaling_config(args),
            run_config=common.run_config(args, progress),
        ).fit()
    print(training.summary(result.metrics), flush=True)

    model = Linear(args.window, args.horizon).eval()
    feeds.train.load(result.checkpoint, model=model)
    with stopping.resumable("with the trained model"):
        predict(args, model, scaler, test, f"{folder}/forecast.parquet")
    draw(args, model, scaler, test, f"{folder}/forecast.png")
    print(f"The forecasts are in {folder}/forecast.parquet, and one is drawn in forecast.png")


if __name__ == "__main__":
    common.run(main)

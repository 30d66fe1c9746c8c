"""Converts whatever feeds reads to TileDB or Parquet, on Ray Data. The rows keep their order."""

import argparse
import time

import common
from feeds.cli.targets import open_stored


def parse_args() -> argparse.Namespace:
    flags = argparse.ArgumentParser(description=__doc__)
    add = flags.add_argument
    add("source", type=common.location, help="Parquet, JSON lines, CSV, Delta, Iceberg or TileDB")
    add("target", type=common.location, help="the array or folder to make")
    add("--to", choices=["tiledb", "parquet"], default="tiledb", help="its format (%(default)s)")
    add("--columns", nargs="+", metavar="COLUMN", help="to copy (all)")
    add("--option", action="append", default=[], metavar="KEY=VALUE", help="as for feeds inspect")
    add("--overwrite", action="store_true", help="replace the target if it exists")
    return flags.parse_args()


def main() -> None:
    args = parse_args()
    rows = open_stored(args.source, args.option, columns=args.columns)
    common.connect()
    began = time.perf_counter()
    if args.to == "parquet":
        rows.write_parquet(args.target, overwrite=args.overwrite)
    else:
        rows.write_tiledb(args.target, overwrite=args.overwrite)
    seconds = time.perf_counter() - began
    print(f"Wrote {rows.count():,} rows to {args.target} in {seconds:.1f} s")
    for name, field in rows.schema.items():
        print(f"  {name!r}: {field}")


if __name__ == "__main__":
    common.run(main)

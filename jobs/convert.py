"""Converts Parquet to TileDB, or TileDB to Parquet, on Ray Data. The rows keep their order."""

import argparse
import time

import common
import feeds


def parse_args() -> argparse.Namespace:
    flags = argparse.ArgumentParser(description=__doc__)
    add = flags.add_argument
    add("source", type=common.location, help="Parquet files or a TileDB array: a path or gs:// URI")
    add("target", type=common.location, help="the array or folder to make")
    add("--to", choices=["tiledb", "parquet"], default="tiledb", help="its format (%(default)s)")
    add("--columns", nargs="+", metavar="COLUMN", help="to copy (all)")
    add("--overwrite", action="store_true", help="replace the target if it exists")
    return flags.parse_args()


def main() -> None:
    args = parse_args()
    read = feeds.read_tiledb if args.to == "parquet" else feeds.read_parquet
    rows = read(args.source, columns=args.columns)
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

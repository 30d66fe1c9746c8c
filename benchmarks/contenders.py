"""Who runs on which workload. It names functions, so that a trial imports only its own."""

from dataclasses import dataclass, field
from typing import Any, Literal


@dataclass(frozen=True)
class Contender:
    function: str  # module:name, under benchmarks
    kind: Literal["feeds", "product", "peer"]  # a peer is our own code around Ray Data or torch
    options: dict[str, Any] = field(default_factory=dict)
    on_ray: bool = False
    form: str | None = None  # of the converted copy that it reads; see conversions.py
    few_files: bool = False  # it reads only glue.FEW_FILES


RAY_START = "ray_start"  # gives no batches: it times ray.init and one trivial map_batches run
INLINE, LOCAL, OPENCV = {"inline": True}, {"local": True}, {"opencv": True}

ANY_TABLE = {
    "feeds": Contender("product:epochs", "feeds", on_ray=True),
    "feeds_local": Contender("product:epochs", "feeds", LOCAL),
    "feeds_cached": Contender("product:cached_epochs", "feeds", form="feeds"),
    "ray_usual": Contender("peers:ray_usual", "peer", on_ray=True),
    "ray_tuned": Contender("peers:ray_tuned", "peer", on_ray=True),
    "torch_usual": Contender("peers:torch_loader", "peer"),
    "torch_tuned": Contender("peers:torch_loader", "peer", {"slab": 32}),
    "torch_inline": Contender("peers:torch_loader", "peer", INLINE),
}
ROWS = ANY_TABLE | {
    "pyarrow_threads": Contender("products:pyarrow_threads", "peer"),
    "polars": Contender("products:polars_stream", "product"),
    "daft": Contender("products:daft_shuffle", "product", few_files=True),
    "daft_tuned": Contender("products:daft_tuned", "product"),
    "grain": Contender("products:grain_rows", "product"),
    "grain_tuned": Contender("products:grain_tuned", "product"),
    "spdl": Contender("products:spdl_threads", "product"),
    "hf": Contender("products:hf", "product", form="hf"),
    "hf_tuned": Contender("products:hf_tuned", "product", form="hf"),
    "lance": Contender("products:lance_take", "product", form="lance"),
    "lance_tuned": Contender("products:lance_tuned", "product", form="lance"),
    "lancedb": Contender("products:lancedb_stream", "product", form="lance"),
    "litdata": Contender("products:litdata_stream", "product", form="litdata", few_files=True),
    "litdata_inline": Contender(
        "products:litdata_stream", "product", INLINE, form="litdata", few_files=True
    ),
    "mosaic": Contender("products:mosaic", "product", form="mosaic", few_files=True),
    "mosaic_inline": Contender("products:mosaic", "product", INLINE, form="mosaic", few_files=True),
}
IMAGES = {
    "feeds": Contender("image_products:feeds_loader", "feeds", on_ray=True),
    "feeds_local": Contender("image_products:feeds_loader", "feeds", LOCAL),
    "feeds_pillow": Contender("image_products:feeds_loader", "feeds", {"pillow": True}, True),
    "ray_usual": Contender("image_products:ray_usual", "peer", on_ray=True),
    "torch_usual": Contender("image_products:torch_stream", "peer"),
    "torch_opencv": Contender("image_products:torch_stream", "peer", OPENCV),
    "spdl": Contender("image_products:spdl_threads", "product"),
    "spdl_opencv": Contender("image_products:spdl_threads", "product", OPENCV),
    "hf": Contender("image_products:hf", "product", form="hf"),
}
BY_WORKLOAD = {
    "tabular": ROWS,
    "text": ROWS,
    "series": ANY_TABLE,
    "pages": ANY_TABLE,
    "images": IMAGES,
}

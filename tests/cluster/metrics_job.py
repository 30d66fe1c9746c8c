"""Reads a feed, prints what Ray exports of it and its own arguments, and fails with status 3."""

import json
import os
import sys
import time
import urllib.request

import numpy as np
from prometheus_client.parser import text_string_to_metric_families

import feeds

with feeds.from_columns({"id": np.arange(1003)}).batch(10, tail="drop").loader() as loader:
    list(loader)

token = {"Authorization": f"Bearer {os.environ['RAY_AUTH_TOKEN']}"}
request = urllib.request.Request(f"http://127.0.0.1:{sys.argv[1]}/metrics", headers=token)
exported, deadline = {}, time.monotonic() + 60
while time.monotonic() < deadline and not (
    len(exported) == 5 and exported["ray_feeds_rows_total"] == 1000
):
    time.sleep(0.3)
    page = urllib.request.urlopen(request).read().decode()
    samples = [one for family in text_string_to_metric_families(page) for one in family.samples]
    names = [one for one in samples if one.name.startswith("ray_feeds_")]
    exported = {one.name: one.value for one in names if one.name.endswith("_total")}

found = {"exported": exported, "stats": loader.stats(), "library": feeds.__file__}
print("FOUND", json.dumps(found | {"arguments": sys.argv[2:]}))
sys.exit(3)

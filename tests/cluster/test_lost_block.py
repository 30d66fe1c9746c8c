import json
import re
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.cluster
def test_a_rank_whose_block_went_with_the_last_data_node_warns_and_then_fails():
    job = Path(__file__).with_name("lost_block_job.py")
    ended = subprocess.run([sys.executable, job], capture_output=True, text=True, timeout=200)
    assert ended.returncode == 0, ended.stderr
    found = json.loads(re.search("^FOUND (.*)", ended.stdout, re.MULTILINE)[1])
    (warning,) = (one for one in found["warnings"] if "waiting for a block" in one)
    assert "gives up after 20 s" in warning
    assert re.match(r"A block of rows did not arrive in 20 s. No node labelled", found["error"])
    assert found["waited"] >= 20
    assert (found["early"], found["late"]) == ([0, 2, 4], [1, 3, 5])  # once a node is back

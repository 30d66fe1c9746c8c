import os
import secrets
import subprocess
import sys

from cluster.local import ROOT


def fresh_token():
    return {"RAY_AUTH_TOKEN": secrets.token_hex(32), "RAY_AUTH_MODE": "token"}


def start_submit(head, env, *args, log, flags=("--preinstalled",)):
    """What scripts/submit runs once it has made .venv."""
    command = [sys.executable, ROOT / "cluster" / "submit.py", "--address", head.jobs_address]
    with log.open("w") as file:
        return subprocess.Popen(
            [*map(str, [*command, *flags, *args])], env=os.environ | env, stdout=file, stderr=file
        )

"""Runs a job on a Ray cluster, follows its log, and exits with its status."""

import argparse
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
import tomllib
import uuid
from pathlib import Path
from typing import Any

from ray.exceptions import AuthenticationError
from ray.job_submission import JobStatus, JobSubmissionClient

ROOT = Path(__file__).resolve().parents[1]
RAY = [sys.executable, "-m", "ray.scripts.scripts"]
DEFAULT_ADDRESS = "http://127.0.0.1:8265"
INTERRUPTED = 130


def requirements() -> list[str]:
    """The library's dependencies at their tested versions. Ray must be the cluster's own."""
    declared = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    lines = (ROOT / "constraints.txt").read_text().splitlines()
    pins = {_package(line): line for line in lines if "==" in line and not line.startswith("#")}
    return [pins.get(_package(one), one) for one in declared if _package(one) != "ray"]


def find_job(job: str) -> Path:
    if job.endswith(".py") and Path(job).is_file():
        return Path(job).resolve()
    scripts = sorted((ROOT / "jobs").glob("*.py"))
    jobs = {path.stem: path for path in scripts if "__main__" in path.read_text()}
    if (name := job.removesuffix(".py")) not in jobs:
        raise LookupError(
            f"There is no job {job!r}. Give a .py file, or one of: {', '.join(jobs)}."
        )
    return jobs[name]


def gather(job: Path, folder: Path) -> str:
    """Copies the library, the jobs and `job` into `folder`, and returns its path in there."""
    for name in ("feeds", "jobs"):
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
    shutil.copyfile(job, folder / "jobs" / job.name)
    return f"jobs/{job.name}"


def exit_status(client: Any, submission: str) -> int:
    """`ray job submit` gives 1 for any failure, and 0 for a job that is stopped or lost."""
    while not (job := client.get_job_info(submission)).status.is_terminal():
        time.sleep(2)
    if job.status == JobStatus.SUCCEEDED:
        return 0
    code = job.driver_exit_code or 1
    return int(code if code > 0 else 128 - code)


def parser() -> argparse.ArgumentParser:
    flags = argparse.ArgumentParser(prog="scripts/submit", description=__doc__)
    flags.add_argument("--address", help=f"of the dashboard (RAY_ADDRESS, or {DEFAULT_ADDRESS})")
    flags.add_argument(
        "--pip", action="append", default=[], metavar="REQUIREMENT", help="a further dependency"
    )
    flags.add_argument(
        "--preinstalled", action="store_true", help="the nodes have the library's dependencies"
    )
    flags.add_argument("job", help="a name from jobs/, or a .py file")
    flags.add_argument("args", nargs=argparse.REMAINDER, help="for the job")
    return flags


def main() -> int:
    flags = parser()
    args = flags.parse_args()
    try:
        job = find_job(args.job)
    except LookupError as error:
        flags.error(str(error))
    # Ray would let these variables override the flag.
    preset = [os.environ.pop(name, None) for name in ("RAY_API_SERVER_ADDRESS", "RAY_ADDRESS")]
    address = args.address or preset[0] or preset[1] or DEFAULT_ADDRESS
    try:
        client = JobSubmissionClient(address)
        client.list_jobs()  # the first call that needs the token
    except (OSError, RuntimeError, ValueError, AuthenticationError) as error:
        sys.exit(
            f"The cluster at {address} takes no job: {error}\nOpen a tunnel with `ray dashboard "
            "cluster/gcp.yaml`, or start scripts/local-cluster. The cluster's token goes in "
            "~/.ray/auth_token or RAY_AUTH_TOKEN."
        )
    packages = [*([] if args.preinstalled else requirements()), *args.pip]
    runtime_env: dict[str, Any] = {"env_vars": {"PYTHONUNBUFFERED": "1"}}
    if packages:
        runtime_env |= {"pip": packages, "config": {"setup_timeout_seconds": 1800}}
    submission = f"{re.sub(r'[^A-Za-z0-9]', '-', job.stem)}-{uuid.uuid4().hex[:8]}"
    try:
        with tempfile.TemporaryDirectory(prefix="feeds-submit-") as folder:
            command = [
                *(*RAY, "job", "submit", "--address", address, "--submission-id", submission),
                *("--working-dir", folder, "--runtime-env-json", json.dumps(runtime_env)),
                *("--", "python", gather(job, Path(folder)), *args.args),
            ]
            subprocess.run(command, env=os.environ | {"PYTHONUNBUFFERED": "1"})
        return exit_status(client, submission)
    except (OSError, RuntimeError) as error:
        print(f"The state of job {submission} is unknown: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print(f"The job runs on. To end it: ray job stop --address {address} {submission}")
        return INTERRUPTED


def _package(requirement: str) -> str:
    return re.split(r"[^\w.-]", requirement, maxsplit=1)[0].lower()


if __name__ == "__main__":
    sys.exit(main())

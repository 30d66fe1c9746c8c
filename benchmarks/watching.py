"""Starts a trial, and measures its processes from outside."""

import contextlib
import json
import os
import select
import sys
import time
from pathlib import Path
from typing import Any

import psutil

POLL_S, EXIT_S = 0.5, 10


def run(trial: dict[str, Any], log: Path, limit_s: float) -> dict[str, Any]:
    """What the trial told, with `cpu_seconds` while it was timed and `mib`; or else an `error`."""
    ours, theirs = os.pipe()
    command = [sys.executable, "-m", "benchmarks.trial", json.dumps(trial), str(theirs)]
    with log.open("w") as file:
        process = psutil.Popen(command, stdout=file, stderr=file, pass_fds=[theirs])
    family, deadline = _Family(process), time.monotonic() + limit_s
    told: dict[str, Any] = {"phase": "starting", "mib": 0}
    cpu_at = {}
    try:
        with open(ours, "rb", buffering=0) as pipe:
            while told["phase"] != "done":
                has_ended = process.poll() is not None
                if select.select([pipe], [], [], POLL_S)[0]:
                    told |= json.loads(pipe.readline())
                    cpu_at[told["phase"]] = family.cpu_seconds()
                elif has_ended or time.monotonic() > deadline:
                    said = (log.read_text().strip().splitlines() or ["It died."])[-1][:200]
                    return {"error": f"{said if has_ended else 'It took too long.'} See {log}"}
                else:
                    family.cpu_seconds()
                    if told["phase"] == "warming":  # reading page tables would slow the timed part
                        told["mib"] = max(told["mib"], family.held_mib())
        with contextlib.suppress(psutil.TimeoutExpired):
            process.wait(EXIT_S)
    finally:
        os.close(theirs)
        family.kill()
    return told | {"cpu_seconds": cpu_at.get("checking", 0) - cpu_at.get("timing", 0)}


class _Family:
    """A process and all that it starts. Ray does not wait for its workers, so we remember them."""

    def __init__(self, root: psutil.Process) -> None:
        self._root, self._cpu = root, {root: 0.0}

    def cpu_seconds(self) -> float:
        with contextlib.suppress(psutil.Error):
            for member in [self._root, *self._root.children(recursive=True)]:
                with contextlib.suppress(psutil.Error):
                    self._cpu[member] = sum(member.cpu_times()[:2])
        return sum(self._cpu.values())

    def held_mib(self) -> float:
        """Anonymous and shared PSS. Mapped files do not count."""
        kib = 0
        for member in self._cpu:
            with contextlib.suppress(OSError):
                lines = Path(f"/proc/{member.pid}/smaps_rollup").read_text().splitlines()
                held = (line for line in lines if line.startswith(("Pss_Anon", "Pss_Shmem")))
                kib += sum(int(line.split()[1]) for line in held)
        return kib / 1024

    def kill(self) -> None:
        self.cpu_seconds()  # finds the newest members
        for member in self._cpu:
            with contextlib.suppress(psutil.Error):
                member.kill()

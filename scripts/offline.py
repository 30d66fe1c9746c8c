"""Runs a command with loopback as its only network, so that it cannot reach a real cloud.

Usage: python scripts/offline.py COMMAND [ARGS]
"""

import fcntl
import os
import shutil
import socket
import struct
import subprocess
import sys

INSIDE = "--inside-namespace"
SIOCSIFFLAGS = 0x8914
IFF_UP = 0x1

# Ray and gcsfs otherwise wait for cloud metadata addresses, and gloo looks for another interface.
QUIET_CLOUDS = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "AWS_EC2_METADATA_DISABLED": "true",
    "NO_GCE_CHECK": "true",
}
ON_LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}


def namespace_command() -> list[str] | None:
    """The first way to make a network namespace that this system allows."""
    if shutil.which("unshare") is None:
        return None
    for flags in (["--net"], ["--net", "--map-root-user"]):
        if subprocess.run(["unshare", *flags, "true"], capture_output=True).returncode == 0:
            return ["unshare", *flags]
    return None


def main(command: list[str]) -> None:
    os.environ.update(QUIET_CLOUDS)
    if command[0] == INSIDE:
        with socket.socket() as control:
            fcntl.ioctl(control, SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", IFF_UP))
        os.environ.update(ON_LOOPBACK)
        command = command[1:]
    elif unshare := namespace_command():
        command = [*unshare, sys.executable, __file__, INSIDE, *command]
    else:
        print("This system allows no network namespace; the network stays on.", file=sys.stderr)
    os.execvp(command[0], command)


if __name__ == "__main__":
    main(sys.argv[1:] or sys.exit(__doc__))

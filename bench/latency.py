"""Added network latency, from a relay in a process of its own so that it shares no GIL with a contestant."""

import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import testbed


@contextmanager
def route(latency, server):
    """The port by which clients reach `server`, with `latency` seconds added to each round trip."""
    if not latency:
        yield server.port
        return
    command = [sys.executable, "-m", __name__, str(server.port), str(latency)]
    root = Path(__file__).parent.parent
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, cwd=root) as relay:
        yield int(relay.stdout.readline())


if __name__ == "__main__":
    with testbed.Relay(int(sys.argv[1]), latency=float(sys.argv[2]), record=False) as relay:
        print(relay.port, flush=True)
        sys.stdin.read()

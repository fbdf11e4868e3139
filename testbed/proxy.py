"""`forebay proxy`, on the very ini file that PgBouncer would get."""

import subprocess
import sys
from pathlib import Path

from testbed.postgres import PgBouncer


class Proxy(PgBouncer):
    """`options` go on the command line, for what PgBouncer would not understand in the file."""

    def __init__(self, postgres, pool_mode, *options, **ini):
        super().__init__(postgres, pool_mode, **ini)
        self._options = options

    def _command(self):
        return [sys.executable, "-m", "forebay", "proxy", super()._command()[-1], *self._options]

    def _is_ready(self):
        return "listening on" in self.log_text()

    def _spawn(self, command):
        # As the present user, who can read this interpreter.
        with (self.directory / "server.log").open("ab") as log:
            return subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log)


def peak_megabytes(server):
    """The most memory that a server's process has had resident."""
    status = Path(f"/proc/{server._process.pid}/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) * 1024 / 1e6


def cpu_seconds(server):
    threads = Path(f"/proc/{server._process.pid}/task").glob("*/schedstat")
    return sum(int(thread.read_text().split()[0]) for thread in threads) / 1e9

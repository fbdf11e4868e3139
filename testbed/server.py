"""What every server shares: a port, a temporary directory, a process and a log."""

import random
import shutil
import signal
import socket
import subprocess
import tempfile
from abc import ABC, abstractmethod
from pathlib import Path
from urllib.parse import quote

import trustme

from testbed.programs import IS_ROOT, UNPRIVILEGED
from testbed.waiting import eventually

HOST = "127.0.0.1"
PASSWORD = "testbed-password"

# Its input closes when this process ends, however it ends, so even SIGKILL leaves nothing behind.
_CLEAN_UP = """
read _
if [ -f "$1/testbed.pid" ]; then kill -s "$2" "$(cat "$1/testbed.pid")"; sleep 2; fi
rm -rf "$1"
"""


def free_port():
    """A port below the ephemeral range, which no outgoing connection can take while its server is down."""
    while True:
        port = random.SystemRandom().randrange(15000, 32000)
        with socket.socket() as probe:
            try:
                probe.bind((HOST, port))
            except OSError:
                continue
        return port


def format_url(scheme, user, password, ports, database):
    """Braces stay as they are, so that the result can be a template with `{tenant}`."""
    hosts = ",".join(f"{HOST}:{port}" for port in ports)
    login = f"{quote(user, safe='{}')}:{quote(password, safe='')}"
    return f"{scheme}://{login}@{hosts}/{quote(database, safe='{}')}"


class Server(ABC):
    """A context manager. `stop()` keeps the data for another `start()`; `close()` removes it."""

    host = HOST
    stop_signal = signal.SIGTERM
    abort_signal = signal.SIGKILL

    def __init__(self):
        self.port = free_port()
        self.directory = None
        self._process = None
        self._janitor = None

    def __enter__(self):
        return self.start()

    def __exit__(self, *exc_info):
        self.close()

    def start(self):
        """Return once the server accepts clients."""
        if self._process is not None:
            return self
        is_new = self.directory is None
        try:
            if is_new:
                self._make_directory()
                self._prepare()
            self._process = self._spawn(self._command())
            self._write("testbed.pid", str(self._process.pid))
            eventually(self._has_started, timeout=60)
            if is_new:
                self._provision()
        except BaseException as error:
            error.add_note(self.log_text()[-3000:])
            self.close()
            raise
        return self

    def stop(self, *, crash=False):
        """With `crash`, the server gets no chance to shut down in order."""
        if self._process is not None:
            self._process.send_signal(self.abort_signal if crash else self.stop_signal)
            self._process.wait(60)
            self._process = None
            (self.directory / "testbed.pid").unlink(missing_ok=True)

    def restart(self, *, crash=False):
        self.stop(crash=crash)
        self.start()

    def close(self):
        self.stop(crash=True)
        if self.directory is not None:
            shutil.rmtree(self.directory)
            self.directory = None
            # Not by closing its input, which a forked child may also hold open.
            self._janitor.kill()
            self._janitor.communicate()

    def log_text(self):
        return (self.directory / "server.log").read_text(errors="replace")

    def _prepare(self):  # noqa: B027
        """Write what the first start needs."""

    @abstractmethod
    def _command(self):
        """The program and its arguments."""

    def _is_ready(self):
        with socket.socket() as probe:
            return probe.connect_ex((HOST, self.port)) == 0

    def _provision(self):  # noqa: B027
        """Create logins, after the first start."""

    def _has_started(self):
        if self._process.poll() is not None:
            raise RuntimeError(f"{type(self).__name__} exited with status {self._process.returncode}")
        return self._is_ready()

    def _make_directory(self):
        self.directory = Path(tempfile.mkdtemp(prefix=f"testbed-{type(self).__name__.lower()}-"))
        self._janitor = subprocess.Popen(
            ["sh", "-c", _CLEAN_UP, "sh", self.directory, self.abort_signal.name.removeprefix("SIG")],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        _hand_over(self.directory)
        self._write("server.log", "")

    def _write(self, name, text):
        path = self.directory / name
        path.write_text(text)
        path.chmod(0o600)
        _hand_over(path)
        return path

    def _write_certificate(self):
        """Make `server.pem`, a key and certificate for loopback, and `ca_file` to verify it with."""
        authority = trustme.CA(key_type=trustme.KeyType.RSA)
        certificate = authority.issue_cert(HOST, "localhost", key_type=trustme.KeyType.RSA)
        self.ca_file = self._write("ca.pem", authority.cert_pem.bytes().decode())
        return self._write("server.pem", certificate.private_key_and_cert_chain_pem.bytes().decode())

    def _spawn(self, command):
        with (self.directory / "server.log").open("ab") as log:
            return subprocess.Popen(
                [str(word) for word in command],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                cwd=self.directory,
                # The developer's own PGPORT, locale or option files must not reach the server.
                env={"PATH": "/usr/bin:/bin:/usr/sbin:/sbin", "HOME": str(self.directory), "LC_ALL": "C"},
                start_new_session=True,
                **UNPRIVILEGED,
            )

    def _run(self, *command):
        if status := self._spawn(command).wait():
            raise RuntimeError(f"{command[0]} exited with status {status}")


def _hand_over(path):
    if IS_ROOT:
        shutil.chown(path, UNPRIVILEGED["user"], UNPRIVILEGED["group"])

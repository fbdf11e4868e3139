import subprocess
import sys
import uuid
from pathlib import Path

import pytest

from tests.contract.conftest import sqlite_backend as backend  # noqa: F401


@pytest.fixture
def name():
    return uuid.uuid4().hex


@pytest.fixture
def program():
    """Starts a function of `programs.py` in a process of its own."""
    started = []

    def start(*arguments):
        command = [sys.executable, Path(__file__).with_name("programs.py"), *map(str, arguments)]
        started.append(subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True))
        return started[-1]

    yield start
    for process in started:
        with process:
            process.kill()

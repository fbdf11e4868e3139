"""The short form of `make soak`, in a process of its own so that its memory is its own."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

import testbed


@pytest.mark.timeout(180)
def test_a_short_soak_finds_nothing():
    testbed.find_program("initdb")
    command = [sys.executable, "-m", "tests.soak", "--seconds=6", "--seed=1"]
    run = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True, check=False)
    assert run.returncode == 0, run.stdout + run.stderr
    assert "Traceback" not in run.stderr
    for done in ("acknowledged", "cancellations", "kills", "read requests", "leave state requests"):
        assert re.search(rf"[1-9][\d,]* {done}", run.stdout), run.stdout

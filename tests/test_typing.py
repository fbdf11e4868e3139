"""Editors and type checkers know what each pool lends."""

import subprocess
import sys
from pathlib import Path


def test_the_typed_usage_passes_strict_mypy():
    command = [sys.executable, "-m", "mypy", "--strict", "--follow-imports=silent", "tests/typed_usage.py"]
    subprocess.run(command, cwd=Path(__file__).parent.parent, check=True)

"""Prints the path of a Python 3.12 or later that can make environments: from PATH, else from conda-forge."""

import shutil
import subprocess

from testbed.programs import _install

_CHECK = "import ensurepip, sys; sys.exit(sys.version_info < (3, 12))"


def newer_python():
    for name in ("python3", "python3.12", "python3.13", "python3.14"):
        found = shutil.which(name)
        if found and subprocess.run([found, "-c", _CHECK], capture_output=True, check=False).returncode == 0:
            return found
    return _install("python 3.12.*") / "bin" / "python"


if __name__ == "__main__":
    print(newer_python())
